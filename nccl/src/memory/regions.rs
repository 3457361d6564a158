//! The memory that is registered with a communicator.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::allocation::Allocation;
use crate::control::Place;
use crate::ffi::cuda::Span;
use crate::os::mutex::lock;

#[derive(Default)]
pub(crate) struct Regions(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_start: BTreeMap<u64, Region>,
    /// Windows are made together, so all ranks number them alike.
    windows: usize,
    /// What was dropped when it could not be deregistered, by its start.
    deferred: BTreeMap<u64, Option<Allocation>>,
}

#[derive(Clone, Copy)]
pub(super) struct Region {
    bytes: usize,
    /// NCCL's name for the registration. It is a number here, so that it can cross threads.
    pub handle: usize,
    pub window: Option<usize>,
}

impl Regions {
    pub(super) fn insert(
        &self,
        Span { address, bytes }: Span,
        handle: usize,
        is_window: bool,
    ) -> Region {
        let mut table = lock(&self.0);
        table.windows += usize::from(is_window);
        let window = is_window.then_some(table.windows);
        let region = Region {
            bytes,
            handle,
            window,
        };
        table.by_start.insert(address, region);
        region
    }

    pub(super) fn remove(&self, start: u64) -> Option<Region> {
        lock(&self.0).by_start.remove(&start)
    }

    /// Keeps memory that NCCL may still refer to.
    pub(super) fn defer(&self, start: u64, allocation: Option<Allocation>) {
        lock(&self.0).deferred.insert(start, allocation);
    }

    /// Takes what `is_chosen`, given its number if it is a window.
    pub(super) fn take_deferred(
        &self,
        is_chosen: impl Fn(Option<usize>) -> bool,
    ) -> BTreeMap<u64, Option<Allocation>> {
        let Table {
            by_start, deferred, ..
        } = &mut *lock(&self.0);
        let window = |start: &u64| by_start.get(start)?.window;
        let chosen;
        (chosen, *deferred) = std::mem::take(deferred)
            .into_iter()
            .partition(|(start, _)| is_chosen(window(start)));
        chosen
    }

    /// The number of each window, and whether it has been dropped.
    pub(super) fn windows(&self) -> BTreeMap<usize, bool> {
        let table = lock(&self.0);
        let describe = |(start, region): (_, &Region)| {
            Some((region.window?, table.deferred.contains_key(start)))
        };
        table.by_start.iter().filter_map(describe).collect()
    }

    /// An empty view at the very end of a buffer counts too, as its rank must decide like the rest.
    pub(super) fn holds(&self, Span { address, bytes }: Span) -> bool {
        self.find(address).is_some() || bytes == 0 && self.find(address.saturating_sub(1)).is_some()
    }

    pub(super) fn overlaps(&self, Span { address, bytes }: Span) -> bool {
        let end = address.saturating_add(bytes as u64);
        self.find(address).is_some() || lock(&self.0).by_start.range(address..end).next().is_some()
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

    pub(super) fn place(&self, address: u64) -> Option<Place> {
        let (region, offset) = self.find(address)?;
        let window = |number| Place::Window(number as u32, offset);
        Some(region.window.map_or(Place::Registered(offset), window))
    }

    fn find(&self, address: u64) -> Option<(Region, u64)> {
        let table = lock(&self.0);
        let (start, &region) = table.by_start.range(..=address).next_back()?;
        (address - start < region.bytes as u64).then_some((region, address - start))
    }
}
