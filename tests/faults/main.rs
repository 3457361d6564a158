//! What each rank sees when another fails.

fn main() -> std::process::ExitCode {
    nccl_harness::Suite::new().run()
}
