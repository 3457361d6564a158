//! One rank of a large job, under a PMI launcher that plays all the others.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use nccl_harness::{Result, Suite, why};

use crate::endpoint::{LONG_DEADLINE, fake_id};
use crate::plain::program;

pub fn register(suite: &mut Suite) {
    suite
        .test(
            "mock_launcher::only_rank_0_asks_more_in_a_larger_job",
            only_rank_0_asks_more_in_a_larger_job,
        )
        .emulator_only(why::HOST_ONLY);
}

/// How many requests `rank` makes of its launcher to meet once.
fn requests(rank: usize, size: usize) -> Result<usize> {
    let (launcher, inherited) = UnixStream::pair()?;
    launcher.set_read_timeout(Some(LONG_DEADLINE))?;
    let variables = format!("PMI_RANK={rank} PMI_SIZE={size} PMI_FD=0");
    let child = program("only_meets", &variables)?
        .stdin(OwnedFd::from(inherited))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let id = format!("get_result value={}", fake_id()?);
    let mut count = 0;
    for request in BufReader::new(&launcher).lines() {
        let answer = match Vec::from_iter(request?.split(' '))[..] {
            ["cmd=init", ..] => "response_to_init",
            ["cmd=get_my_kvsname"] => "my_kvsname kvsname=job",
            ["cmd=put", ..] => "put_result",
            ["cmd=barrier_in"] => "barrier_out",
            ["cmd=get", _, "key=nccl-rs-1"] => &id,
            // The empty text, as settings or as their comparison.
            ["cmd=get", ..] => "get_result value=x",
            _ => "finalize_ack",
        };
        writeln!(&launcher, "cmd={answer}")?;
        count += 1;
    }
    let output = child.wait_with_output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(count)
}

fn only_rank_0_asks_more_in_a_larger_job() -> Result {
    let (first, other) = (requests(0, 2)?, requests(1, 2)?);
    for size in [8, 1024] {
        assert_eq!(requests(0, size)?, first + size - 2);
        assert_eq!(requests(1, size)?, other);
        assert_eq!(requests(size - 1, size)?, other);
    }
    Ok(())
}
