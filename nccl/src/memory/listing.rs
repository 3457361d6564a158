//! The memory that this process has from NCCL, or has registered with any communicator.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

/// By start.
static NCCL_MEMORY: RwLock<BTreeMap<u64, NcclMemory>> = RwLock::new(BTreeMap::new());

struct NcclMemory {
    end: u64,
    /// Of its listings. Several communicators may register one range.
    ids: Vec<u64>,
}

/// Keeps a range in that table.
pub(super) struct Listing {
    start: u64,
    id: u64,
}

impl Listing {
    /// For memory that has just been allocated. What it overlaps has therefore been freed.
    pub(super) fn of_new(start: u64, bytes: usize) -> Self {
        let (mut all, end) = (write(), start + bytes as u64);
        all.retain(|&other_start, other| other.end <= start || end <= other_start);
        Self::add(&mut all, start, end)
    }

    /// `None` if the range overlaps another without being the same.
    pub(super) fn of_existing(start: u64, bytes: usize) -> Option<Self> {
        let (mut all, end) = (write(), start.saturating_add(bytes as u64));
        let overlaps = (all.range(..end).next_back()).is_some_and(|(&other_start, other)| {
            other.end > start && (other_start, other.end) != (start, end)
        });
        (!overlaps).then(|| Self::add(&mut all, start, end))
    }

    fn add(all: &mut BTreeMap<u64, NcclMemory>, start: u64, end: u64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (id, ids) = (NEXT.fetch_add(1, Ordering::Relaxed), Vec::new());
        all.entry(start)
            .or_insert(NcclMemory { end, ids })
            .ids
            .push(id);
        Self { start, id }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if let Entry::Occupied(mut memory) = write().entry(self.start) {
            memory.get_mut().ids.retain(|&id| id != self.id);
            if memory.get().ids.is_empty() {
                memory.remove();
            }
        }
    }
}

fn write() -> RwLockWriteGuard<'static, BTreeMap<u64, NcclMemory>> {
    NCCL_MEMORY.write().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn is_nccl_memory(address: u64) -> bool {
    let all = NCCL_MEMORY.read().unwrap_or_else(PoisonError::into_inner);
    (all.range(..=address).next_back()).is_some_and(|(_, memory)| address < memory.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_allocation_replaces_a_stale_listing() {
        let stale =
            [(1000, 100), (1200, 100)].map(|(start, bytes)| Listing::of_existing(start, bytes));
        assert!(Listing::of_existing(1050, 100).is_none());
        let new = Listing::of_new(1000, 1000);
        drop(stale);
        assert!([1000, 1500, 1999].into_iter().all(is_nccl_memory));
        drop(new);
        assert!(!is_nccl_memory(1000));
    }
}
