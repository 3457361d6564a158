//! The memory that the ranks' kernels share, and the word that aborts them.

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use crate::ffi::mapping::Mapping;
use crate::os::mutex::lock;
use crate::scratch::words::{self, Words};

/// All ranks' inboxes, side by side in rank order.
pub(super) struct Inboxes {
    pub address: u64,
    /// Of each.
    pub bytes: usize,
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
            address: mapping.address,
            bytes: mapping.part_bytes,
            rank,
            ranks: mapping.parts,
            words,
            mapping: Mutex::new(Some(ManuallyDrop::new(mapping))),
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
