//! The memory that is registered with a communicator.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::gate::Gate;
use super::lock;
use super::shared::Shared;
use crate::ffi::nccl::Status;

/// Memory that was dropped when it could not be deregistered.
pub(crate) trait Bequest: Send {
    /// Deregisters it from a healthy, idle communicator, and tells whether it can now be freed.
    fn redeem(&mut self, shared: &Shared, gate: &Gate<'_>) -> bool;
}

impl Shared {
    /// Releases the bequests, unless the communicator has failed. Its work must have finished.
    pub(crate) fn redeem_bequests(&self, gate: &Gate<'_>, operation: &'static str) {
        let is_healthy = || {
            self.alive(operation).is_ok()
                && matches!(self.async_status(gate, operation), Ok(Status::Done))
        };
        let mut bequests = std::mem::take(&mut lock(&self.regions.0).bequests);
        bequests.retain_mut(|bequest| !(is_healthy() && bequest.redeem(self, gate)));
        lock(&self.regions.0).bequests.append(&mut bequests);
    }
}

#[derive(Default)]
pub(crate) struct Regions(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_start: BTreeMap<u64, Region>,
    /// Windows are made together, so all ranks number them alike.
    windows: usize,
    bequests: Vec<Box<dyn Bequest>>,
}

#[derive(Clone, Copy)]
struct Region {
    bytes: usize,
    window: Option<usize>,
}

impl Regions {
    pub(crate) fn insert(&self, start: u64, bytes: usize, is_window: bool) {
        let mut table = lock(&self.0);
        table.windows += usize::from(is_window);
        let window = is_window.then_some(table.windows);
        table.by_start.insert(start, Region { bytes, window });
    }

    pub(crate) fn remove(&self, start: u64) {
        lock(&self.0).by_start.remove(&start);
    }

    /// Keeps memory that NCCL may still refer to until it is redeemed or the communicator has ended.
    pub(crate) fn bequeath(&self, memory: Box<dyn Bequest>) {
        lock(&self.0).bequests.push(memory);
    }

    pub(crate) fn is_window(&self, address: u64) -> bool {
        self.find(address)
            .is_some_and(|(region, _)| region.window.is_some())
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.0).by_start.is_empty()
    }

    /// Text that is the same on ranks whose memory matches.
    pub(super) fn describe(&self, address: u64) -> Option<String> {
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
