//! Keeping one graph of a communicator alive, from its first capture to its end.
//!
//! While a communicator has a graph, NCCL may hand a launch's network transfers to its proxy thread
//! through a stream, in their turn. Once it has none, it hands them over at once. They then overtake
//! those that are still in that stream, and the ranks hang. The kept graph is never launched. It is
//! a message to self, which needs no peer and registers no memory.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use nccl_sys::{Version, ncclDataType_t};

use super::entry::StreamBatch;
use crate::ffi::comm::CommRef;
use crate::ffi::cuda::{self, PrivateStream, StreamRef};
use crate::ffi::graph::Capture;
use crate::ffi::nccl::{Status, call, int};
use crate::os::backoff::Backoff;
use crate::state::comm_state::CommState;
use crate::types::error::Result;

/// Whether NCCL may know of a graph when `batch` is launched.
#[inline(always)]
pub(super) fn may_have_graphs(batch: &StreamBatch<'_>) -> bool {
    batch.is_capturing || (batch.state().params.resources.was_captured).load(Ordering::Relaxed)
}

/// Records the graph, if it is needed. `handle` is `state`'s, and its lock keeps an abort from
/// missing the graph.
pub(super) fn ensure(state: &CommState, handle: CommRef<'_>) -> Result<()> {
    (state.params.resources.was_captured).store(true, Ordering::Relaxed);
    if state.kept_graph.get().is_none() && is_needed(state) {
        record(state, handle)?;
    }
    Ok(())
}

fn is_needed(state: &CommState) -> bool {
    // The versions between the ranges keep the order themselves. Older ones do not, but beside a
    // graph they never free what a launch within a host allocates.
    let version = state.library.version();
    let overtakes = (Version::new(2, 19, 4)..Version::new(2, 24, 0)).contains(&version)
        || version >= Version::new(2, 27, 0);
    // In that mode, each launch waits for one of every other rank in the process.
    let launches_together =
        || std::env::var("NCCL_LAUNCH_MODE").is_ok_and(|mode| mode.eq_ignore_ascii_case("GROUP"));
    // The graph would block the destroy of a borrowed communicator's owner.
    state.size > 1 && overtakes && !state.params.is_borrowed && !launches_together()
}

#[cold]
fn record(state: &CommState, handle: CommRef<'_>) -> Result<()> {
    let failed = |error| handle.caller.origin.cuda(error);
    cuda::bind(&state.context).map_err(failed)?;
    let stream = PrivateStream::new().map_err(failed)?;
    let capture = Capture::begin(stream.get()).map_err(failed)?;
    send_to_self(state, handle, stream.get())?;
    let graph = capture.finish().map_err(failed)?;
    state.add_graph((state.kept_graph).get_or_init(|| Arc::new(Mutex::new(Some(graph)))));
    Ok(())
}

fn send_to_self(state: &CommState, handle: CommRef<'_>, stream: StreamRef<'_>) -> Result<()> {
    let (caller, comm, stream) = (handle.caller, handle.raw(), stream.raw().cast());
    // NCCL would leave out a message whose two addresses are equal.
    let (from, to) = (state.spare_byte as _, null_mut());
    let (bytes, own) = (ncclDataType_t::ncclUint8, int(state.rank));
    // SAFETY: the group is ended on this thread, and its message is empty.
    unsafe {
        call!(caller, ncclGroupStart())?;
        let queued = call!(caller, ncclSend(from, 0, bytes, own, comm, stream))
            .and_then(|_| call!(caller, ncclRecv(to, 0, bytes, own, comm, stream)));
        queued.and(call!(caller, ncclGroupEnd()))?;
    }
    // A nonblocking communicator's worker waits for no peer here.
    let backoff = Backoff::spinning();
    while let Status::InProgress = handle.async_status()? {
        backoff.pause();
    }
    Ok(())
}
