//! A communicator's state, which its handles, waits and helper threads share.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::mpsc::{Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use cudarc::driver::CudaContext;
use nccl_sys::{ncclComm, ncclComm_t};
use once_cell::sync::OnceCell;

use super::health::HealthCell;
use super::history::History;
use super::host_scratch::{HostScratch, Reservation};
use super::progress::Progress;
use super::resources::SharedResources;
use super::settings::Settings;
use crate::control::Channel;
use crate::ffi::comm::{CommRef, OwnedComm};
use crate::ffi::cuda::{self, DriverResult, Event, PrivateStream, StreamRef};
use crate::operations::own_kernels::OwnKernels;
use crate::operations::validator::CommInfo;
use crate::os::clock::{self, Timestamp};
use crate::os::fork::Process;
use crate::os::host;
use crate::os::mutex::{lock, try_lock};
use crate::types::agreement::briefly;
use crate::types::differences::Differences;
use crate::types::digest::Digest;
use crate::types::error::{Error, Result};
use crate::workarounds::Workarounds;
use crate::workarounds::variables::Variables;

/// What is decided about a communicator before NCCL makes it.
pub(crate) struct CommParams {
    pub settings: Settings,
    /// The same on every rank, where the ranks are known to be this crate's.
    pub identity: Option<Digest>,
    pub differences: Differences,
    pub resources: Arc<SharedResources>,
    /// NCCL keeps the pointer to a communicator's name.
    pub name: Option<Arc<CString>>,
    /// The history's folder could be written at set-up, if there is one.
    pub can_write_history: bool,
    /// The handle belongs to other code, which alone may end it.
    pub is_borrowed: bool,
    /// NCCL may launch from a thread of its own.
    pub has_worker: bool,
    pub variables: Variables,
}

impl CommParams {
    pub(crate) fn name(&self) -> Option<String> {
        let given = (self.name.as_ref()).map(|name| name.to_string_lossy().into_owned());
        let parts = given.into_iter().chain(self.settings.axes.clone());
        parts.reduce(|given, axes| format!("{given}/{axes}"))
    }

    /// What errors call the communicator.
    pub(crate) fn title(&self) -> String {
        match (self.name(), self.identity) {
            (Some(name), _) => format!("{name:?}"),
            (None, Some(identity)) => format!("{:016x}", identity.value() as u64),
            (None, None) => "from other code".into(),
        }
    }
}

/// Where to send the outcome, or `None` if a future has begun to wait or the channel wants a look.
pub(crate) type PollRequest = Option<Sender<DriverResult<()>>>;

/// The pending futures, by their markers and then their own numbers. Each has the number of its
/// confirmation, once that has begun.
pub(crate) type Awaited = BTreeMap<(u64, usize), (Waker, u64)>;

/// A communicator whose failure spoils this one's work, until a wait has vouched for the last replay
/// that held both.
#[derive(Clone)]
pub(crate) struct Link {
    pub other: Arc<CommState>,
    /// Of that replay, here and there.
    pub marker: u64,
    pub other_marker: u64,
    /// The number of its confirmation there, once that has begun.
    pub confirmation: Arc<AtomicU64>,
}

// Every call writes here, so it shares no cache line with the rank of another thread.
#[repr(align(128))]
pub(crate) struct CommState {
    pub params: CommParams,
    pub health: Arc<HealthCell>,
    /// A forked child has a copy of all this, which it must leave alone.
    pub process: Process,
    /// What `feature::Features` finds here. It has no type yet, since features know this one.
    pub features: AssertUnwindSafe<Box<dyn Any + Send + Sync>>,
    /// Memory has been registered, so the ranks must compare where their buffers lie.
    pub has_registered: AtomicBool,
    /// `connect` has connected the second communicator, so no ordered sum waits for its peers on the host.
    pub has_connected_second: AtomicBool,
    pub channel: AssertUnwindSafe<Channel>,
    pub history: History,
    pub progress: Progress,
    /// To the thread that polls the progress.
    pub poll_requests: OnceCell<SyncSender<PollRequest>>,
    pub awaited: Mutex<Awaited>,
    /// An abort empties it, or two would keep each other alive.
    pub linked: Mutex<Vec<Link>>,
    /// Held throughout a collective of several steps, so take it with the deadline.
    pub host_scratch: Mutex<HostScratch>,
    timeout: Mutex<Option<Duration>>,
    /// Orders one stream after another, while the handle is locked.
    pub fence: Event,
    private_stream: OnceCell<PrivateStream>,
    /// Null once it has been taken.
    handle: AtomicPtr<ncclComm>,
    /// That of the ordered sums' messages. Null if there is none, or once it has been taken.
    second: AtomicPtr<ncclComm>,
    /// Last, so that its context outlives the events and streams above.
    info: CommInfo,
}

