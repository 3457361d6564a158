//! The communicator's windows, and where our kernels reach the other ranks' parts of them.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Mutex;

use crate::ffi::cuda::Span;
use crate::ffi::mapping::Mapping;
use crate::os::mutex::lock;

/// Where our kernels reach some of this rank's memory. The next rank's is `step` bytes on.
#[derive(Clone, Copy)]
pub(crate) struct Mapped {
    pub address: u64,
    pub step: usize,
}

impl Mapped {
    pub(super) fn of(mapping: &Mapping, rank: usize) -> Self {
        let step = mapping.part_bytes;
        Self {
            address: mapping.address + (rank * step) as u64,
            step,
        }
    }

    pub(super) fn at(self, offset: usize) -> Self {
        Self {
            address: self.address + offset as u64,
            ..self
        }
    }
}

struct Window {
    bytes: usize,
    mapped: Option<Mapped>,
    /// Leaked unless it is removed, since kernels may be using it.
    mapping: Option<ManuallyDrop<Mapping>>,
}

/// By their starts.
#[derive(Default)]
pub(super) struct Windows(Mutex<BTreeMap<u64, Window>>);

impl Windows {
    /// `mapped` lasts as long as `mapping`, or else until the window is removed.
    pub(super) fn add(&self, own: Span, mapped: Option<Mapped>, mapping: Option<Mapping>) {
        let (bytes, mapping) = (own.bytes, mapping.map(ManuallyDrop::new));
        lock(&self.0).insert(
            own.address,
            Window {
                bytes,
                mapped,
                mapping,
            },
        );
    }

    /// It spares a call the search for its buffers' addresses.
    pub(super) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// `None` unless all of `buffer` lies in a window, and `Some(None)` if that is not mapped.
    pub(super) fn find(&self, buffer: Span) -> Option<Option<Mapped>> {
        let all = lock(&self.0);
        let (start, window) = all.range(..=buffer.address).next_back()?;
        let offset = (buffer.address - start) as usize;
        (offset.saturating_add(buffer.bytes) <= window.bytes)
            .then(|| window.mapped.map(|it| it.at(offset)))
    }

    /// # Safety
    /// The kernels on the windows that start there have ended, and there will be no others. Their
    /// context is current.
    pub(super) unsafe fn remove(&self, starts: impl std::ops::RangeBounds<u64>) {
        let mut all = lock(&self.0);
        let starts = Vec::from_iter(all.range(starts).map(|(&start, _)| start));
        let mappings = Vec::from_iter(starts.iter().filter_map(|start| all.remove(start)?.mapping));
        // Unmapping can take long.
        drop(all);
        mappings
            .into_iter()
            .map(ManuallyDrop::into_inner)
            .for_each(drop);
    }
}
