//! The memory that is registered with a communicator.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use crate::ffi::comm::CommRef;
use crate::ffi::cuda::Span;
use crate::ffi::nccl::Status;
use crate::os::mutex::lock;
use crate::types::error::Result;

/// Memory that was dropped when it could not be deregistered. Dropping this frees it.
pub(crate) trait DeferredFree: Send {
    /// `comm` is healthy, and its work has finished.
    fn deregister(&mut self, comm: CommRef<'_>) -> Result<Status>;

    fn is_idle(&self) -> bool;

    /// Its number, if it is a window.
    fn window(&self) -> Option<usize>;
}

#[derive(Default)]
pub(crate) struct Regions(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_start: BTreeMap<u64, Region>,
    /// Windows are made together, so all ranks number them alike.
    windows: usize,
    /// A window holds its number for as long as it is registered.
    registered: Vec<Weak<usize>>,
    deferred: Vec<Box<dyn DeferredFree>>,
}

#[derive(Clone, Copy)]
struct Region {
    bytes: usize,
    window: Option<usize>,
}

impl Regions {
    /// Returns the number of a window.
    pub(crate) fn insert(&self, start: u64, bytes: usize, is_window: bool) -> Option<Arc<usize>> {
        let mut table = lock(&self.0);
        table.windows += usize::from(is_window);
        let window = is_window.then_some(table.windows);
        table.by_start.insert(start, Region { bytes, window });
        let number = window.map(Arc::new);
        table.registered.extend(number.as_ref().map(Arc::downgrade));
        number
    }

    /// The numbers of the windows that are registered, and of those that only wait to be freed.
    pub(super) fn windows(&self) -> [Vec<usize>; 2] {
        let mut table = lock(&self.0);
        table.registered.retain(|number| number.strong_count() > 0);
        let registered = table
            .registered
            .iter()
            .filter_map(|number| Some(*number.upgrade()?));
        [
            registered.collect(),
            table
                .deferred
                .iter()
                .filter_map(|memory| memory.window())
                .collect(),
        ]
    }

    pub(crate) fn remove(&self, start: u64) {
        lock(&self.0).by_start.remove(&start);
    }

    /// Keeps memory that NCCL may still refer to until the communicator resumes or ends.
    pub(crate) fn defer(&self, memory: Box<dyn DeferredFree>) {
        lock(&self.0).deferred.push(memory);
    }

    pub(super) fn take_deferred(
        &self,
        is_chosen: impl Fn(Option<usize>) -> bool,
    ) -> Vec<Box<dyn DeferredFree>> {
        lock(&self.0)
            .deferred
            .extract_if(.., |memory| is_chosen(memory.window()))
            .collect()
    }

    /// An empty view at the very end of a buffer counts too, as its rank must decide like the rest.
    pub(crate) fn holds(&self, Span { address, bytes }: Span) -> bool {
        self.find(address).is_some() || bytes == 0 && self.find(address.saturating_sub(1)).is_some()
    }

    pub(crate) fn is_window(&self, address: u64) -> bool {
        self.find(address)
            .is_some_and(|(region, _)| region.window.is_some())
    }

    pub(crate) fn has_had_windows(&self) -> bool {
        lock(&self.0).windows > 0
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).by_start.is_empty()
    }

    /// Text that is the same on ranks whose memory matches.
    pub(crate) fn describe(&self, address: u64) -> Option<String> {
        let (region, offset) = self.find(address)?;
        Some(match region.window {
            Some(number) => format!("window {number} at byte {offset}"),
            None => format!("registered memory at byte {offset}"),
        })
    }

    fn find(&self, address: u64) -> Option<(Region, u64)> {
        let table = lock(&self.0);
        let (start, &region) = table.by_start.range(..=address).next_back()?;
        (address - start < region.bytes as u64).then_some((region, address - start))
    }
}
