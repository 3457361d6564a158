//! Launchers, rendezvous and regrouping.
//!
//! `NCCL_TEST_LAUNCHER` runs the launcher tests under a command of your own in place of Open MPI
//! and MPICH. It gets a number of ranks and a program after it: `srun --mpi=pmi2 -n`.

mod channels;
mod differences;
mod endpoint;
mod environments;
mod first_error;
mod job;
mod launchers;
#[path = "../faults/logs.rs"]
#[allow(dead_code)]
mod logs;
mod mock_launcher;
mod other_clients;
mod other_release;
mod plain;
mod rank_program;
mod regroup;
mod signals;
mod spawning;
mod torch_store;

use std::process::ExitCode;

use nccl_harness::Suite;

fn main() -> ExitCode {
    if let Some(status) = rank_program::run_if_asked() {
        return status;
    }
    let mut suite = Suite::new();
    channels::register(&mut suite);
    other_clients::register(&mut suite);
    other_release::register(&mut suite);
    plain::register(&mut suite);
    environments::register(&mut suite);
    differences::register(&mut suite);
    launchers::register(&mut suite);
    mock_launcher::register(&mut suite);
    regroup::register(&mut suite);
    spawning::register(&mut suite);
    signals::register(&mut suite);
    first_error::register(&mut suite);
    suite.run()
}
