//! The handle whose calls are recorded.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUdeviceptr, CUstream};

use super::feature::Graphs;
use super::recording::Recording;
use crate::comm::Comm;
use crate::feature::Features;
use crate::ffi::cuda::StreamRef;
use crate::os::mutex::lock;
use crate::state::target::StreamTarget;
use crate::types::buffer::Buffer;
use crate::types::error::Result;

/// A [`Comm`] whose operations and groups go into a [`Graph`](crate::Graph).
///
/// It refuses buffers that the graph does not own, and calls that make the host wait.
///
/// **Work given to any cudarc stream meanwhile is not recorded**, even to the one that
/// [`Comm::stream`] returns for a recorder: it runs once, at once. Record kernels of your own on
/// [`Recorder::stream`].
#[derive(Debug)]
pub struct Recorder {
    comm: Comm,
    pub(super) recording: Arc<Recording>,
    /// The communicators that the graph is to keep alive, each once. Its own comes first.
    pub(super) members: Arc<Mutex<Vec<Comm>>>,
}

impl Recorder {
    pub(super) fn new(comm: &Comm, recording: &Arc<Recording>) -> Self {
        Features::join_launches::<Graphs>(&comm.target.state);
        // SAFETY: the target keeps the stream.
        let stream = unsafe { StreamRef::from_raw(recording.stream.get().raw()) };
        let target = StreamTarget {
            raw_stream: Some(stream),
            recording: Some(Arc::clone(&recording.stream)),
            may_capture: false,
            ..comm.target.clone()
        };
        Self {
            comm: comm.with_target(target),
            recording: Arc::clone(recording),
            members: Arc::new(Mutex::new(vec![comm.clone()])),
        }
    }

    /// A recorder for calls on `other`, a communicator of the same GPU, into the same graph.
    ///
    /// The graph keeps `other` alive. Its replays count as calls on both communicators, and a wait
    /// on either vouches for a whole replay.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(4).unwrap(); spawn_threads(|comm| {
    /// let mesh = comm.mesh(&[("dp", 2), ("tp", 2)])?; // four ranks
    /// let mut graph = Graph::new(&mesh["tp"], comm.stream().clone_htod(&[1])?);
    /// graph.record(|recorder, mut x| {
    ///     recorder.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    ///     recorder.with(&mesh["dp"]).all_reduce_in_place(&mut x, ReduceOp::Sum)
    /// })?;
    /// graph.replay()?;
    /// mesh["tp"].synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(graph.buffers())?, [4]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    #[must_use = "this records nothing: make the calls on the recorder that it returns"]
    pub fn with(&self, other: &Comm) -> Self {
        let on_other = |target: &StreamTarget| {
            other.with_target(StreamTarget {
                state: Arc::clone(&other.target.state),
                is_zero_copy: other.target.is_zero_copy,
                label: other.target.label.clone(),
                ..target.clone()
            })
        };
        Features::join_launches::<Graphs>(&other.target.state);
        let mut members = lock(&self.members);
        let is_other = |member: &Comm| Arc::ptr_eq(&member.target.state, &other.target.state);
        if let Some(own) = members.first().filter(|_| !members.iter().any(is_other)) {
            let member = on_other(&own.target);
            members.push(member);
        }
        let mut comm = on_other(&self.comm.target);
        comm.target.has_deadline &= other.target.has_deadline;
        Self {
            comm,
            recording: Arc::clone(&self.recording),
            members: Arc::clone(&self.members),
        }
    }

    /// The stream that is being captured, to record kernels between the calls. Give them
    /// [`address`](Self::address)es: a cudarc view would make the capture wait for its events,
    /// which CUDA forbids.
    ///
    /// # Safety
    /// The stream is used only until the recording ends, and its capture is left open. What is
    /// launched on it uses only the graph's buffers, or memory and modules that outlive every replay
    /// and are ordered with it.
    pub unsafe fn stream(&self) -> CUstream {
        self.comm.target.stream().raw()
    }

    /// Where `buffer` lies, for the arguments of a recorded kernel.
    ///
    /// # Errors
    /// Unless the graph owns it.
    pub fn address<T>(&self, buffer: &impl Buffer<T>) -> Result<CUdeviceptr> {
        self.recording
            .address(self.comm.target.state.origin("address"), &buffer.input())
    }
}

impl Deref for Recorder {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.comm
    }
}
