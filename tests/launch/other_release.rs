//! Ranks of another release of this crate, which `other_release.py` plays.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nccl::launch::LaunchError;
use nccl_harness::{Result, Suite, skip, why};

use crate::endpoint::{Endpoint, LONG_DEADLINE, agreed, failure, start_rank};
use crate::job::{Job, command, is_installed};

pub fn register(suite: &mut Suite) {
    let mut add = |kind: &'static str, name: &str, test: fn(&Endpoint) -> Result| {
        let name = format!("{kind}::other_release::{name}");
        suite
            .test(name, move || test(&Endpoint::new(kind)))
            .emulator_only(why::HOST_ONLY);
    };
    for kind in Endpoint::KINDS {
        add(kind, "a_late_rank_hears_too", a_late_rank_hears_too);
        add(kind, "rank_0_is_refused", rank_0_is_refused);
    }
    add(
        "tcp",
        "another_job_does_not_disturb",
        another_job_does_not_disturb,
    );
}

pub fn peer() -> Result<Command> {
    if !is_installed("python3") {
        return skip("python3 is not installed");
    }
    let mut command = command("python3");
    command.args(["-c", include_str!("other_release.py")]);
    Ok(command)
}

fn start_peer(endpoint: &Endpoint, protocol: &str, variables: &str) -> Result<Job> {
    let variables = format!("{variables} {}", endpoint.variables());
    let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
    Job::start(peer()?.arg(protocol).envs(variables))
}

#[track_caller]
fn assert_refuses(error: LaunchError, rank: usize) {
    let message = error.to_string();
    assert!(
        matches!(error, LaunchError::RanksDiffer { .. })
            && message.contains(&format!("rank {rank} came with another release"))
            && message.ends_with("Build all ranks with one release"),
        "{message}"
    );
}

fn a_late_rank_hears_too(endpoint: &Endpoint) -> Result {
    let job = endpoint.job("");
    for protocol in ["first", "later"] {
        let peer = start_peer(endpoint, protocol, "RANK=1 WORLD_SIZE=3")?;
        let server = start_rank(&job, 0, 3, LONG_DEADLINE);
        sleep(Duration::from_millis(500));
        assert_refuses(failure(start_rank(&job, 2, 3, LONG_DEADLINE)), 1);
        assert_refuses(failure(server), 1);
        peer.success()?;
    }
    Ok(())
}

fn rank_0_is_refused(endpoint: &Endpoint) -> Result {
    let peer = start_peer(endpoint, "first", "RANK=0 WORLD_SIZE=2")?;
    let client = start_rank(&endpoint.job(""), 1, 2, LONG_DEADLINE);
    assert_refuses(failure(client), 0);
    peer.success().map(drop)
}

fn another_job_does_not_disturb(endpoint: &Endpoint) -> Result {
    let stranger = start_peer(endpoint, "first", "RANK=1 WORLD_SIZE=2 NCCL_RS_JOB=theirs")?;
    let job = endpoint.job("ours");
    let server = start_rank(&job, 0, 2, LONG_DEADLINE);
    stranger.failure("AssertionError: turned away")?;
    agreed([server, start_rank(&job, 1, 2, LONG_DEADLINE)]);
    Ok(())
}
