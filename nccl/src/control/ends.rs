//! Which connections for messages NCCL has made for a rank.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::wire::End;

/// It changes only while the handle is locked.
pub(super) struct Connected(Box<[[AtomicBool; 2]]>);

impl Connected {
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Default::default()).collect())
    }

    #[inline]
    pub fn has(&self, (peer, is_send): End) -> bool {
        self.0[peer][usize::from(is_send)].load(Relaxed)
    }

    pub fn add(&self, (peer, is_send): End) {
        self.0[peer][usize::from(is_send)].store(true, Relaxed);
    }
}
