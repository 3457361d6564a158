//! The NCCL calls that make a communicator.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::CudaStream;
use nccl_sys::{NCCL_SHRINK_ABORT, NCCL_SHRINK_DEFAULT, ncclComm_t, ncclConfig_t};

use super::builder::CommBuilder;
use super::communicator::Comm;
use super::config::RawConfig;
use super::hardware;
use crate::ffi::comm::{CommRef, OwnedComm};
use crate::ffi::cuda;
use crate::ffi::nccl::{Caller, Status, call, int, log_data_faults};
use crate::low_latency::set_up::PendingSetUp;
use crate::os::backoff::Backoff;
use crate::os::exit::{self, TemporaryName};
use crate::state::comm_state::{CommParams, CommState, HandleGuard};
use crate::state::host_scratch::Reservation;
use crate::state::messages::Messages;
use crate::state::peer_aborts::PeerAbortFile;
use crate::state::resources::SharedResources;
use crate::supervise::abort::release_graphs;
use crate::supervise::management::await_worker;
use crate::supervise::{history_keeper, polling, profile_keeper, registry, watchdog};
use crate::types::differences::Differences;
use crate::types::digest::Digest;
use crate::types::error::{Error, Origin, Result};
use crate::types::unique_id::UniqueId;

const ALLOCATING: &str = "allocating a communicator's scratch memory";

/// How a rank with no parent comes into a communicator.
#[derive(Clone)]
pub(super) enum Join {
    /// With at least one id.
    New(Vec<UniqueId>),
    Growing(UniqueId),
}

/// How a communicator comes from its parent.
pub(super) enum Derive {
    Split {
        color: c_int,
        key: c_int,
    },
    Shrink {
        /// Distinct ranks of the parent.
        excluded: Vec<c_int>,
        cancels: bool,
    },
    Grow {
        size: usize,
        id: Option<UniqueId>,
    },
}

/// A communicator that NCCL is about to make.
pub(super) struct PendingComm {
    pub caller: Caller,
    pub params: CommParams,
    pub stream: Arc<CudaStream>,
    config: RawConfig,
    builder: CommBuilder,
    scratch: Reservation,
}

/// What NCCL has made, if anything.
pub(super) struct NewComm {
    comm: Option<Comm>,
    set_up: Option<PendingSetUp>,
}

impl NewComm {
    /// It may launch, so a parent's handle must be unlocked: the child may share its lock.
    pub(super) fn finish(self) -> Result<Option<Comm>> {
        if let (Some(comm), Some(set_up)) = (&self.comm, self.set_up) {
            set_up.finish(&comm.target)?;
        }
        Ok(self.comm)
    }
}

impl PendingComm {
    /// Keep the file's name until the communicator is ready or has failed.
    pub(super) fn new(
        origin: Origin,
        builder: &CommBuilder,
        stream: Arc<CudaStream>,
        identity: Option<Digest>,
    ) -> Result<(Self, Option<TemporaryName>)> {
        let (caller, settings) = (Caller::new(origin)?, builder.choices.resolve()?);
        log_data_faults(caller.library.version());
        if !stream.context().is_primary() {
            return Err(origin.invalid(
                "the stream is not in its GPU's primary context, the only one that NCCL uses. Make \
                 it from `CudaContext::new`",
            ));
        }
        let config = builder.config.to_raw(caller, settings.nonblocking)?;
        let (peer_aborts, file_name) = identity.and_then(PeerAbortFile::open).unzip();
        let params = CommParams {
            can_write_history: history_keeper::check_folder(&settings),
            has_worker: settings.nonblocking,
            avoids_default_stream: false,
            settings,
            identity,
            differences: Differences::default(),
            resources: SharedResources::new(peer_aborts),
            name: config.name.clone(),
            is_borrowed: false,
            may_use_copy_engines: false,
        };
        let pending = Self {
            caller,
            params,
            stream,
            config,
            builder: builder.clone(),
            scratch: Reservation::default(),
        };
        Ok((pending, file_name))
    }

    /// Sets the scratch memory aside, for at most so many `ranks`.
    fn reserve(&mut self, ranks: usize) -> Result<()> {
        let (context, mut origin) = (self.stream.context(), self.caller.origin);
        origin.operation = ALLOCATING;
        let reserved = cuda::bind(context)
            .and_then(|()| Messages::reserve(context, self.params.settings.check))
            .and_then(|()| Reservation::new(context, ranks));
        self.scratch = reserved.map_err(|error| origin.cuda(error))?;
        Ok(())
    }

