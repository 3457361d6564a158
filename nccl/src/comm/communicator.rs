//! [`Comm`]: a handle to one rank.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::CudaStream;

use super::builder::CommBuilder;
use crate::control::Label;
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::host::exchange::Exchange;
use crate::operations::Operation;
use crate::operations::call::AnyCall;
use crate::operations::signature::Signature;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::settings::finite;
use crate::state::target::StreamTarget;
use crate::supervise::close::{close, drop_last_handle};
use crate::supervise::completion::Completion;
use crate::supervise::history_file;
use crate::supervise::scope::Scope;
use crate::supervise::wait::{self, Wait};
use crate::types::digest::Digest;
#[cfg(doc)]
use crate::types::error::Error;
use crate::types::error::Result;

/// One rank of a communicator, with the stream that its calls go on.
///
/// A call returns once its kernel is in the stream. [`synchronize`](Self::synchronize) waits for
/// the kernels under a deadline, and is what vouches for the data.
///
/// It is `Send` and `Sync`, and a clone is another handle to the same rank. Calls from several
/// threads take turns, and all ranks must still make their collectives in one order.
///
/// Dropping the last handle lets queued work finish and then frees it, in bounded time. It is aborted
/// instead if it has failed or the thread is panicking.
/// The drop stops waiting at once if other ranks wait for a call of this one's. NCCL's teardown also waits
/// for graphs that captured the communicator.
///
/// In a forked child its calls are errors, and dropping it does nothing. Such a child should leave by
/// `_exit`, since CUDA's exit handlers are not meant for it.
#[derive(Clone)]
#[doc(alias("ncclComm_t", "communicator"))]
pub struct Comm {
    pub(crate) target: StreamTarget,
    owner: Arc<Owner>,
    /// In full. The target keeps only its start and a digest.
    label: Option<Arc<str>>,
    caller: Option<&'static Location<'static>>,
}

/// Ends the communicator when the last handle to it is dropped.
pub(super) struct Owner {
    /// `None` once it has been closed.
    state: Option<Arc<CommState>>,
    builder: CommBuilder,
    counts: Mutex<HashMap<u128, usize>>,
    attached: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(state) = &self.state else { return };
        if !state.process.is_current() {
            // The parent's NCCL has the same sockets and files.
            return std::mem::forget(self.state.take());
        }
        if let Some(scope) = std::mem::take(&mut self.builder.membership.scope).upgrade() {
            let state = Arc::clone(state);
            let owner = Self {
                state: self.state.take(),
                builder: std::mem::take(&mut self.builder),
                counts: Mutex::default(),
                attached: Mutex::default(),
            };
            return scope.keep(&state, Box::new(owner));
        }
        drop_last_handle(state);
    }
}

impl Comm {
    /// Starts a communicator with options.
    pub fn builder() -> CommBuilder {
        CommBuilder::default()
    }

    pub(crate) fn from_state(
        state: Arc<CommState>,
        stream: Arc<CudaStream>,
        builder: CommBuilder,
    ) -> Self {
        if let Some(scope) = builder.membership.scope.upgrade() {
            scope.add(&state, &builder.membership.ancestors);
        }
        Self {
            target: StreamTarget {
                state: Arc::clone(&state),
                cudarc_stream: stream,
                raw_stream: None,
                may_capture: false,
                is_zero_copy: false,
                has_deadline: true,
                label: None,
                recording: None,
            },
            owner: Arc::new(Owner {
                state: Some(state),
                builder,
                counts: Mutex::default(),
                attached: Mutex::default(),
            }),
            label: None,
            caller: None,
        }
    }

    /// This rank's number, from 0.
    #[doc(alias = "ncclCommUserRank")]
    pub fn rank(&self) -> usize {
        self.target.state.rank
    }

    /// The number of ranks.
    #[doc(alias("ncclCommCount", "world_size"))]
    pub fn size(&self) -> usize {
        self.target.state.size
    }

