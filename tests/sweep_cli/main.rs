//! The sweep's flags and output.

fn main() -> std::process::ExitCode {
    nccl_harness::Suite::new().run()
}