    /// Loads the kernels that the options need. That waits for the GPU's work, so it belongs on a
    /// helper thread.
    fn begin_set_up(&self) -> Result<Option<PendingSetUp>> {
        let (sums, blocks) = (self.params.settings.sums, self.builder.most_blocks());
        PendingSetUp::begin(sums, self.caller.library, self.stream.context(), blocks)
            .map_err(|error| self.caller.origin.cuda(error))
    }

    /// Joins as `rank`, which is below `size`. It can block, so it belongs on a helper thread.
    pub(super) fn join(
        mut self,
        how: &Join,
        (rank, size): (usize, usize),
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Comm>> {
        let (caller, api) = (self.caller, self.caller.library.api());
        self.reserve(size)?;
        let set_up = self.begin_set_up()?;
        hardware::allow_direct_writes(caller, self.stream.context(), size);
        let (rank, size) = (int(rank), int(size));
        // SAFETY: the slot and the config are `make`'s, and NCCL copies as many ids as there are.
        let start = |slot, config| unsafe {
            match how {
                Join::Growing(id) => {
                    call!(caller, ?ncclCommGrow(null_mut(), size, &id.to_raw(), rank, slot, config))
                }
                Join::New(ids) if ids.len() > 1 && api.ncclCommInitRankScalable.is_some() => {
                    let mut ids = Vec::from_iter(ids.iter().map(UniqueId::to_raw));
                    let (count, ids) = (int(ids.len()), ids.as_mut_ptr());
                    call!(
                        caller,
                        ?ncclCommInitRankScalable(slot, size, rank, count, ids, config)
                    )
                }
                Join::New(ids) if api.ncclCommInitRankConfig.is_some() => {
                    call!(caller, ?ncclCommInitRankConfig(slot, size, ids[0].to_raw(), rank, config))
                }
                // This NCCL predates every option, so none was accepted.
                Join::New(ids) => {
                    call!(caller, ncclCommInitRank(slot, size, ids[0].to_raw(), rank))
                }
            }
        };
        // SAFETY: each of those calls fills its slot before it returns.
        let comm = unsafe { self.make(start, give_up) }?;
        NewComm { comm, set_up }.finish()
    }

    /// As [`join`](Self::join), for a child of `parent`.
    pub(super) fn derive(
        mut self,
        mut how: Derive,
        parent: &CommState,
        guard: &mut HandleGuard<'_>,
    ) -> Result<NewComm> {
        let (caller, operation) = (self.caller, self.caller.origin.operation);
        self.params.has_worker |= parent.params.has_worker;
        self.params.differences = parent.params.differences.clone();
        match how {
            // Allocating could wait for the very kernels that this is to cancel.
            Derive::Shrink { cancels: true, .. } => {}
            Derive::Split { .. } | Derive::Shrink { .. } => self.reserve(parent.size)?,
            Derive::Grow { size, .. } => self.reserve(size)?,
        }
        // The child of a cancelling shrink has its parent's options, so its kernels are loaded.
        let set_up = self.begin_set_up()?;
        let start = |slot, config| {
            let comm = parent.handle(guard, operation)?.raw();
            // SAFETY: the parent is locked, and the slot and the config are `make`'s. The list is
            // ours for NCCL to sort, and it copies the id.
            unsafe {
                match &mut how {
                    Derive::Split { color, key } => {
                        call!(caller, ?ncclCommSplit(comm, *color, *key, slot, config))
                    }
                    Derive::Shrink { excluded, cancels } => {
                        let mut flags = NCCL_SHRINK_DEFAULT;
                        if *cancels {
                            parent.kernels.abort();
                            release_graphs(parent);
                            flags = NCCL_SHRINK_ABORT;
                        }
                        let (count, list) = (int(excluded.len()), excluded.as_mut_ptr());
                        call!(
                            caller,
                            ?ncclCommShrink(comm, list, count, slot, config, flags)
                        )
                    }
                    Derive::Grow { size, id } => {
                        let id = id.as_ref().map(UniqueId::to_raw);
                        let id = id.as_ref().map_or(ptr::null(), ptr::from_ref);
                        call!(caller, ?ncclCommGrow(comm, int(*size), id, -1, slot, config))
                    }
                }
            }?;
            await_worker(parent, guard, operation).map(|()| Status::Done)
        };
        // SAFETY: `start` outlasts the parent's worker, which fills the slot.
        let comm = unsafe { self.make(start, || parent.require_alive(operation).is_err()) }?;
        Ok(NewComm { comm, set_up })
    }

    /// Makes the communicator with `start`, then waits for NCCL's worker unless told to `give_up`.
    /// Returns `None` if NCCL made none.
    ///
    /// # Safety
    /// `start` gives its arguments to an NCCL call that makes a communicator on this GPU. If that
    /// writes its result late, `start` returns only once it has, or never will.
    unsafe fn make(
        mut self,
        start: impl FnOnce(*mut ncclComm_t, *mut ncclConfig_t) -> Result<Status>,
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Comm>> {
        let origin = self.caller.origin;
        cuda::bind(self.stream.context()).map_err(|error| origin.cuda(error))?;
        // Failure paths read the slot, and old workers re-read it, so it starts null and stays put.
        let mut slot: ncclComm_t = null_mut();
        let started = start(&raw mut slot, self.config.as_mut_ptr());
        // SAFETY: the slot is ours. NCCL may have written it from another thread.
        let raw = unsafe { (&raw const slot).read_volatile() };
        if raw.is_null() {
            return started.map(|_| None);
        }
        // SAFETY: the handle is new, so only this thread knows it.
        let handle = unsafe { OwnedComm::new(self.caller, raw) };
        // This variable outranks the config, and NCCL may just have set it from its own files.
        self.params.has_worker |= matches!(started, Ok(Status::InProgress))
            || std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value != "1");
        let (backoff, mut status) = (Backoff::spinning(), started.map(|_| Status::InProgress));
        while let Ok(Status::InProgress) = status {
            status = match handle.get().async_status() {
                Ok(Status::InProgress) if give_up() => {
                    Err(origin.invalid("nobody waits for it any more"))
                }
                other => other,
            };
            backoff.pause();
        }
        // SAFETY: the handle is ready and ours alone, and `handle` is not used after success.
        let comm = status.and_then(|_| unsafe { self.adopt(handle.get()) });
        // The abort also ends any worker that uses the slot.
        comm.map(Some).inspect_err(|_| handle.abort())
    }

    /// Takes over a ready handle, or borrows it. After an error the caller still has it.
    ///
    /// # Safety
    /// As for [`CommState::new`], but for the rank, size and GPU, which are looked up.
    pub(super) unsafe fn adopt(mut self, handle: CommRef<'_>) -> Result<Comm> {
        // By now NCCL has put what its configuration files say into the environment.
        let is_unordered = self.builder.config.may_leave_replays_unordered();
        (self.params.resources.orders_replays).fetch_or(is_unordered, Ordering::Relaxed);
        self.params.may_use_copy_engines |= self.builder.config.may_ask_for_copy_engines();
        let context = Arc::clone(self.stream.context());
        self.params.avoids_default_stream = hardware::avoids_default_stream(
            self.caller,
            self.params.may_use_copy_engines,
            &context,
        )?;
        let (origin, [rank, size, device]) = (self.caller.origin, handle.describe()?);
        let actual = context.ordinal();
        if device != actual {
            return Err(Error::WrongDevice {
                origin,
                argument: "stream",
                expected: device,
                actual,
            });
        }
        watchdog::start(self.params.settings.watchdog)?;
        // SAFETY: the caller vouches for the handle, and NCCL has just described it.
        let state =
            unsafe { CommState::new(self.params, context, handle, rank, size, &mut self.scratch) };
        let allocating = Origin::on(ALLOCATING, rank);
        let mut state = state.map_err(|error| allocating.cuda(error))?;
        state.start_profile()?;
        let state = Arc::new(state);
        polling::start(&state)?;
        profile_keeper::start(&state)?;
        history_keeper::start(&state.params.settings)?;
        registry::add(&state);
        exit::register_handler();
        log::debug!("rank {rank} of {size} is ready on GPU {device}");
        Ok(Comm::from_state(state, self.stream, self.builder))
    }
}
