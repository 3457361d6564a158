//! Pausing between polls.

use std::thread;
use std::time::{Duration, Instant};

use super::deadline::Deadline;

/// Even a yield is a system call, which in a sandbox costs as much as a small collective.
const SPIN_FOR: Duration = Duration::from_micros(200);

/// Polling the driver without a gap would keep its locks from the threads that launch.
const LONGEST_SPIN: Duration = Duration::from_micros(1);

/// Pauses for a share of the time already waited, so that short waits stay short and long ones
/// cost little.
pub(crate) struct Backoff {
    start: Instant,
    /// Until then it spins or yields.
    sleeps_after: Duration,
    /// A sleep is the time waited so far, divided by this.
    divisor: u32,
    shortest: Duration,
    longest: Duration,
}

impl Backoff {
    /// For work on the GPU, which may end within microseconds.
    pub(crate) fn spinning() -> Self {
        Self {
            sleeps_after: Duration::from_millis(5),
            ..Self::sleeping(1000, Duration::ZERO, Duration::from_millis(1))
        }
    }

    /// For a folder or a store. However many `ranks` poll it, they do so 4,000 times a second at most.
    pub(crate) fn for_storage(ranks: usize) -> Self {
        let shortest = Duration::from_micros(250) * ranks.clamp(4, 20_000) as u32;
        Self::sleeping(16, shortest, shortest.max(Duration::from_millis(100)))
    }

    /// For trying a port. Each refusal is work for the very host that has yet to open it.
    pub(crate) fn doubling() -> Self {
        Self::sleeping(1, Duration::from_millis(10), Duration::from_millis(100))
    }

    pub(crate) fn sleeping(divisor: u32, shortest: Duration, longest: Duration) -> Self {
        Self {
            start: Instant::now(),
            sleeps_after: Duration::ZERO,
            divisor,
            shortest,
            longest,
        }
    }

    pub(crate) fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn pause(&self) {
        self.pause_at_most(Duration::MAX);
    }

    /// Returns false, at once, if the deadline has passed.
    pub(crate) fn pause_before(&self, deadline: Deadline) -> bool {
        let left = deadline.left().unwrap_or(Duration::MAX);
        self.pause_at_most(left);
        !left.is_zero()
    }

    fn pause_at_most(&self, limit: Duration) {
        let waited = self.waited();
        if waited >= self.sleeps_after {
            let sleep = (waited / self.divisor).clamp(self.shortest, self.longest);
            return thread::sleep(sleep.min(limit));
        }
        if waited >= SPIN_FOR {
            thread::yield_now();
        }
        while self.waited() < waited + (waited / 8).min(LONGEST_SPIN) {
            std::hint::spin_loop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_ranks_poll_a_folder_no_more_often_in_all() {
        for ranks in [4, 640, 4096] {
            let polls = ranks as f64 / Backoff::for_storage(ranks).shortest.as_secs_f64();
            assert!(polls < 4001.0, "{ranks} ranks poll {polls} times a second");
        }
    }
}
