//! The ways in which a launch can fail.

use crate::feature::entry::StreamBatch;
use crate::ffi::cuda;
use crate::supervise::abort::{ABORT_TIMEOUT, abort_all, mark_cancelled};
use crate::types::error::{Error, Result};

/// Errors are boxed in a launch, since moving a `Result` of their size would double its cost.
pub(super) enum Failure {
    /// No call was launched, and the communicators are as they were.
    Refused(Box<Error>),
    /// No call was launched, because another rank has made a different one.
    Differs(Box<Error>),
    /// Some of the work may be running.
    Fatal(Box<Error>),
    /// It may also not be ordered with the buffers' later uses.
    Unordered(Box<Error>),
}

impl Failure {
    /// The handles must be unlocked, and the buffers still borrowed.
    #[cold]
    pub(super) fn into_result(self, batches: &[StreamBatch<'_>]) -> Result<()> {
        let states = Vec::from_iter(batches.iter().map(StreamBatch::state));
        Err(match self {
            Self::Refused(error) => *error,
            // The calls count as cancelled at once. So the next wait gives the error, whichever rank
            // came first and on whatever host.
            Self::Differs(error) => {
                states
                    .iter()
                    .for_each(|state| mark_cancelled(state, &error));
                return Ok(());
            }
            Self::Fatal(error) => abort_all(&states, *error, ABORT_TIMEOUT),
            Self::Unordered(error) => {
                let error = abort_all(&states, *error, ABORT_TIMEOUT);
                wait_for_streams(batches);
                error
            }
        })
    }
}

/// The last way to make it safe to give the buffers back.
#[cold]
pub(super) fn wait_for_streams(batches: &[StreamBatch<'_>]) {
    for StreamBatch { target, .. } in batches {
        // A stream that cannot be waited for is capturing, or its GPU has faulted.
        let _ = cuda::bind(&target.state.context)
            .and_then(|()| target.nccl_stream()?.synchronize())
            .and_then(|()| target.stream().synchronize());
    }
}
