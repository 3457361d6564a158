//! Operations, groups and communicators, on GPUs or the emulator.

fn main() -> std::process::ExitCode {
    nccl_harness::Suite::new().run()
}
