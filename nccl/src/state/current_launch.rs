//! The launch that a thread is making on a communicator, as the other threads see it.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use crate::os::helper::calling_thread;

#[derive(Default)]
pub(crate) struct CurrentLaunch {
    /// Its first call, or 0 between launches.
    call: AtomicU64,
    /// Its place among the launches of its GPU.
    ticket: AtomicU64,
    has_deadline: AtomicBool,
    /// The last of the program's threads to launch.
    launcher: AtomicUsize,
    /// The thread is a helper, for which the program waits under the deadline.
    is_on_helper: AtomicBool,
    /// It waits for its peers before it enters NCCL, and errors reach it there.
    awaits_peers: AtomicBool,
}

impl CurrentLaunch {
    pub(crate) fn enter(&self, sequence: u64, is_on_helper: bool, has_deadline: bool) {
        self.has_deadline.store(has_deadline, Ordering::Relaxed);
        self.is_on_helper.store(is_on_helper, Ordering::Relaxed);
        self.call.store(sequence, Ordering::Relaxed);
        if !is_on_helper {
            self.launcher.store(calling_thread(), Ordering::Relaxed);
        }
    }

    pub(crate) fn leave(&self) {
        self.call.store(0, Ordering::Release);
        self.awaits_peers.store(false, Ordering::Release);
    }

    pub(super) fn call(&self) -> Option<u64> {
        Some(self.call.load(Ordering::Acquire)).filter(|&call| call != 0)
    }

    pub(crate) fn is_under_way(&self) -> bool {
        self.call().is_some()
    }

    /// Whether a thread of the program's is in it, where no error can reach it.
    pub(crate) fn holds_the_program(&self) -> bool {
        !self.awaits_peers() && self.is_under_way() && !self.is_on_helper.load(Ordering::Relaxed)
    }

    pub(crate) fn was_last_made_by_this_thread(&self) -> bool {
        self.launcher.load(Ordering::Relaxed) == calling_thread()
    }

    #[inline(always)]
    pub(super) fn has_deadline(&self) -> bool {
        self.has_deadline.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(super) fn ticket(&self) -> u64 {
        self.ticket.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set_ticket(&self, ticket: u64) {
        self.ticket.store(ticket, Ordering::Relaxed);
    }

    pub(crate) fn awaits_peers(&self) -> bool {
        self.awaits_peers.load(Ordering::Acquire)
    }

    pub(crate) fn set_awaits_peers(&self, awaits_peers: bool) {
        self.awaits_peers.store(awaits_peers, Ordering::Release);
    }
}
