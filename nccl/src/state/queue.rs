//! How full a stream's queue is with this crate's work, whichever communicators launched it.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::ffi::cuda::StreamId;
use crate::types::digest::mix;

/// The driver blocks a launch after 1,021 places, where nothing can interrupt it. The rest is for the next call.
pub(crate) const MOST_PLACES: usize = 960;

/// At least the places of the work that is not known to have finished. Two streams may share one.
#[repr(align(128))]
pub(crate) struct Count(AtomicUsize);

impl Count {
    #[inline(always)]
    pub(crate) fn of(device: usize, stream: StreamId) -> &'static Self {
        static ALL: [Count; 256] = [const { Count(AtomicUsize::new(0)) }; 256];
        &ALL[(mix(stream.address() as u64, 0) >> 56).wrapping_add(device as u64) as usize
            % ALL.len()]
    }

    #[inline(always)]
    pub(crate) fn may_be_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) >= MOST_PLACES
    }

    #[inline(always)]
    pub(super) fn add(&self, places: usize) {
        self.0.fetch_add(places, Ordering::Relaxed);
    }

    pub(super) fn remove(&self, places: usize) {
        self.0.fetch_sub(places, Ordering::Relaxed);
    }
}
