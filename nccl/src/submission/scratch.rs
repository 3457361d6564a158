//! The memory that fused calls pack into, which streams take in turn.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::lane::Lane;
use super::shared::Shared;
use crate::ffi::cuda::{self, DriverResult, PrivateStream};
use crate::ffi::packer::Packer;

/// Each use ends with a marker, so no event of its own is needed to order the next.
pub(crate) struct Scratch {
    packer: Packer,
    shared: Arc<Shared>,
    /// The last use was on the communicator's own stream, and that is the same on every thread.
    was_home: bool,
}

impl Scratch {
    /// Gives the memory to `lane`'s stream. The caller must place a marker behind its use.
    pub(crate) fn acquire<'s>(slot: &'s mut Option<Self>, lane: &Lane) -> DriverResult<&'s Packer> {
        let (shared, stream) = (&lane.shared, lane.visible());
        let scratch = match slot {
            Some(scratch) => scratch,
            None => slot.insert(Self {
                packer: Packer::new(&shared.context, stream)?,
                shared: Arc::clone(shared),
                was_home: false,
            }),
        };
        let is_home = lane.is_home && !stream.is_per_thread();
        if !(is_home && scratch.was_home) {
            shared.progress.precede(stream)?;
        }
        scratch.was_home = is_home;
        Ok(&scratch.packer)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = cuda::bind(&self.shared.context).and_then(|()| {
            let stream = PrivateStream::new()?;
            self.shared.progress.precede(stream.get())?;
            // SAFETY: the stream waits for the marker behind every use.
            unsafe { self.packer.free(stream.get()) }
        });
    }
}
