//! The README's program. It starts its executable again for each rank, so it runs in a child.

use std::process::{Command, ExitCode, Termination};

use nccl_harness::{Result, Suite, gpu_count};

use crate::cases::name_of;

include!("program.rs");

const ROLE: &str = "NCCL_HARNESS_FRONT_PAGE";
const EMULATED_GPUS: usize = 3;

pub fn register(suite: &mut Suite) {
    suite.test(name_of(&its_program_runs), its_program_runs);
}

pub fn run_if_asked() -> Option<ExitCode> {
    std::env::var_os(ROLE)?;
    nccl_emulator::install_if_no_gpu();
    Some(main().report())
}

fn its_program_runs() -> Result {
    let block = concat!("```rust,no_run\n", include_str!("program.rs"), "```\n");
    assert!(
        include_str!("../../../README.md").contains(block),
        "copy the README's program to program.rs, beside {}",
        file!()
    );
    let output = Command::new(std::env::current_exe()?)
        .envs([(ROLE, "1"), ("NCCL_RS_TIMEOUT", "60")])
        .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")])
        .env("NCCL_EMULATOR_DEVICES", EMULATED_GPUS.to_string())
        .output()?;
    assert!(output.status.success(), "{output:?}");

    let size = match gpu_count() {
        0 => EMULATED_GPUS,
        gpus => gpus,
    };
    let (text, sum) = (String::from_utf8(output.stdout)?, (0..size).sum::<usize>());
    for rank in 0..size {
        let expected = format!("rank {rank} of {size}: {sum}");
        assert!(text.lines().any(|line| line == expected), "{text}");
    }
    Ok(())
}