    /// The stream that this handle's calls go on. Its context tells the GPU.
    ///
    /// For a [`Recorder`](crate::Recorder) it is **not** the stream that is being captured: work
    /// given to it runs once, at once, and is in no replay.
    #[doc(alias = "ncclCommCuDevice")]
    pub fn stream(&self) -> &Arc<CudaStream> {
        if self.target.recording.is_some() {
            log::warn!(
                "`Comm::stream` of a recorder is not captured: work given to it runs once, and is \
                 in no replay. Record kernels on `Recorder::stream`"
            );
        }
        &self.target.cudarc_stream
    }

    /// A handle to the same communicator whose calls go on `stream`, to overlap them with compute.
    ///
    /// It is cheap to make, and keeps the communicator alive. cudarc's event tracking orders the
    /// calls with their buffers' other uses; where it cannot, the two streams wait for each other.
    /// A stream of another GPU is refused by each call.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut gradient = comm.stream().clone_htod(&[[1.0], [3.0]][comm.rank()])?;
    /// let side = comm.stream().context().new_stream()?;
    /// comm.on(&side).all_reduce_in_place(&mut gradient, ReduceOp::Avg)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&gradient)?, [2.0]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub fn on(&self, stream: &Arc<CudaStream>) -> Self {
        self.with_target(StreamTarget {
            cudarc_stream: Arc::clone(stream),
            raw_stream: None,
            ..self.target.clone()
        })
    }

    /// A handle whose messages go straight between registered buffers.
    ///
    /// NCCL moves a message rightly only if both of its buffers are registered, or neither is. No
    /// rank can see its peer's, so other handles copy registered and window memory through a plain
    /// temporary buffer, above 16 KiB. This one does not, in sends, receives, gathers and scatters.
    ///
    /// **Both ends must use such a handle**, which a wait verifies for sends and receives. A
    /// peer of another binding that registers its memory needs one at this end.
    ///
    /// Its calls refuse a plain buffer above that size, if the communicator has registered memory.
    /// Checking mode copies messages even on this handle, and a graph copies what NCCL's copy engines might run.
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub fn zero_copy(&self) -> Self {
        self.with_target(StreamTarget {
            is_zero_copy: true,
            ..self.target.clone()
        })
    }

    /// A handle whose calls may wait for their peers for any length of time, as a server's worker
    /// does for its next request.
    ///
    /// While such a call is the oldest unfinished one, no wait times out and the watchdog does not
    /// act. Waits still notice an abort, and a rank that has left or died.
    /// If another thread makes a call behind it, that call's deadline applies to both.
    /// Dropping the communicator gives the call five more seconds, and then aborts it.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let own: &[u8] = if comm.rank() == 0 { b"a prompt" } else { b"" };
    /// let request = comm.without_deadline().broadcast_bytes(own, 0)?;
    /// assert_eq!(request, b"a prompt");
    /// # comm.synchronize() }).unwrap();
    /// ```
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub fn without_deadline(&self) -> Self {
        self.with_target(StreamTarget {
            has_deadline: false,
            ..self.target.clone()
        })
    }

    /// A handle whose calls say what they are for. The ranks must agree on that too, so equal calls
    /// in another order give [`Error::Mismatch`] and not each other's data.
    ///
    /// A call with a label differs from one without. Messages carry it as collectives do, and a
    /// recorded call keeps the one that it was recorded with.
    ///
    /// ```
    /// # nccl_emulator::install(2).unwrap();
    /// let outcome = nccl::spawn_threads(|comm| {
    ///     let layer = comm.rank(); // a bug: the ranks are at different layers
    ///     let mut x = comm.stream().alloc_zeros::<f32>(8)?;
    ///     comm.labelled(format_args!("layers.{layer}")).all_reduce_in_place(&mut x, nccl::ReduceOp::Sum)?;
    ///     comm.synchronize()
    /// });
    /// assert!(matches!(outcome, Err(nccl::Error::Mismatch { .. })));
    /// ```
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub fn labelled(&self, label: impl fmt::Display) -> Self {
        let text = label.to_string();
        let mut handle = self.with_target(StreamTarget {
            label: Some(Label::new(&text)),
            ..self.target.clone()
        });
        handle.label = Some(text.into());
        handle
    }

    /// What [`labelled`](Self::labelled) gave this handle, so that a library can add to it.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// For `nccl-candle`, whose calls in a backward pass have no line of the program's as their
    /// caller: a handle whose single operations and calls on host values give `caller` instead.
    /// A handle that already has such a line keeps it.
    #[doc(hidden)]
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub fn called_from(&self, caller: &'static Location<'static>) -> Self {
        Self {
            caller: self.caller.or(Some(caller)),
            ..self.clone()
        }
    }

    /// For `nccl-candle`, which remembers a communicator's recent tensors: the one `T` that all of
    /// this rank's handles share. It must not hold a handle, or the communicator would never end.
    #[doc(hidden)]
    pub fn attached<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut attached = lock(&self.owner.attached);
        let found = (attached.iter()).find_map(|value| Arc::clone(value).downcast().ok());
        found.unwrap_or_else(|| {
            let value = Arc::new(T::default());
            attached.push(value.clone());
            value
        })
    }

    /// Whether this communicator's waits ask all of its ranks, so that `Ok` means right data whatever
    /// they do.
    ///
    /// It is false if a rank uses another binding, after [`from_raw`](Self::from_raw), and between hosts
    /// if this crate did not make the id. A wait then assumes that the ranks which it cannot ask make
    /// matching calls and never abort.
    pub fn confirms_waits(&self) -> bool {
        let state = &self.target.state;
        state.process.is_current() && state.channel.has_all_ranks()
    }

    /// `builder`, for a communicator that is made from this one.
    pub(crate) fn for_child(&self, builder: &CommBuilder) -> CommBuilder {
        let mut builder = builder.clone();
        builder.choices.world_rank = Some(self.target.state.world_rank());
        if let Some(scope) = self.scope() {
            scope.prepare_child(&self.target.state);
            builder.membership = self.settings().membership.clone();
            builder.membership.ancestors.extend(self.identity());
        }
        builder
    }

    /// If the rank was spawned, and has not returned yet.
    pub(crate) fn scope(&self) -> Option<Arc<Scope>> {
        self.settings().membership.scope.upgrade()
    }

    pub(crate) fn with_target(&self, target: StreamTarget) -> Self {
        Self {
            target,
            owner: Arc::clone(&self.owner),
            label: self.label.clone(),
            caller: self.caller,
        }
    }

    /// Launches one operation. `Ok` means that its kernel is in the stream, or that the next wait
    /// will fail.
    ///
    /// A call that is 960 kernels or up to 20 replays ahead of the GPU first waits for room, and a first
    /// message waits for its peer. Both can fail as [`synchronize`](Self::synchronize) does.
    ///
    /// # Errors
    /// Bad input launches nothing and leaves the communicator usable. If the peers did launch,
    /// this rank must now make the corrected call or abort. A failure inside NCCL aborts it.
    #[track_caller]
    #[inline(always)]
    pub fn run<'a>(&self, operation: impl Operation<'a>) -> Result<()> {
        // The call is large, and `?` would move it.
        match &mut operation.lower(&self.target.state) {
            Ok(call) => self.submit(call),
            Err(error) => Err(error.clone()),
        }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn submit(&self, call: &mut AnyCall<'_>) -> Result<()> {
        enqueue(&mut [Entry::of(&self.target, call, self.caller())])
    }

    /// Where the program made the call.
    #[inline]
    #[track_caller]
    pub(crate) fn caller(&self) -> &'static Location<'static> {
        self.caller.unwrap_or(Location::caller())
    }

    /// Opens a call that takes several steps.
    #[track_caller]
    pub(crate) fn begin(&self, signature: Signature) -> Result<Exchange<'_>> {
        Exchange::begin(&self.target, &signature, self.caller())
    }

    /// Waits for all of the communicator's calls so far, and all else on this handle's stream.
    ///
    /// `Ok` means that the data is right. A plain CUDA wait cannot say that, because an aborted
    /// kernel looks to it like a finished one.
    ///
    /// The ranks' calls are compared, and a replay counts as the calls that it holds. A call that this crate
    /// refused does not count. Nor does one that NCCL refused, unless it had been compared by then. A root or
    /// a sender that finishes before its peer has called hears of a mismatch in its next wait.
    ///
    /// A rank may be killed once it has waited for its last call. Within a host, another rank's call that then
    /// stands still for 0.5 s can still be blamed on it.
    ///
    /// # Errors
    /// [`Error::Timeout`] when the work has stood still for the whole deadline, [`Error::Nccl`]
    /// when the network failed, [`Error::Aborted`] when a rank gave up or died, [`Error::Mismatch`]
    /// when the ranks' calls differ, [`Error::Spoiled`] when another communicator failed. The
    /// communicator has then been aborted, and later calls give [`Error::Dead`]. The wait gives that abort
    /// up to 2 s to finish, or 0.5 s after another rank's failure.
    ///
    /// Calls that are launched after the program has been given a failure are not spoiled by it. An abort
    /// counts as that only on the thread that made the communicator's last call.
    pub fn synchronize(&self) -> Result<()> {
        wait::synchronize(&self.target, "synchronize")
    }

    /// The point that [`synchronize`](Self::synchronize) would wait for now, to poll or `.await`.
    ///
    /// # Errors
    /// If the communicator is dead or the stream is capturing.
    pub fn completion(&self) -> Result<Completion> {
        Wait::for_stream(&self.target, "completion").map(Completion::new)
    }

    /// Tells whether the communicator can take calls, without waiting for its work.
    ///
    /// # Errors
    /// Why it cannot. If that is a failure, it has now been aborted.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn status(&self) -> Result<()> {
        wait::status(&self.target.state, "status")
    }

    /// Changes this rank's deadline, and starts it afresh; `None` or zero for no limit.
    ///
    /// Start-up is often far slower than any later step, so a job can be built with a long
    /// deadline and go on with a short one. Communicators made from this one start with the
    /// builder's. One that was built with no deadline has no watchdog, and does not gain one.
    ///
    /// ```
    /// # nccl_emulator::install(2).unwrap();
    /// use std::time::Duration;
    ///
    /// let outcome = nccl::spawn_threads(|comm| {
    ///     comm.barrier()?;
    ///     match comm.rank() {
    ///         0 => comm.set_timeout(Duration::from_millis(100)),
    ///         _ => return comm.recv_bytes(0),
    ///     }
    ///     comm.recv_bytes(1) // nobody sends
    /// });
    /// assert!(outcome.unwrap_err().to_string().contains("timed out after 100ms"));
    /// ```
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        if self.target.state.process.is_current() {
            self.target.state.set_timeout(finite(timeout.into()));
        }
    }

    /// Writes the recent calls to a file in `dir`, as a failure would, and returns its path.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write_history(&self, dir: impl AsRef<Path>) -> Result<PathBuf> {
        history_file::write(&self.target.state, dir.as_ref(), "the program asked for it")
    }

    /// Lets queued work finish and frees the communicator, as dropping does, but reports errors.
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize); [`Error::Timeout`] if the other ranks on this
    /// host do not close theirs; [`Error::InvalidInput`] if something else keeps it alive.
    #[doc(alias("ncclCommDestroy", "ncclCommFinalize"))]
    pub fn close(self) -> Result<()> {
        let (state, mut owner) = self.into_owner("close")?;
        owner.state = None;
        close(&state)
    }

    pub(super) fn into_owner(self, operation: &'static str) -> Result<(Arc<CommState>, Owner)> {
        self.target.state.require_same_process(operation)?;
        let (scope, state) = (self.scope(), self.target.state);
        match Arc::try_unwrap(self.owner) {
            Ok(owner) => {
                scope.inspect(|scope| scope.leave(&state));
                Ok((state, owner))
            }
            Err(owner) => Err(state.origin(operation).invalid(format!(
                "{} other handles, buffers or graphs keep the communicator alive. Drop them first",
                Arc::strong_count(&owner) - 1
            ))),
        }
    }

    /// How often this has been asked of `event`, from 1. Ranks that make the same calls count alike.
    pub(crate) fn count(&self, event: Digest) -> usize {
        let mut counts = lock(&self.owner.counts);
        let count = counts.entry(event.value()).and_modify(|count| *count += 1);
        *count.or_insert(1)
    }

    pub(crate) fn identity(&self) -> Option<u128> {
        self.target
            .state
            .params
            .identity
            .map(|identity| identity.value())
    }

    pub(crate) fn settings(&self) -> &CommBuilder {
        &self.owner.builder
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.target.state.context.ordinal();
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("device", &device)
            .finish_non_exhaustive()
    }
}
