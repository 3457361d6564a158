//! For frameworks that hold raw streams and raw communicators.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use nccl_sys::ncclComm_t;

use super::communicator::Comm;
use crate::feature::Features;
use crate::ffi::cuda::StreamRef;
use crate::state::target::StreamTarget;
use crate::supervise::locking::lock_handle;
use crate::supervise::management::end_second;
use crate::supervise::wait::Wait;
use crate::types::error::Result;

/// For frameworks. See also [`RawBuffer`](crate::RawBuffer).
impl Comm {
    /// As [`on`](Self::on), for a stream that cudarc does not own.
    ///
    /// [`stream`](Self::stream) still returns this handle's cudarc stream.
    ///
    /// # Safety
    /// `stream` is a stream in the primary context of the communicator's GPU for as long as the
    /// result, or anything made from it, is alive.
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub unsafe fn on_raw(&self, stream: CUstream) -> Self {
        // SAFETY: the caller promises that the stream outlives the handle.
        let raw_stream = Some(unsafe { StreamRef::from_raw(stream) });
        self.with_target(StreamTarget {
            raw_stream,
            ..self.target.clone()
        })
    }

    /// NCCL's handle, or null once the communicator has been aborted.
    ///
    /// Using it is sound only while no other thread calls this communicator or can abort it. A
    /// wait that times out aborts, and so does [`Watchdog::Abort`](crate::Watchdog::Abort).
    pub fn as_raw(&self) -> ncclComm_t {
        self.target.state.unguarded_handle()
    }

    /// Lets queued work finish and gives up the handle, which the caller must then end.
    ///
    /// # Errors
    /// As [`close`](Self::close). This handle is then dropped.
    pub fn into_raw(self) -> Result<ncclComm_t> {
        const INTO_RAW: &str = "into_raw";
        let (state, _owner) = self.into_owner(INTO_RAW)?;
        Wait::for_calls(&state, INTO_RAW).block()?;
        let mut guard = lock_handle(&state, INTO_RAW, false)?;
        state.require_alive(INTO_RAW)?;
        let handle = state.handle(&guard, INTO_RAW)?.raw();
        state.take_handle(&mut guard, INTO_RAW);
        Features::cancel(&state);
        end_second(&state, &mut guard, |state, second| {
            if let Err(error) = state.bind(INTO_RAW).and_then(|()| second.destroy()) {
                log::warn!("{error}");
            }
        });
        state.channel.leave(None, false);
        state.channel.close();
        // NCCL goes on pointing to the name, and to any memory that is still registered.
        std::mem::forget(Arc::clone(&state));
        Ok(handle)
    }
}
