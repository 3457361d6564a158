//! Keeping one graph of a communicator alive, from its first capture to its end.
//!
//! While a communicator has a graph, NCCL may hand a launch's network transfers to its proxy thread
//! through a stream, in their turn. Once it has none, it hands them over at once. They then overtake
//! those that are still in that stream, and the ranks hang. The kept graph is never launched. It is
//! a message to self, which needs no peer and registers no memory.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use nccl_sys::ncclDataType_t;

use crate::ffi::comm::CommRef;
use crate::ffi::cuda::{PrivateStream, RelaxedCaptureMode, StreamRef};
use crate::ffi::graph::{Capture, Executable};
use crate::ffi::nccl::{call, int};
use crate::os::deadline::Deadline;
use crate::state::comm_state::CommState;
use crate::supervise::abort::abort_all;
use crate::supervise::diagnosis;
use crate::types::error::Result;

/// `handle` is `state`'s, whose context is current.
#[cold]
pub(super) fn record(state: &Arc<CommState>, handle: CommRef<'_>) -> Result<Executable> {
    let origin = handle.caller.origin;
    let failed = |error| origin.cuda(error);
    let _relaxed = RelaxedCaptureMode::new().map_err(failed)?;
    let stream = PrivateStream::new().map_err(failed)?;
    let capture = Capture::begin(stream.get()).map_err(failed)?;
    send_to_self(state, handle, stream.get())?;
    let deadline = Deadline::after(state.timeout());
    let in_time = || match deadline.has_passed() {
        true => Err(diagnosis::timeout(state, origin.operation)),
        false => Ok(()),
    };
    if let Err(error) = handle.await_worker(in_time) {
        if deadline.has_passed() {
            // The worker may still use them.
            std::mem::forget(capture);
            std::mem::forget(stream);
        }
        return Err(abort_all(&[state], error, Duration::ZERO));
    }
    capture.finish().map_err(failed)
}

fn send_to_self(state: &CommState, handle: CommRef<'_>, stream: StreamRef<'_>) -> Result<()> {
    let (caller, stream) = (handle.caller, stream.raw().cast());
    // NCCL would leave out a message whose two addresses are equal.
    let (from, to) = (state.spare_byte as _, null_mut());
    let (bytes, own) = (ncclDataType_t::ncclUint8, int(state.rank));
    // SAFETY: the group is ended on this thread, and its message is empty.
    unsafe {
        call!(caller, ncclGroupStart())?;
        let queued = handle.on_each(|comm| {
            call!(caller, ncclSend(from, 0, bytes, own, comm, stream))?;
            call!(caller, ncclRecv(to, 0, bytes, own, comm, stream))
        });
        queued.and(call!(caller, ncclGroupEnd()))?;
    }
    Ok(())
}
