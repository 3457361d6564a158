//! Following a launch with a marker in each of its streams.

use super::check::bind;
use super::failure::wait_for_streams;
use crate::feature::Joined;
use crate::feature::entry::{Marker, StreamBatch};
use crate::ffi::module::launched_kernels;
use crate::types::error::{Error, Result};

/// Places the markers however the launch ends. Their handles are locked.
pub(super) struct MarkGuard<'l, 'e> {
    batches: &'l [StreamBatch<'e>],
    joined: Joined,
    /// How many kernels NCCL launches in each stream, and how many of ours the thread had launched.
    kernels: (usize, usize),
}

impl<'l, 'e> MarkGuard<'l, 'e> {
    #[inline(always)]
    pub(super) fn new(batches: &'l [StreamBatch<'e>], joined: Joined, rounds: usize) -> Self {
        Self {
            batches,
            joined,
            kernels: (rounds, launched_kernels()),
        }
    }

    /// Marks every stream even if one fails.
    #[inline(always)]
    pub(super) fn mark(self, has_launched: bool) -> Result<(), Box<Error>> {
        std::mem::ManuallyDrop::new(self).mark_all(has_launched)
    }

    #[inline(always)]
    fn mark_all(&self, has_launched: bool) -> Result<(), Box<Error>> {
        let own = launched_kernels().wrapping_sub(self.kernels.1);
        let (own, mut outcome) = (own.div_ceil(self.batches.len()), Ok(()));
        for batch in self.batches.iter().filter(|batch| !batch.is_capturing) {
            // For one rank NCCL only copies, which takes no room.
            let kernels =
                own + self.kernels.0 * usize::from(batch.state().size > 1 || batch.is_replay);
            let mut marker = Marker::new(batch, has_launched, kernels);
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
