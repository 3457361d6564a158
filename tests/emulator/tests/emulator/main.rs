//! Tests the emulator through raw NCCL calls: that it computes, that it hangs where NCCL hangs,
//! and that each of its checks can fail.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every C call is checked by the emulator, and many are wrong on purpose"
)]

mod by_version;
mod faults;
mod garbage;
mod known_faults;
mod launches;
mod memory_kinds;
mod order;
mod queue;
mod raw;
mod reports;
mod results;
mod violations;

fn main() -> std::process::ExitCode {
    let mut suite = nccl_harness::Suite::new();
    results::register(&mut suite);
    faults::register(&mut suite);
    garbage::register(&mut suite);
    known_faults::register(&mut suite);
    memory_kinds::register(&mut suite);
    order::register(&mut suite);
    launches::register(&mut suite);
    queue::register(&mut suite);
    reports::register(&mut suite);
    violations::register(&mut suite);
    suite.run()
}
