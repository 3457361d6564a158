//! Telling a forked child from its parent without a system call, and keeping sockets from it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// How many forks lie between this process and the first that asked.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A bit for each descriptor that a child closes.
static TO_CLOSE: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// A descriptor that a forked child does not inherit. The child must never use or drop this value.
pub(crate) struct ClosedInChild(OwnedFd);

impl ClosedInChild {
    pub(crate) fn new(descriptor: OwnedFd) -> Self {
        let own = Self(descriptor);
        own.bit()
            .map(|(bits, bit)| bits.fetch_or(bit, Ordering::SeqCst));
        own
    }

    fn bit(&self) -> Option<(&AtomicU64, u64)> {
        let number = self.0.as_raw_fd() as usize;
        Some((TO_CLOSE.get(number / 64)?, 1 << (number % 64)))
    }
}

impl AsFd for ClosedInChild {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        self.bit()
            .map(|(bits, bit)| bits.fetch_and(!bit, Ordering::SeqCst));
    }
}

/// The process in which this value was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            for (index, bits) in TO_CLOSE.iter().enumerate() {
                let bits = bits.swap(0, Ordering::Relaxed);
                for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                    // SAFETY: it is open, and its owner is of no use in this process.
                    unsafe { libc::close((index * 64 + bit) as i32) };
                }
            }
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler only changes atomics and closes descriptors, which a forked child may do.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// A signal handler may ask this too.
    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn number(self) -> u32 {
        self.0
    }
}
