//! Following a launch with a marker in each of its streams.

use super::check::bind;
use super::failure::wait_for_streams;
use crate::feature::Joined;
use crate::feature::entry::{Marker, StreamBatch};
use crate::ffi::queue;
use crate::types::error::{Error, Result};

/// Places the markers however the launch ends. Their handles are locked.
pub(super) struct MarkGuard<'l, 'e> {
    batches: &'l [StreamBatch<'e>],
    joined: Joined,
    /// The places in the queues that this thread had taken before the launch.
    taken: usize,
}

impl<'l, 'e> MarkGuard<'l, 'e> {
    #[inline(always)]
    pub(super) fn new(batches: &'l [StreamBatch<'e>], joined: Joined) -> Self {
        Self {
            batches,
            joined,
            taken: queue::taken(),
        }
    }

    /// Marks every stream even if one fails.
    #[inline(always)]
    pub(super) fn mark(self, has_launched: bool) -> Result<(), Box<Error>> {
        std::mem::ManuallyDrop::new(self).mark_all(has_launched)
    }

    #[inline(always)]
    fn mark_all(&self, has_launched: bool) -> Result<(), Box<Error>> {
        let places = (queue::taken().wrapping_sub(self.taken)).div_ceil(self.batches.len());
        let mut outcome = Ok(());
        for batch in self.batches.iter().filter(|batch| !batch.is_capturing) {
            let mut marker = Marker::new(batch, has_launched, places);
            let mut placed = bind(self.batches, batch.target);
            if placed.is_ok() {
                (self.joined.of(batch.state()).iter().rev())
                    .for_each(|feature| feature.mark(&mut marker));
                placed = marker.place(None).map(drop);
            }
            outcome = outcome.and(placed.map_err(|error| batch.failed(error).into()));
        }
        outcome
    }
}

impl Drop for MarkGuard<'_, '_> {
    /// Only a panic gets here, and then nobody else will wait.
    fn drop(&mut self) {
        if self.mark_all(true).is_err() {
            wait_for_streams(self.batches);
        }
    }
}
