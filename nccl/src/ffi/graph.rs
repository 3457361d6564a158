//! Capturing a stream, and the graph that results.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use cudarc::driver::{DriverError, result};
use once_cell::sync::OnceCell;

use super::cuda::{DriverResult, EventRef, StreamRef, beside_captures, driver_function};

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
        let (mut executable, mut nodes) = (null_mut(), 0);
        // SAFETY: the graph is alive, and the rest is there to write to.
        let instantiate = |graph| unsafe {
            sys::cuGraphGetNodes(graph, null_mut(), &mut nodes).result()?;
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()
        };
        std::mem::ManuallyDrop::new(self).end(instantiate)?;
        Ok(Executable(executable, places(nodes)))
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

/// A stream's queue holds 28 launches of a small graph with NCCL's kernels, and 24 of one with 81 nodes.
/// Larger ones are given more room, but always so that several launches fit.
fn places(nodes: usize) -> usize {
    (48 + nodes / 4).min(240)
}

/// A graph that can be launched, and its places in a queue. Its context must outlive it.
pub(crate) struct Executable(sys::CUgraphExec, usize);

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for Executable {}

impl Executable {
    /// # Safety
    /// `stream` is a stream of the graph's context, and all that the graph refers to is valid until
    /// the stream has run it.
    pub(crate) unsafe fn launch(&mut self, stream: sys::CUstream) -> DriverResult<()> {
        super::queue::take(self.1);
        // SAFETY: this value owns the graph, and the caller vouches for the rest.
        unsafe { result::graph::launch(self.0, stream) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this value owns the graph, and the driver lets its launches finish.
        let _ = beside_captures(|| unsafe { result::graph::exec_destroy(self.0) });
    }
}

/// Where a stream stands in a capture that other code began.
pub(crate) struct CapturePoint<'a> {
    /// No other capture in this process has it.
    pub id: u64,
    stream: StreamRef<'a>,
    graph: sys::CUgraph,
    last_nodes: Vec<sys::CUgraphNode>,
}

/// A node of a graph, as a number that can cross threads.
#[derive(Clone, Copy)]
pub(crate) struct Node(usize);

impl<'a> CapturePoint<'a> {
    /// `stream` is capturing, and goes on doing so while the result is used.
    pub(crate) fn of(stream: StreamRef<'a>) -> DriverResult<Self> {
        type GetInfo = unsafe extern "C" fn(
            sys::CUstream,
            *mut sys::CUstreamCaptureStatus,
            *mut u64,
            *mut sys::CUgraph,
            *mut *const sys::CUgraphNode,
            *mut usize,
        ) -> CUresult;
        // Every driver has this version of the function.
        static GET_INFO: OnceCell<Option<GetInfo>> = OnceCell::new();
        // SAFETY: that is the function's type.
        let find = || unsafe { driver_function("cuStreamGetCaptureInfo_v2") };
        let get_info =
            (GET_INFO.get_or_init(find)).ok_or(DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;

        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph, mut nodes, mut count) = (0, null_mut(), std::ptr::null(), 0);
        let raw = stream.raw();
        // SAFETY: the stream is valid for `'a`, and the rest is there to write to.
        unsafe {
            get_info(
                raw,
                &mut status,
                &mut id,
                &mut graph,
                &mut nodes,
                &mut count,
            )
        }
        .result()?;
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
        }
        // SAFETY: the driver keeps so many nodes there until the next call on the stream.
        let last_nodes = Vec::from_iter((0..count).map(|index| unsafe { *nodes.add(index) }));
        Ok(Self {
            id,
            stream,
            graph,
            last_nodes,
        })
    }

    /// Makes each launch of the graph wait here for `event`'s latest record outside it.
    ///
    /// # Safety
    /// The event outlives the graph.
    pub(crate) unsafe fn wait_at_launch(&self, event: EventRef<'_>) -> DriverResult<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL;
        // SAFETY: both handles are alive.
        unsafe { result::stream::wait_event(self.stream.raw(), event.raw(), flags) }
    }

    /// Makes each launch of the graph record `event` here. The stream's later work does not wait for
    /// that.
    ///
    /// # Safety
    /// The event outlives the graph, and `after` is a node of it.
    pub(crate) unsafe fn record_at_launch(
        mut self,
        event: EventRef<'_>,
        after: Option<Node>,
    ) -> DriverResult<Node> {
        (self.last_nodes).extend(after.map(|node| node.0 as sys::CUgraphNode));
        let (mut node, nodes, count) =
            (null_mut(), self.last_nodes.as_ptr(), self.last_nodes.len());
        // SAFETY: the capture keeps its graph alive, and the nodes are that graph's.
        unsafe { sys::cuGraphAddEventRecordNode(&mut node, self.graph, nodes, count, event.raw()) }
            .result()?;
        Ok(Node(node as usize))
    }
}
