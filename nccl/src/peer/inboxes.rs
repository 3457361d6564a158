//! The memory that the ranks' kernels share, and the word that aborts them.

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::windows::Mapped;
use crate::ffi::mapping::Mapping;
use crate::os::mutex::lock;
use crate::scratch::words::{self, Words};

// As in peers.cuh.
pub(super) const MOST_RANKS: usize = 8;
pub(super) const MOST_BLOCKS: usize = 32;

/// Room for a `Counters`.
pub(crate) const COUNTERS_BYTES: usize = 8 << 10;

/// How a kernel finds the other ranks, as in `peers.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Peers {
    pub(super) inboxes: u64,
    pub(super) counters: u64,
    pub(super) host: u64,
    pub(super) inbox_bytes: u32,
    pub(super) slots: u32,
    pub(super) rank: u32,
    pub(super) ranks: u32,
}

/// All ranks' inboxes, side by side in rank order.
pub(super) struct Inboxes {
    pub own: Mapped,
    pub rank: usize,
    pub ranks: usize,
    /// The abort flag, and a bit for each rank that a kernel has long been waiting for.
    pub words: Words,
    /// Leaked unless it is released, since kernels may be using it.
    mapping: Mutex<Option<ManuallyDrop<Mapping>>>,
}

impl Inboxes {
    pub(super) fn new(mapping: Mapping, rank: usize, words: Words) -> Self {
        Self {
            own: Mapped::of(&mapping, rank),
            rank,
            ranks: mapping.parts,
            words,
            mapping: Mutex::new(Some(ManuallyDrop::new(mapping))),
        }
    }

    /// For kernels on `inbox`, which has less than 4 GiB and their `counters` at that offset. All are
    /// aborted together.
    pub(super) fn peers(&self, inbox: Mapped, counters: usize, slots: usize) -> Peers {
        Peers {
            inboxes: inbox.address - (self.rank * inbox.step) as u64,
            counters: inbox.at(counters).address,
            host: self.words.as_ptr().addr() as u64,
            inbox_bytes: inbox.step as u32,
            slots: slots as u32,
            rank: self.rank as u32,
            ranks: self.ranks as u32,
        }
    }

    /// Ends every wait of this rank's kernels, now and later. Their outputs then hold garbage.
    pub(super) fn abort(&self) {
        // Once released, the words are another's.
        if let Some(_held) = &*lock(&self.mapping) {
            self.words[0].store(1, Ordering::SeqCst);
        }
    }

    pub(super) fn missing_ranks(&self) -> Vec<usize> {
        let bits = self.words[1].load(Ordering::Relaxed);
        Vec::from_iter((0..self.ranks).filter(|rank| bits >> rank & 1 == 1))
    }

    /// # Safety
    /// This rank's kernels have ended, and there will be no others. Their context is current.
    pub(super) unsafe fn release(&self) {
        let mapping = lock(&self.mapping).take();
        if let Some(mapping) = mapping {
            drop(ManuallyDrop::into_inner(mapping));
            words::give_back(self.words);
        }
    }
}
