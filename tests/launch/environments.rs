//! Variables as operators, wrapper scripts and launchers that are not installed here set them.

use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use nccl_harness::{Result, Suite, why};

use crate::endpoint::free_port;
use crate::job::Job;
use crate::plain::{all_succeed, program};

pub fn register(suite: &mut Suite) {
    let mut add = |name: &str, test: fn() -> Result| {
        suite
            .test(format!("environments::{name}"), test)
            .emulator_only(why::OTHER_MACHINE);
    };
    add(
        "only_rank_0_is_told_localhost",
        only_rank_0_is_told_localhost,
    );
    add("one_host_stays_on_loopback", one_host_stays_on_loopback);
    add("torchrun_with_another_port", torchrun_with_another_port);
    add("a_torchrun_rank_starts_ranks", a_torchrun_rank_starts_ranks);
    add("a_child_cannot_take_the_rank", a_child_cannot_take_the_rank);
    add("a_wrapper_may_read_the_rank", a_wrapper_may_read_the_rank);
    add("flux_pals_and_mvapich", flux_pals_and_mvapich);
    add("srun_with_two_gpus_a_task", srun_with_two_gpus_a_task);
}

fn start(name: &str, variables: &str) -> Result<Job> {
    Job::start(program(name, variables)?.env("NCCL_RS_TIMEOUT", "20"))
}

/// 127.0.0.2 stands in for the service's name: it does not reach a socket on 127.0.0.1.
fn only_rank_0_is_told_localhost() -> Result {
    let port = free_port();
    let rank = |(rank, host)| {
        let job = format!("WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_PORT={port}");
        let own = format!("RANK={rank} MASTER_ADDR={host} NCCL_HOSTID=pod{rank}");
        start("sum", &format!("{job} {own}"))
    };
    all_succeed([(0, "localhost"), (1, "127.0.0.2")].map(rank), "RANK")
}

fn one_host_stays_on_loopback() -> Result {
    let port = free_port();
    let job = format!("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
    let rank = |rank| start("sum", &format!("{job} RANK={rank}"));
    let first = rank(0);
    let has_listened = (0..3000).any(|_| {
        sleep(Duration::from_millis(10));
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    assert!(has_listened && TcpListener::bind(("127.0.0.2", port)).is_ok());
    all_succeed([first, rank(1)], "RANK")
}

fn torchrun(rank: usize, size: usize, port: u16) -> String {
    format!(
        "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True RANK={rank} LOCAL_RANK={rank} \
         WORLD_SIZE={size} LOCAL_WORLD_SIZE={size} MASTER_ADDR=localhost MASTER_PORT={port}"
    )
}

/// One rank comes before rank 0 listens, and one after.
fn torchrun_with_another_port() -> Result {
    let port = free_port();
    let rank = |rank| {
        sleep(Duration::from_millis(150));
        start("three_communicators", &torchrun(rank, 3, port))
    };
    all_succeed([1, 0, 2].map(rank), "torchrun")
}

fn a_torchrun_rank_starts_ranks() -> Result {
    let output = start("starts_two_ranks", &torchrun(3, 4, free_port()))?.success()?;
    assert_eq!(output.matches("of 2 is done").count(), 2, "{output}");
    Ok(())
}

fn a_child_cannot_take_the_rank() -> Result {
    let job = format!(
        "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}",
        free_port()
    );
    let rank = |rank| start("one_has_a_child", &format!("{job} RANK={rank}"));
    all_succeed([0, 1].map(rank), "RANK")
}

fn a_wrapper_may_read_the_rank() -> Result {
    let job = format!(
        "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}",
        free_port()
    );
    let rank = |rank| start("wrapper", &format!("{job} RANK={rank}"));
    all_succeed([0, 1].map(rank), "RANK")
}

fn flux_pals_and_mvapich() -> Result {
    for (launcher, variables) in [
        (
            "Flux",
            "FLUX_JOB_ID=ƒ2b FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_TASK_RANK=# FLUX_TASK_LOCAL_ID=#",
        ),
        (
            "Cray PALS",
            "PALS_APID=a-1 PALS_RANKID=# PALS_LOCAL_RANKID=# PALS_LOCAL_SIZE=2 WORLD_SIZE=2",
        ),
        (
            "MVAPICH",
            "MPIRUN_ID=7 PMI_PORT=a:1 PMI_ID=# MV2_COMM_WORLD_RANK=# MV2_COMM_WORLD_SIZE=2 \
             MV2_COMM_WORLD_LOCAL_RANK=# MV2_COMM_WORLD_LOCAL_SIZE=2",
        ),
    ] {
        let folder = tempfile::tempdir()?;
        let variables = format!("{variables} TMPDIR={}", folder.path().display());
        let rank = |rank| start("sum", &variables.replace('#', rank));
        all_succeed(["0", "1"].map(rank), launcher)?;
    }
    Ok(())
}

/// Each task sees its own two GPUs, which another host id stands in for. The script has also
/// exported a `MASTER_ADDR` for PyTorch, and no port.
fn srun_with_two_gpus_a_task() -> Result {
    let step = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3 \
         SLURM_NODEID=0 SLURM_GPUS_PER_TASK=2 NCCL_EMULATOR_DEVICES=2 MASTER_ADDR=localhost",
        std::process::id()
    );
    let task = |rank| {
        let own = format!("SLURM_PROCID={rank} SLURM_LOCALID={rank} NCCL_HOSTID=task{rank}");
        start("sum", &format!("{step} {own}"))
    };
    all_succeed([0, 1, 2].map(task), "Slurm")
}
