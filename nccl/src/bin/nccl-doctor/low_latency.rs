//! Which calls would run in this crate's own kernels.

use std::sync::mpsc;
use std::time::Duration;

use nccl::launch::Launch;
use nccl::{AllReducePaths, Comm};

use super::all_reduce::{PATIENCE, join};
use super::report::Check;

const NAME: &str = "low_latency";
const LEAVE_IT_OFF: &str = "leave `low_latency` and `reproducible` off on this machine";

pub fn skipped() -> Check {
    Check::skipped(NAME, "it takes a working all-reduce")
}

/// It runs on a thread, like the all-reduce's check.
pub fn check(launch: Launch, timeout: Duration) -> Check {
    let (sender, outcome) = mpsc::channel();
    std::thread::spawn(move || sender.send(find_paths(&launch, timeout)));
    let failed = || Check::new(NAME, "failed to set up");
    // Meeting, joining, setting up and closing each have the deadline.
    match outcome.recv_timeout(4 * timeout + PATIENCE) {
        Ok(Ok(paths)) => Check::new(NAME, &paths)
            .data("one_shot_bytes", paths.one_shot_bytes)
            .data("two_shot_bytes", paths.two_shot_bytes)
            .data("large_bytes", paths.large_bytes)
            .data(
                "reduce_scatter_one_shot_bytes",
                paths.reduce_scatter.one_shot_bytes,
            )
            .data(
                "reduce_scatter_large_bytes",
                paths.reduce_scatter.large_bytes,
            )
            .data("all_gather_one_shot_bytes", paths.all_gather.one_shot_bytes)
            .data("all_gather_large_bytes", paths.all_gather.large_bytes)
            .data("why_not", paths.why_not),
        Ok(Err(error)) => failed().warning(error, LEAVE_IT_OFF),
        Err(_) => failed().problem("it never returned", LEAVE_IT_OFF),
    }
}

fn find_paths(launch: &Launch, timeout: Duration) -> nccl::Result<AllReducePaths> {
    let builder = Comm::builder().timeout(timeout).low_latency(true);
    let comms = join(launch, builder, |_| ())?;
    let paths = comms[0].all_reduce_paths().clone();
    comms.into_iter().try_for_each(Comm::close).map(|()| paths)
}
