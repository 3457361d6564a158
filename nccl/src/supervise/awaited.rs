//! Waking a communicator's futures.

use std::sync::Mutex;
use std::task::Waker;

use crate::os::mutex::lock;
use crate::state::comm_state::Awaited;

pub(super) fn first(awaited: &Mutex<Awaited>) -> Option<(u64, usize)> {
    lock(awaited).keys().next().copied()
}

/// Markers pass in order and a failure ends all waits alike, so this stops at the first marker that
/// is not ready.
pub(super) fn wake_while(awaited: &Mutex<Awaited>, mut is_ready: impl FnMut(u64, u64) -> bool) {
    let next =
        || (lock(awaited).iter().next()).map(|(&key, &(_, confirmation))| (key, confirmation));
    while let Some((key, _)) = next().filter(|&((marker, _), it)| is_ready(marker, it)) {
        let waker = lock(awaited).remove(&key).map(|(waker, _)| waker);
        // A runtime's panic must not end the thread that all other futures rely on.
        drop(std::panic::catch_unwind(|| waker.map(Waker::wake)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_polls_only_one_pending_future() {
        let futures = (0..1000).map(|marker| ((marker, 0), (Waker::noop().clone(), 0)));
        let awaited = Mutex::new(futures.collect());
        let round = |passed: u64| {
            let mut polled = Vec::new();
            wake_while(&awaited, |marker, _| {
                polled.push(marker);
                marker < passed
            });
            polled
        };
        assert_eq!(round(0), [0]);
        assert_eq!(round(3), [0, 1, 2, 3]);
        assert_eq!(round(3), [3]);
    }
}