impl Deref for CommState {
    type Target = CommInfo;

    fn deref(&self) -> &CommInfo {
        &self.info
    }
}

/// Proof that no other thread is in a call on the communicators that share these resources.
pub(crate) struct HandleGuard<'s> {
    resources: &'s SharedResources,
    _guard: MutexGuard<'s, ()>,
}

impl HandleGuard<'_> {
    pub(crate) fn guards(&self, state: &CommState) -> bool {
        std::ptr::eq(self.resources, &*state.params.resources)
    }
}

impl CommState {
    /// If this fails, the caller still has the handle to end.
    ///
    /// # Safety
    /// `handle` is a ready communicator with this rank and size on `context`'s GPU. No other code
    /// uses it while a call of ours runs, and unless it is borrowed no other code ends it.
    pub(crate) unsafe fn new(
        (params, channel): (CommParams, Channel),
        context: Arc<CudaContext>,
        handle: CommRef<'_>,
        (rank, size): (usize, usize),
        workarounds: Workarounds,
        kernels: Arc<dyn OwnKernels>,
        scratch: &mut Reservation,
    ) -> DriverResult<Self> {
        cuda::bind(&context)?;
        clock::start();
        let host_scratch = HostScratch::new(&context, size, params.identity, scratch)?;
        let sums = params.settings.sums;
        Ok(Self {
            progress: Progress::new(context.ordinal())?,
            fence: Event::new()?,
            awaited: Mutex::default(),
            linked: Mutex::default(),
            info: CommInfo {
                library: handle.caller.library,
                rank,
                size,
                spare_byte: host_scratch.spare_byte(),
                workarounds,
                has_own_sums: sums.low_latency || sums.reproducible,
                is_reproducible: sums.reproducible,
                kernels,
                context,
            },
            health: params.resources.add_member(),
            process: Process::current(),
            features: AssertUnwindSafe(Box::new(())),
            has_registered: AtomicBool::new(false),
            has_connected_second: AtomicBool::new(false),
            channel: AssertUnwindSafe(channel),
            history: History::new(size),
            poll_requests: OnceCell::new(),
            host_scratch: Mutex::new(host_scratch),
            timeout: Mutex::new(params.settings.timeout),
            private_stream: OnceCell::new(),
            handle: AtomicPtr::new(handle.raw()),
            second: AtomicPtr::default(),
            params,
        })
    }

    pub(crate) fn bind(&self, operation: &'static str) -> Result<()> {
        cuda::bind(&self.context).map_err(|error| self.origin(operation).cuda(error))
    }

    pub(crate) fn refresh_progress(&self) -> DriverResult<()> {
        cuda::bind(&self.context).and_then(|()| self.progress.refresh())
    }

