//! Ranks that are started one by one with variables, as on Kubernetes, and programs run alone.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nccl::launch::LaunchError;
use nccl_harness::{Result, Suite, example_path, why};

use crate::endpoint::{Endpoint, LONG_DEADLINE, agreed, failure, free_port, start_rank};
use crate::job::{Job, command};
use crate::rank_program::FLAG;

const THREE: &str = "three_communicators";

pub fn register(suite: &mut Suite) {
    for example in [
        "all_reduce",
        "broadcast",
        "multi_gpu",
        "ring",
        "elastic",
        "fsdp",
    ] {
        let alone = move || {
            let output = Job::start(&mut command(example_path(example)?))?.success()?;
            let ranks = match example {
                "ring" => 1,
                "elastic" => 3,
                _ => 4,
            };
            assert_eq!(
                output.matches(&format!(" of {ranks}: ")).count(),
                ranks,
                "{output}"
            );
            Ok(())
        };
        suite
            .test(format!("alone::{example}"), alone)
            .emulator_only(why::OTHER_MACHINE);
    }
    suite
        .test("plain::master_address_and_port", master_address_and_port)
        .emulator_only(why::OTHER_MACHINE);
    suite
        .test(
            "plain::a_slurm_step_on_two_nodes",
            a_slurm_step_on_two_nodes,
        )
        .emulator_only(why::OTHER_MACHINE);
    suite
        .test("plain::more_ranks_than_gpus", more_ranks_than_gpus)
        .emulator_only(why::OTHER_MACHINE);
    suite
        .test(
            "plain::a_descriptor_that_was_not_inherited",
            a_descriptor_that_was_not_inherited,
        )
        .emulator_only(why::HOST_ONLY);
    suite
        .test("tcp::too_few_open_files", too_few_open_files)
        .emulator_only(why::HOST_ONLY);
    for kind in Endpoint::KINDS {
        let test = move || time_stopped_does_not_count(kind);
        (suite.test(format!("{kind}::time_stopped_does_not_count"), test))
            .emulator_only(why::HOST_ONLY);
        for (name, is_last) in [("first", false), ("last", true)] {
            let name = format!("{kind}::a_waiting_rank_is_restarted_{name}");
            let test = move || a_waiting_rank_is_restarted(kind, is_last);
            suite.test(name, test).emulator_only(why::HOST_ONLY);
        }
    }
    for kind in ["tcp", "file"] {
        suite
            .test(
                format!("{kind}::a_killed_job_leaves_nothing_to_take"),
                move || after_a_killed_job(kind),
            )
            .emulator_only(why::HOST_ONLY);
    }
}

pub fn program(name: &str, variables: &str) -> Result<Command> {
    let mut command = command(std::env::current_exe()?);
    command
        .args([FLAG, name])
        .envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
    Ok(command)
}

pub fn all_succeed(jobs: impl IntoIterator<Item = Result<Job>>, launcher: &str) -> Result {
    for job in jobs.into_iter().collect::<Result<Vec<_>>>()? {
        let output = job.success()?;
        assert!(
            output.contains(&format!("is done under {launcher}")),
            "{output}"
        );
    }
    Ok(())
}

fn master_address_and_port() -> Result {
    let job = format!(
        "WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={} NCCL_RS_SECRET=s",
        free_port()
    );
    let start = |rank| Job::start(program(THREE, &job)?.env("RANK", format!(" {rank} ")));
    all_succeed([2, 1, 0].map(start), "RANK and WORLD_SIZE")
}

fn a_slurm_step_on_two_nodes() -> Result {
    let step = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NODELIST=127.0.0.[1-2]",
        std::process::id()
    );
    let start = |rank| {
        Job::start(&mut program(
            THREE,
            &format!(
                "{step} SLURM_PROCID={rank} SLURM_NODEID={rank} SLURM_LOCALID=0 NCCL_HOSTID=node{rank}"
            ),
        )?)
    };
    all_succeed([0, 1].map(start), "Slurm")
}

