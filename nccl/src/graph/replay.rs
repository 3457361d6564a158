//! A graph that owns its buffers.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use super::buffers::{BufferStreams, GraphBuffers, list};
use super::feature::{GraphSlot, Graphs};
use super::recorder::Recorder;
use super::recording::{span_of, with_recording};
use super::shared::in_use;
use crate::comm::Comm;
use crate::control::{Call, LaneId};
use crate::enqueue::check::check_eager_target;
use crate::enqueue::launch::enqueue;
use crate::feature::Features;
use crate::feature::entry::{CountsAs, Entry};
use crate::ffi::cuda::{self, PrivateStream};
use crate::ffi::graph::Capture;
use crate::ffi::nccl::Status;
use crate::operations::call::Enqueue;
use crate::operations::launch_args::LaunchArgs;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::os::mutex::lock;
use crate::state::comm_state::Link;
use crate::types::buffer::Operand;
use crate::types::digest::Digest;
use crate::types::error::Result;

const RECORD: &str = Kind::Record.name();
const REPLAY: &str = Kind::Replay.name();

/// A sequence of calls in a CUDA graph, together with the buffers that they use.
///
/// It owns those buffers and keeps its communicators alive, so no order of drops can make a replay
/// reach freed memory. Replays have the communicator's deadline, and go on the stream of the handle
/// that the graph was made from.
///
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// let x = comm.alloc::<f32>(1, MemoryKind::Window)?;
/// let all = comm.alloc::<f32>(comm.size(), MemoryKind::Window)?;
/// let mut graph = Graph::new(&comm, (x, all));
/// graph.record(|recorder, (mut x, mut all)| {
///     recorder.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
///     recorder.all_gather(&x, &mut all)
/// })?;
/// for step in 1..=3 {
///     comm.stream().memcpy_htod(&[step as f32], &mut graph.views_mut().0)?;
///     graph.replay()?;
/// }
/// comm.synchronize()?;
/// assert_eq!(comm.stream().clone_dtoh(&graph.buffers().1.as_view())?, [6.0, 6.0]);
/// # comm.synchronize() }).unwrap();
/// ```
pub struct Graph<B> {
    // Dropped in this order, since NCCL's teardown waits for the graph.
    recorded: Option<Recorded>,
    streams: BufferStreams,
    buffers: B,
    comm: Comm,
}

struct Recorded {
    slot: Arc<GraphSlot>,
    /// The graph's own comes first.
    members: Vec<Member>,
}

/// A communicator in the graph, on the graph's stream, and what a replay is to it.
struct Member {
    comm: Comm,
    signature: Signature,
    calls: Vec<(LaneId, Call)>,
}

impl Member {
    fn entry<'e, 'a>(
        &'e self,
        buffers: &'e mut [Operand<'a>],
        enqueue: &'e dyn Enqueue,
        location: &'static Location<'static>,
    ) -> Entry<'e, 'a> {
        Entry {
            counts_as: CountsAs::Recorded(&self.calls),
            ..Entry::new(
                &self.comm.target,
                &self.signature,
                buffers,
                enqueue,
                location,
            )
        }
    }
}

/// Makes each member's waits answer for the others, until one has vouched for this replay.
fn link(members: &[Member]) {
    let states = members.iter().map(|member| &member.comm.target.state);
    let all = Vec::from_iter(states.map(|state| (state, state.progress.placed())));
    for &(state, marker) in &all {
        let mut links = lock(&state.linked);
        for &(other, other_marker) in all.iter().filter(|(other, _)| !Arc::ptr_eq(other, state)) {
            links.retain(|link| !Arc::ptr_eq(&link.other, other));
            links.push(Link {
                other: Arc::clone(other),
                marker,
                other_marker,
                confirmation: Arc::default(),
            });
        }
    }
}

impl Enqueue for GraphSlot {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        let (origin, mut slot) = (args.caller.origin, lock(self));
        let ended = || origin.invalid("the communicator has ended");
        // SAFETY: the graph refers to its own buffers, which are acquired, and to its
        // communicators, which are locked. The recorder's unsafe calls vouched for anything else.
        let launched = unsafe { slot.as_mut().ok_or_else(ended)?.launch(args.stream.cast()) };
        launched
            .map(|()| Status::Done)
            .map_err(|error| origin.cuda(error))
    }
}

impl<B: GraphBuffers> Graph<B> {
    /// A graph that owns `buffers` and has recorded nothing yet.
    pub fn new(comm: &Comm, mut buffers: B) -> Self {
        Self {
            recorded: None,
            streams: BufferStreams::of(&mut buffers),
            buffers,
            comm: comm.clone(),
        }
    }