    /// A stream that any thread can name and that the program cannot destroy, for where the call's
    /// own will not do. The context must be current.
    pub(crate) fn private_stream(&self) -> DriverResult<StreamRef<'_>> {
        let stream = self.private_stream.get_or_try_init(PrivateStream::new);
        stream.map(PrivateStream::get)
    }

    /// How long the work may stand still.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        *lock(&self.timeout)
    }

    pub(crate) fn set_timeout(&self, timeout: Option<Duration>) {
        self.progress.restart_clock();
        *lock(&self.timeout) = timeout;
    }

    pub(crate) fn is_overdue(&self) -> bool {
        let timeout = self.timeout();
        let stalled = self.progress.late_for();
        timeout.is_some() && stalled >= timeout
    }

    /// Says why the communicator is dead, if it is.
    pub(crate) fn require_alive(&self, operation: &'static str) -> Result<()> {
        self.require_same_process(operation)?;
        match self.require_ready(operation) {
            dead @ Err(Error::Dead { .. }) => dead,
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn require_ready(&self, operation: &'static str) -> Result<()> {
        if self.health.is_ready() && self.process.is_current() {
            return Ok(());
        }
        self.require_same_process(operation)?;
        self.health.get().require_ready(self.origin(operation))
    }

    pub(crate) fn require_same_process(&self, operation: &'static str) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(self.origin(operation).invalid(
            "this process was forked from the one that made the communicator, and CUDA does not \
             survive a fork. Make the call in that process",
        ))
    }

    /// What all of its ranks call it in their files.
    pub(crate) fn id(&self) -> String {
        let address = Arc::as_ptr(&self.health).addr();
        match self.params.identity {
            Some(identity) => format!("{:016x}", identity.value() as u64),
            None => format!("foreign{}x{address:x}", std::process::id()),
        }
    }

    /// This rank's number in the communicator that the job began with.
    pub(crate) fn world_rank(&self) -> usize {
        self.params.settings.world_rank.unwrap_or(self.rank)
    }

    /// Adds to a failure where and when it was seen, and what may explain it.
    #[cold]
    pub(crate) fn annotate(&self, error: Error) -> Error {
        let dead = matches!(error, Error::Nccl { .. }).then(|| self.channel.dead_ranks());
        let error = match dead.filter(|dead| !dead.is_empty()) {
            Some(dead) => error.with_line("ended without closing it: ", &briefly(&dead)),
            None => error,
        };
        self.locate(error.fatal()).quoting(&self.params.differences)
    }

    /// Adds only where and when, for an error that the communicator survives.
    #[cold]
    pub(crate) fn locate(&self, error: Error) -> Error {
        let (name, world_rank) = (self.params.title(), self.world_rank());
        let place = format!(
            "communicator {name}, rank {} (world rank {world_rank}), host {}, {}",
            self.rank,
            host::name(),
            Timestamp::now()
        );
        error.with_line("seen on: ", &place)
    }

    pub(crate) fn try_lock_handle(&self) -> Option<HandleGuard<'_>> {
        let resources = &*self.params.resources;
        try_lock(&resources.handle_lock).map(|_guard| HandleGuard { resources, _guard })
    }

    /// This has no deadline, so it suits only a helper thread.
    pub(crate) fn wait_for_handle(&self) -> HandleGuard<'_> {
        let resources = &*self.params.resources;
        let _guard = lock(&resources.handle_lock);
        HandleGuard { resources, _guard }
    }

    #[inline]
    pub(crate) fn handle<'g>(
        &self,
        guard: &'g HandleGuard<'_>,
        operation: &'static str,
    ) -> Result<CommRef<'g>> {
        assert!(guard.guards(self));
        let raw = self.unguarded_handle();
        if raw.is_null() {
            self.require_alive(operation)?;
            return Err(self.origin(operation).invalid("the communicator is closed"));
        }
        let second = self.second.load(Ordering::Relaxed);
        // SAFETY: other threads need the lock, and neither handle can be taken while it is borrowed.
        Ok(unsafe { CommRef::new(self.caller(operation), raw).with_second(second) })
    }

    pub(crate) fn set_second(&self, guard: &mut HandleGuard<'_>, second: OwnedComm) {
        assert!(guard.guards(self));
        self.second.store(second.get().raw(), Ordering::Relaxed);
    }

    pub(crate) fn has_second(&self) -> bool {
        !self.second.load(Ordering::Relaxed).is_null()
    }

    /// Whoever takes the first handle, or ends its calls for good, ends this one too.
    pub(crate) fn take_second(
        &self,
        guard: &mut HandleGuard<'_>,
        operation: &'static str,
    ) -> Option<OwnedComm> {
        assert!(guard.guards(self));
        let raw = self.second.swap(null_mut(), Ordering::Relaxed);
        // SAFETY: that was the only copy, and the lock means that no thread is in a call on it.
        (!raw.is_null()).then(|| unsafe { OwnedComm::new(self.caller(operation), raw) })
    }

    /// Puts the handle out of reach, and returns it if it is ours to end.
    pub(crate) fn take_handle(
        &self,
        guard: &mut HandleGuard<'_>,
        operation: &'static str,
    ) -> Option<OwnedComm> {
        assert!(guard.guards(self));
        let raw = self.handle.swap(null_mut(), Ordering::Relaxed);
        let is_ours = !raw.is_null() && !self.params.is_borrowed;
        // SAFETY: that was the only copy, and the lock means that no thread is in a call on it.
        is_ours.then(|| unsafe { OwnedComm::new(self.caller(operation), raw) })
    }

    /// The handle for use outside the lock, at the user's risk.
    pub(crate) fn unguarded_handle(&self) -> ncclComm_t {
        self.handle.load(Ordering::Relaxed)
    }
}
