//! For frameworks that hold raw streams and raw communicators.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use nccl_sys::ncclComm_t;

use super::builder::CommBuilder;
use super::communicator::Comm;
use super::hardware::allow_direct_writes;
use super::pending::PendingComm;
use crate::ffi::comm::CommRef;
use crate::ffi::cuda::StreamRef;
use crate::state::target::StreamTarget;
use crate::supervise::abort::release_graphs;
use crate::supervise::locking::lock_handle;
use crate::supervise::wait::Wait;
use crate::types::error::{Origin, Result};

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

    /// A handle whose calls may be captured into the program's own CUDA graphs.
    ///
    /// Captured calls are neither compared in checking mode nor watched when they replay, but a
    /// [`synchronize`](Self::synchronize) behind a replay keeps its deadline. CUDA invalidates a
    /// capture that waits for an earlier event, so cudarc's event tracking must be off.
    ///
    /// # Safety
    /// The communicator and every captured buffer outlive the graph. Each replay is ordered with
    /// those buffers' other uses, is made by all ranks alike, and is neither launched nor running
    /// once the communicator is dead, revoked or suspended.
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub unsafe fn allow_capture(&self) -> Self {
        self.target.state.progress.note_capture();
        self.with_target(StreamTarget {
            may_capture: true,
            ..self.target.clone()
        })
    }

    /// Takes over a communicator that other code made, and will end it.
    ///
    /// # Safety
    /// As [`CommBuilder::from_raw`].
    ///
    /// # Errors
    /// As [`CommBuilder::from_raw`].
    pub unsafe fn from_raw(stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { Self::builder().from_raw(stream, handle) }
    }

    /// Uses a communicator that other code keeps owning.
    ///
    /// # Safety
    /// As [`CommBuilder::from_raw_borrowed`].
    ///
    /// # Errors
    /// As [`CommBuilder::from_raw`].
    pub unsafe fn from_raw_borrowed(stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { Self::builder().from_raw_borrowed(stream, handle) }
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
        let mut guard = lock_handle(&state, INTO_RAW)?;
        state.require_alive(INTO_RAW)?;
        let handle = state.handle(&guard, INTO_RAW)?.raw();
        state.take_handle(&mut guard, INTO_RAW);
        release_graphs(&state);
        // NCCL goes on pointing to the name, and to any memory that is still registered.
        std::mem::forget(Arc::clone(&state));
        Ok(handle)
    }
}

impl CommBuilder {
    /// Takes over a communicator that other code made, and will end it. NCCL's own options are
    /// fixed by then, so only this crate's apply.
    ///
    /// # Safety
    /// `handle` is a ready communicator of the NCCL that this crate loaded, shares no resources
    /// with another (nor will with a child), and is used by no other code from now on.
    ///
    /// # Errors
    /// If `handle` is null or on another GPU than `stream`. The caller then still owns it.
    pub unsafe fn from_raw(&self, stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Comm> {
        // SAFETY: the caller hands the communicator over.
        unsafe { self.adopt(stream, handle, false) }
    }

    /// Uses a communicator that other code keeps owning.
    ///
    /// It is never aborted or destroyed here. After a failure its kernels stay stuck until its
    /// owner aborts it.
    ///
    /// # Safety
    /// `handle` is a ready communicator of the NCCL that this crate loaded, and will share no
    /// resources with a child. It is not ended, revoked or suspended before the result and all that
    /// was made from it are dropped, and no other code calls it while one of their methods runs or
    /// a completion is awaited.
    ///
    /// # Errors
    /// As [`from_raw`](Self::from_raw).
    pub unsafe fn from_raw_borrowed(
        &self,
        stream: Arc<CudaStream>,
        handle: ncclComm_t,
    ) -> Result<Comm> {
        // SAFETY: the caller lends the communicator.
        unsafe { self.adopt(stream, handle, true) }
    }

    /// # Safety
    /// As [`from_raw`](Self::from_raw), or [`from_raw_borrowed`](Self::from_raw_borrowed).
    unsafe fn adopt(
        &self,
        stream: Arc<CudaStream>,
        handle: ncclComm_t,
        is_borrowed: bool,
    ) -> Result<Comm> {
        let origin = Origin::new("from_raw");
        if handle.is_null() {
            return Err(origin.invalid("`handle` is null"));
        }
        let (mut pending, _) = PendingComm::new(origin, self, stream, None)?;
        pending.params.is_borrowed = is_borrowed;
        // NCCL does not tell how a communicator was configured.
        pending.params.has_worker = true;
        (pending.params.resources.orders_replays).store(true, Ordering::Relaxed);
        pending.params.may_use_copy_engines = true;
        let caller = pending.caller;
        // SAFETY: the caller vouches for the handle.
        let comm = unsafe { pending.adopt(CommRef::new(caller, handle)) }?;
        allow_direct_writes(caller, comm.stream().context(), comm.size());
        Ok(comm)
    }
}