fn more_ranks_than_gpus() -> Result {
    let variables = format!(
        "RANK=0 WORLD_SIZE=5 MASTER_ADDR=127.0.0.1 MASTER_PORT={}",
        free_port()
    );
    Job::start(&mut program(THREE, &variables)?)?
        .failure("5 ranks run on this host, but only 4 GPUs")
}

fn a_descriptor_that_was_not_inherited() -> Result {
    Job::start(&mut program(THREE, "PMI_RANK=0 PMI_SIZE=2 PMI_FD=900")?)?
        .failure("did not inherit")?;
    Job::start(&mut program(THREE, "PMI_RANK=0 PMI_SIZE=2 PMI_FD=1")?)?.failure("not a socket")
}

fn after_a_killed_job(kind: &str) -> Result {
    let endpoint = Endpoint::new(kind);
    let start = |rank| {
        Job::start(
            program(
                THREE,
                &format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=3"),
            )?
            .env("NCCL_RS_RENDEZVOUS", endpoint.name()),
        )
    };
    let settle = || sleep(Duration::from_millis(500));

    let [host, client] = [start(0)?, start(1)?];
    settle();
    host.kill()?;
    client.kill()?;
    // With the dead rank 1, the new rank 2 would complete the dead rank 0's meeting.
    let early = start(2);
    settle();
    all_succeed([early, start(0), start(1)], "RANK and WORLD_SIZE")
}

/// Rank 1 is killed while it waits, and comes again before or after the rank that was missing.
fn a_waiting_rank_is_restarted(kind: &str, is_last: bool) -> Result {
    let endpoint = Endpoint::new(kind);
    let job = endpoint.job("");
    let server = start_rank(&job, 0, 3, LONG_DEADLINE);
    let variables = format!("RANK=1 WORLD_SIZE=3 {}", endpoint.variables());
    let killed = Job::start(&mut program("is_killed_while_it_waits", &variables)?)?;
    killed.failure("still waiting")?;

    let early = start_rank(&job, if is_last { 2 } else { 1 }, 3, LONG_DEADLINE);
    sleep(Duration::from_millis(300));
    let late = start_rank(&job, if is_last { 1 } else { 2 }, 3, LONG_DEADLINE);
    agreed([server, early, late]);
    Ok(())
}

/// Ranks 0 and 1 are stopped for longer than their deadline, and rank 2 comes after that.
fn time_stopped_does_not_count(kind: &str) -> Result {
    let endpoint = Endpoint::new(kind);
    let start = |rank| {
        let variables = format!("RANK={rank} WORLD_SIZE=3 {}", endpoint.variables());
        Job::start(&mut program("is_stopped_while_it_waits", &variables)?)
    };
    let stopped = [start(0)?, start(1)?];
    sleep(Duration::from_millis(2000));
    let late = start_rank(&endpoint.job(""), 2, 3, LONG_DEADLINE);
    stopped
        .into_iter()
        .try_for_each(|job| job.success().map(drop))?;
    agreed([late]);
    Ok(())
}

fn too_few_open_files() -> Result {
    let endpoint = Endpoint::new("tcp");
    let server = Job::start(
        command("sh")
            .args(["-c", r#"ulimit -n 32 && exec "$@""#, "sh"])
            .arg(std::env::current_exe()?)
            .args([FLAG, "only_meets"])
            .envs([("RANK", "0"), ("WORLD_SIZE", "50")])
            .env("NCCL_RS_RENDEZVOUS", endpoint.name()),
    )?;
    let job = endpoint.job("");
    let clients = Vec::from_iter((1..50).map(|rank| start_rank(&job, rank, 50, LONG_DEADLINE)));
    server.failure("may open only 32. Raise `ulimit -n`")?;
    for error in clients.into_iter().map(failure) {
        assert!(
            matches!(error, LaunchError::NoId { rank: 0, .. }),
            "{error}"
        );
    }
    Ok(())
}
