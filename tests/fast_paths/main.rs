//! Registered memory, replay and fusion.

fn main() -> std::process::ExitCode {
    nccl_harness::Suite::new().run()
}
