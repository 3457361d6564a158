//! Operations, groups and communicators, on GPUs or the emulator.
//!
//! A wait that makes no progress fails after 15 seconds. Set `NCCL_RS_TIMEOUT` to more, in whole
//! seconds, under a tool such as compute-sanitizer.

mod bad_input;
mod programs;
mod rig;

fn main() -> std::process::ExitCode {
    let mut suite = nccl_harness::Suite::new();
    programs::register(&mut suite);
    bad_input::register(&mut suite);
    suite.run()
}
