//! Capturing a stream, and the graph that results.

use std::ptr::null_mut;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::cuda::{DriverResult, StreamRef};

/// A capture in progress. Dropping it throws away what was captured.
pub(crate) struct Capture<'a>(StreamRef<'a>);

impl<'a> Capture<'a> {
    pub(crate) fn begin(stream: StreamRef<'a>) -> DriverResult<Self> {
        // Any stricter mode would forbid ordinary calls on other streams meanwhile.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is valid for `'a`.
        unsafe { result::stream::begin_capture(stream.raw(), mode) }.map(|()| Self(stream))
    }

    pub(crate) fn finish(self) -> DriverResult<Executable> {
        let mut executable = null_mut();
        // SAFETY: the graph is alive, and `executable` is a handle to write to.
        let instantiate =
            |graph| unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0) }.result();
        std::mem::ManuallyDrop::new(self).end(instantiate)?;
        Ok(Executable(executable))
    }

    fn end(&self, with_graph: impl FnOnce(sys::CUgraph) -> DriverResult<()>) -> DriverResult<()> {
        // SAFETY: the stream is valid for `'a`.
        let graph = unsafe { result::stream::end_capture(self.0.raw()) }?;
        let outcome = with_graph(graph);
        // SAFETY: nothing else knows the graph, and an executable does not refer to it.
        let _ = unsafe { result::graph::destroy(graph) };
        outcome
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _ = self.end(|_| Ok(()));
    }
}

/// A graph that can be launched. Its context must outlive it.
pub(crate) struct Executable(sys::CUgraphExec);

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for Executable {}

impl Executable {
    /// # Safety
    /// `stream` is a stream of the graph's context, and all that the graph refers to is valid until
    /// the stream has run it.
    pub(crate) unsafe fn launch(&mut self, stream: sys::CUstream) -> DriverResult<()> {
        // SAFETY: this value owns the graph, and the caller vouches for the rest.
        unsafe { result::graph::launch(self.0, stream) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this value owns the graph, and the driver lets its launches finish.
        let _ = unsafe { result::graph::exec_destroy(self.0) };
    }
}