    /// Records the calls that `calls` makes on its [`Recorder`], and launches none of them. It is
    /// as collective as they are. What was recorded before is replaced.
    ///
    /// # Errors
    /// Those of `calls`, or if a buffer is on another GPU. The graph then holds what it held before.
    /// Meanwhile, a call on the graph's buffers that is not made on a recorder is refused.
    pub fn record(
        &mut self,
        calls: impl for<'a> FnOnce(&Recorder, B::ViewsMut<'a>) -> Result<()>,
    ) -> Result<()> {
        let state = &self.comm.target.state;
        let failed = |error| state.origin(RECORD).cuda(error);
        check_eager_target(&self.comm.target, RECORD)?;
        let (owned, validator) = (list(&mut self.buffers), state.validator(Kind::Record));
        if owned.is_incomplete {
            return Err(in_use(state.origin(RECORD)));
        }
        (owned.outputs.iter()).try_for_each(|buffer| validator.buffer("buffers", buffer, None))?;
        let stream = PrivateStream::new().map_err(failed)?;
        let spans = Vec::from_iter(owned.outputs.iter().map(span_of));
        drop(owned);
        let (recorder, executable) =
            with_recording(stream, spans, self.comm.target.has_deadline, |recording| {
                let recorder = Recorder::new(&self.comm, recording);
                let capture = Capture::begin(recording.stream.get()).map_err(failed)?;
                calls(&recorder, self.buffers.views_mut())?;
                Result::<_>::Ok((
                    recorder,
                    cuda::bind(&state.context).and_then(|()| capture.finish()),
                ))
            })?;
        let members = std::mem::take(&mut *lock(&recorder.members));
        let slot = Arc::new(Mutex::new(Some(executable.map_err(failed)?)));
        for member in &members {
            Features::get::<Graphs>(&member.target.state).add(&slot);
            // An abort that came before the line above is waiting for this graph.
            check_eager_target(&member.target, RECORD)?;
        }

        let with_signature = |member: Comm| {
            let mut signature = Signature::of(Kind::Replay);
            let calls = recorder.recording.calls_on(&member.target.state);
            if calls.iter().any(|(lane, _)| *lane == LaneId::Collectives) {
                signature.count = Some(member.count(Digest::of(RECORD.as_bytes())));
            } else {
                signature.peers = Peers::Unknown;
            }
            Member {
                comm: member,
                signature,
                calls,
            }
        };
        let members = members.into_iter().map(with_signature).collect();
        self.recorded = Some(Recorded { slot, members });
        Ok(())
    }

    /// Launches the recorded calls on the buffers as they are now. All ranks that take part in
    /// them replay too, each from a thread of its own.
    ///
    /// # Errors
    /// If nothing was recorded, or as [`Comm::run`].
    #[track_caller]
    pub fn replay(&mut self) -> Result<()> {
        let (target, location) = (&self.comm.target, Location::caller());
        let Some(Recorded { slot, members }) = &self.recorded else {
            let origin = target.state.origin(REPLAY);
            return Err(origin.invalid("nothing is recorded. Call `record` first"));
        };
        check_eager_target(target, REPLAY)?;
        let mut buffers = list(&mut self.buffers);
        if buffers.is_incomplete {
            return Err(in_use(target.state.origin(REPLAY)));
        }
        let own = members[0].entry(&mut buffers.outputs, &**slot, location);
        if members.len() == 1 {
            return enqueue(&mut [own]);
        }
        // The others launch nothing, but are locked, checked, logged and watched.
        let nothing = |_: &LaunchArgs| Ok(Status::Done);
        let mut entries = vec![own];
        entries.extend(
            members[1..]
                .iter()
                .map(|member| member.entry(&mut [], &nothing, location)),
        );
        enqueue(&mut entries).map(|()| link(members))
    }

    /// The buffers, to read between replays.
    pub fn buffers(&self) -> &B {
        &self.buffers
    }

    /// A view of each buffer, to write between replays.
    pub fn views_mut(&mut self) -> B::ViewsMut<'_> {
        self.buffers.views_mut()
    }

    /// Gives the buffers back. Replays that were launched still finish.
    pub fn into_buffers(self) -> B {
        drop((self.recorded, self.comm, self.streams));
        self.buffers
    }
}

impl<B: fmt::Debug> fmt::Debug for Graph<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("is_recorded", &self.recorded.is_some())
            .field("buffers", &self.buffers)
            .finish_non_exhaustive()
    }
}
