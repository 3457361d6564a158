//! Memory from `ncclMemAlloc`.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::ffi::cuda::{self, DriverResult, Event, StreamRef, beside_captures};
use crate::ffi::nccl::{Caller, call};
use crate::types::error::Result;

/// Freeing it waits for nothing, so it is leaked unless it is known to be idle. Drop it only once it
/// is deregistered, or its communicator has ended.
pub(super) struct Allocation {
    pub address: u64,
    bytes: usize,
    caller: Caller,
    /// Follows the last use.
    idle: Option<Event>,
    context: Arc<CudaContext>,
}

impl Allocation {
    pub(super) fn new(caller: Caller, context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        let (mut address, context) = (null_mut(), Arc::clone(context));
        // SAFETY: `address` is a pointer to write to.
        let allocate = || Ok(unsafe { call!(caller, ?ncclMemAlloc(&mut address, bytes)) });
        cuda::bind(&context)
            .and_then(|()| beside_captures(allocate))
            .map_err(|error| caller.origin.cuda(error))??;
        Ok(Self {
            address: address as u64,
            bytes,
            caller,
            idle: None,
            context,
        })
    }

    /// `stream` follows all of its uses.
    pub(super) fn mark_last_use(&mut self, stream: StreamRef<'_>) -> DriverResult<()> {
        if !stream.is_capturing()? {
            let event = Event::new()?;
            event.get().record(stream)?;
            self.idle = Some(event);
        }
        Ok(())
    }

    pub(super) fn is_idle(&self) -> bool {
        let has_fired = |event: &Event| beside_captures(|| event.get().has_fired()) == Ok(true);
        self.idle.as_ref().is_some_and(has_fired)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this value owns the allocation, whose last use has finished.
        let free = || Ok(unsafe { call!(self.caller, ?ncclMemFree(self.address as _)) }.is_ok());
        if !self.is_idle()
            || cuda::bind(&self.context).and_then(|()| beside_captures(free)) != Ok(true)
        {
            let bytes = self.bytes;
            log::warn!("{bytes} bytes of GPU memory may still be in use, so they were not freed");
        }
    }
}
