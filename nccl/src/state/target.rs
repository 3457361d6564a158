//! A communicator together with the stream on which its calls go.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::comm_state::CommState;
use crate::control::Label;
use crate::ffi::cuda::{DriverResult, PrivateStream, StreamRef};
use crate::types::error::{Error, Result};
use crate::workarounds::Fault;

#[derive(Clone)]
pub(crate) struct StreamTarget {
    pub state: Arc<CommState>,
    pub cudarc_stream: Arc<CudaStream>,
    /// A stream that cudarc does not own, which takes the place of `cudarc_stream`.
    pub raw_stream: Option<StreamRef<'static>>,
    pub may_capture: bool,
    /// Messages are given to NCCL as they are.
    pub is_zero_copy: bool,
    pub has_deadline: bool,
    pub label: Option<Arc<Label>>,
    /// The stream that this crate is capturing, if the calls go into one of its graphs.
    pub recording: Option<Arc<PrivateStream>>,
}

impl StreamTarget {
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
            && Arc::ptr_eq(&self.cudarc_stream, &other.cudarc_stream)
            && (self.raw_stream, self.may_capture) == (other.raw_stream, other.may_capture)
            && (self.is_zero_copy, self.has_deadline) == (other.is_zero_copy, other.has_deadline)
            && self.label == other.label
            && self.recording.is_some() == other.recording.is_some()
    }

    pub(crate) fn is_on(&self, stream: &Arc<CudaStream>) -> bool {
        Arc::ptr_eq(stream, &self.cudarc_stream) && self.raw_stream.is_none()
    }

    pub(crate) fn stream(&self) -> StreamRef<'_> {
        (self.raw_stream).unwrap_or_else(|| StreamRef::of(&self.cudarc_stream))
    }

    /// On NCCL's worker thread, the per-thread handle would name another stream.
    pub(crate) fn needs_stand_in(&self) -> bool {
        let (state, stream) = (&self.state, self.stream());
        state.params.has_worker && stream.is_per_thread()
            || state.workarounds.has(Fault::CopyEnginesOnDefaultStream) && stream.is_default()
    }

    /// The stream to hand to NCCL.
    #[inline(always)]
    pub(crate) fn nccl_stream(&self) -> DriverResult<StreamRef<'_>> {
        if self.needs_stand_in() {
            return self.state.private_stream();
        }
        Ok(self.stream())
    }

    /// Checks the stream's GPU, binds its context, and tells whether it is capturing.
    #[inline(always)]
    pub(crate) fn is_capturing(&self, operation: &'static str) -> Result<bool> {
        let state = &self.state;
        state.same_device(operation, "stream", self.cudarc_stream.context())?;
        state.bind(operation)?;
        (self.stream().is_capturing()).map_err(|error| state.origin(operation).cuda(error))
    }

    /// For the steps of a recovery, which cannot tell a rank that is late from one that is lost.
    pub(crate) fn require_deadline(&self, operation: &'static str) -> Result<()> {
        match self.has_deadline {
            true => Ok(()),
            false => Err(self.state.origin(operation).invalid(
                "it would wait for ever for a rank that is lost. Call it on the communicator itself, \
                 not on `without_deadline()`",
            )),
        }
    }

    pub(crate) fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        if self.is_capturing(operation)? {
            let origin = self.state.origin(operation);
            return Err(Error::Capturing {
                origin,
                involves_host: true,
            });
        }
        Ok(())
    }
}
