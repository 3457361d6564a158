//! The NCCL calls that make a communicator.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl_sys::{NCCL_SHRINK_ABORT, NCCL_SHRINK_DEFAULT, ncclComm_t, ncclConfig_t};

use super::precautions::Precautions;
use super::{features, neighbours};
use crate::comm::config::RawConfig;
use crate::comm::{Comm, CommBuilder};
use crate::control::{Channel, Joining, Own};
use crate::diagnostics::disk;
use crate::ffi::comm::{CommRef, OwnedComm, init_rank};
use crate::ffi::nccl::{Caller, Status, call, int};
use crate::ffi::{cuda, device};
use crate::graph::Graphs;
use crate::os::exit;
use crate::peer::Peer;
use crate::state::comm_state::{CommParams, CommState, HandleGuard};
use crate::state::host_scratch::Reservation;
use crate::state::resources::SharedResources;
use crate::supervise::management::{await_child, begin_revoke};
use crate::supervise::{progress_thread, registry, supervisor};
use crate::types::differences::Differences;
use crate::types::digest::Digest;
use crate::types::error::{Error, Origin, Result};
use crate::types::unique_id::UniqueId;
use crate::workarounds::variables::Variables;
use crate::workarounds::{Setup, Workarounds};

const ALLOCATING: &str = "allocating a communicator's scratch memory";

/// How a rank with no parent comes into a communicator.
#[derive(Clone)]
pub(super) enum Join {
    /// With at least one id.
    New(Vec<UniqueId>),
    Growing(UniqueId),
}

impl Join {
    pub(super) fn ids(&self) -> &[UniqueId] {
        match self {
            Self::New(ids) => ids,
            Self::Growing(id) => std::slice::from_ref(id),
        }
    }
}

fn keep_waiting(origin: Origin, give_up: impl Fn() -> bool) -> Result<()> {
    match give_up() {
        true => Err(origin.invalid("nobody waits for it any more")),
        false => Ok(()),
    }
}

/// How a communicator comes from its parent.
pub(super) enum Derive {
    Split {
        color: c_int,
        key: c_int,
        /// Among the parent's splits.
        number: usize,
    },
    Shrink {
        /// Distinct ranks of the parent, in order.
        excluded: Vec<usize>,
        cancels: bool,
    },
    Grow {
        size: usize,
        id: UniqueId,
    },
}

/// A communicator that NCCL is about to make.
pub(super) struct PendingComm {
    pub caller: Caller,
    pub params: CommParams,
    pub stream: Arc<CudaStream>,
    config: RawConfig,
    builder: CommBuilder,
    /// Other code made it.
    is_foreign: bool,
    scratch: Reservation,
    graphs: Graphs,
    precautions: Precautions,
}

impl PendingComm {
    pub(super) fn new(
        origin: Origin,
        builder: &CommBuilder,
        stream: Arc<CudaStream>,
        identity: Option<Digest>,
    ) -> Result<Self> {
        let (caller, settings) = (Caller::new(origin)?, builder.choices.resolve()?);
        if !stream.context().is_primary() {
            return Err(origin.invalid(
                "the stream is not in its GPU's primary context, the only one that NCCL uses. Make \
                 it from `CudaContext::new`",
            ));
        }
        let config = builder.config.to_raw(caller, settings.nonblocking)?;
        let variables = Variables::read();
        let params = CommParams {
            can_write_history: disk::check_folder(&settings),
            // The variable outranks the option.
            has_worker: settings.nonblocking || variables.differs_from("NCCL_COMM_BLOCKING", "1"),
            settings,
            identity,
            differences: Differences::default(),
            resources: SharedResources::new(),
            name: config.name.clone(),
            is_borrowed: false,
            variables,
        };
        Ok(Self {
            caller,
            params,
            stream,
            config,
            builder: builder.clone(),
            is_foreign: false,
            scratch: Reservation::default(),
            graphs: Graphs::default(),
            precautions: Precautions::default(),
        })
    }

    pub(super) fn share_resources_of(&mut self, parent: &CommState) {
        self.params.resources = Arc::clone(&parent.params.resources);
        self.graphs = Graphs::beside(parent);
    }

    fn workarounds(&self, ranks: usize) -> Result<Workarounds> {
        let (device, variables) = (self.stream.context().cu_device(), &self.params.variables);
        Ok(Workarounds::resolve(&Setup {
            version: self.caller.library.version(),
            ranks,
            gpu: device::major_capability(device)
                .map_err(|error| self.caller.origin.cuda(error))?,
            has_multicast: device::has_multicast(device),
            variables,
            is_borrowed: self.params.is_borrowed,
            may_ask_for_copy_engines: self.is_foreign
                || self.builder.config.may_ask_for_copy_engines(variables),
        }))
    }

    /// Does all that must come before NCCL makes a communicator of at most so many `ranks`. Afterwards,
    /// allocating or loading could wait for the first kernel of a faster rank in this process, which
    /// waits for this one. Now they wait for the GPU's work, so this belongs on a helper thread.
    fn prepare(&mut self, ranks: usize, may_allocate: bool) -> Result<()> {
        let (caller, context) = (self.caller, self.stream.context());
        let workarounds = self.workarounds(ranks)?;
        self.precautions = Precautions::before(caller, &self.params, context, workarounds)?;
        if may_allocate {
            let mut origin = self.caller.origin;
            origin.operation = ALLOCATING;
            let reserved = cuda::bind(context).and_then(|()| Reservation::new(context, ranks));
            self.scratch = reserved.map_err(|error| origin.cuda(error))?;
            features::load(&self.params.settings, caller.library, context, workarounds)
                .map_err(|error| caller.origin.cuda(error))?;
        }
        Ok(())
    }

    fn own(&self) -> Result<Own> {
        let context = self.stream.context();
        let failed = |error| self.caller.origin.cuda(error);
        Ok(Own {
            uuid: device::uuid(context.cu_device()).map_err(failed)?,
            gpu: neighbours::gpu_of(context).map_err(failed)?,
            world_rank: self.params.settings.world_rank,
        })
    }

    /// Begins to join the channel of a child of `parent`, where this is `rank`.
    fn join_beside(
        &self,
        parent: &Channel,
        how: &Derive,
        rank: usize,
        give_up: impl Fn() -> bool,
    ) -> Result<Joining> {
        let (own, identity) = (self.own()?, self.params.identity.map(Digest::value));
        let Caller { origin, library } = self.caller;
        match how {
            &Derive::Split { color, number, .. } => {
                Joining::split(parent, own, identity, (number, color.try_into().ok()))
            }
            Derive::Shrink { excluded, .. } => Joining::shrink(parent, own, identity, excluded),
            Derive::Grow { size, id } => {
                let ids = (std::slice::from_ref(id), library.version());
                Joining::by_id(origin, own, ids, (rank, *size), || {
                    keep_waiting(origin, &give_up)
                })
            }
        }
    }

    /// Joins as `rank`, which is below `size`. It can block, so it belongs on a helper thread.
    pub(super) fn join(
        mut self,
        how: &Join,
        (rank, size): (usize, usize),
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Comm>> {
        let (caller, api) = (self.caller, self.caller.library.api());
        self.prepare(size, true)?;
        let ids = (how.ids(), caller.library.version());
        let keep_waiting = || keep_waiting(caller.origin, &give_up);
        let joining = Joining::by_id(caller.origin, self.own()?, ids, (rank, size), keep_waiting)?;
        let (place, rank, size) = ((rank, size), int(rank), int(size));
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
                Join::New(ids) => init_rank(caller, slot, &ids[0], place, config),
            }
        };
        // SAFETY: each of those calls fills its slot before it returns.
        unsafe { self.make(joining, start, &give_up) }
    }

    /// As [`join`](Self::join), for a child of `parent`.
    pub(super) fn derive(
        mut self,
        how: Derive,
        parent: &Arc<CommState>,
        guard: &mut HandleGuard<'_>,
    ) -> Result<Option<Comm>> {
        let (caller, operation) = (self.caller, self.caller.origin.operation);
        self.params.has_worker |= parent.params.has_worker;
        self.params.differences = parent.params.differences.clone();
        match how {
            // Allocating could wait for the very kernels that this is to cancel. The child has its
            // parent's options, so its own kernels are loaded.
            Derive::Shrink { cancels, .. } => self.prepare(parent.size, !cancels),
            Derive::Split { .. } => self.prepare(parent.size, true),
            Derive::Grow { size, .. } => self.prepare(size, true),
        }?;
        let give_up = || parent.require_alive(operation).is_err();
        let joining = self.join_beside(&parent.channel, &how, parent.rank, give_up)?;
        let start = |slot, config| {
            let comm = parent.handle(guard, operation)?.raw();
            // SAFETY: the parent is locked, and the slot and the config are `make`'s. The list is
            // ours for NCCL to sort, and it copies the id.
            let started = unsafe {
                match &how {
                    Derive::Split { color, key, .. } => {
                        call!(caller, ?ncclCommSplit(comm, *color, *key, slot, config))
                    }
                    Derive::Shrink { excluded, cancels } => {
                        let mut flags = NCCL_SHRINK_DEFAULT;
                        if *cancels {
                            begin_revoke(parent, guard);
                            flags = NCCL_SHRINK_ABORT;
                        }
                        let mut excluded = Vec::from_iter(excluded.iter().copied().map(int));
                        let (count, list) = (int(excluded.len()), excluded.as_mut_ptr());
                        call!(
                            caller,
                            ?ncclCommShrink(comm, list, count, slot, config, flags)
                        )
                    }
                    Derive::Grow { size, id } => {
                        let id = (parent.rank == 0).then(|| id.to_raw());
                        let id = id.as_ref().map_or(ptr::null(), ptr::from_ref);
                        call!(caller, ?ncclCommGrow(comm, int(*size), id, -1, slot, config))
                    }
                }
            };
            await_child(parent, guard, operation, started)
        };
        // SAFETY: `start` outlasts the parent's worker, which fills the slot.
        unsafe { self.make(joining, start, give_up) }
    }

    /// Makes the communicator with `start`, then waits for NCCL's worker unless told to `give_up`.
    /// Returns `None` if NCCL made none.
    ///
    /// # Safety
    /// `start` gives its arguments to an NCCL call that makes a communicator on this GPU. If that
    /// writes its result late, `start` returns only once it has, or never will.
    unsafe fn make(
        mut self,
        joining: Joining,
        start: impl FnOnce(*mut ncclComm_t, *mut ncclConfig_t) -> Result<Status>,
        give_up: impl Fn() -> bool,
    ) -> Result<Option<Comm>> {
        let origin = self.caller.origin;
        cuda::bind(self.stream.context()).map_err(|error| origin.cuda(error))?;
        let (config, keep_waiting) = (self.config.as_mut_ptr(), || keep_waiting(origin, &give_up));
        // SAFETY: the contract is the same.
        let made =
            unsafe { OwnedComm::make(self.caller, |slot| start(slot, config), keep_waiting) };
        let Some((handle, status)) = made? else {
            return Ok(None);
        };
        self.params.has_worker |= status == Status::InProgress;
        // SAFETY: the handle is ready and ours alone, and `handle` is not used after success.
        let comm = unsafe { self.adopt(handle.get(), joining, keep_waiting) };
        comm.map(Some).inspect_err(|_| handle.abort())
    }

    /// # Safety
    /// As [`adopt`](Self::adopt).
    pub(super) unsafe fn adopt_foreign(
        mut self,
        handle: ncclComm_t,
        is_borrowed: bool,
    ) -> Result<Comm> {
        // NCCL does not tell how a communicator was configured.
        (
            self.is_foreign,
            self.params.has_worker,
            self.params.is_borrowed,
        ) = (true, true, is_borrowed);
        // SAFETY: the caller vouches for the handle.
        let handle = unsafe { CommRef::new(self.caller, handle) };
        self.prepare(handle.describe()?[1], true)?;
        let joining = Joining::alone(self.own()?)?;
        // SAFETY: as above.
        unsafe { self.adopt(handle, joining, || Ok(())) }
    }

    /// Takes over a ready handle, or borrows it. After an error the caller still has it.
    ///
    /// # Safety
    /// As for [`CommState::new`], but for the rank, size and GPU, which are looked up.
    unsafe fn adopt(
        mut self,
        handle: CommRef<'_>,
        joining: Joining,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Comm> {
        let context = Arc::clone(self.stream.context());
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
        let (place, workarounds) = ((rank, size), self.workarounds(size)?);
        let channel = joining.finish(place, self.params.title(), keep_waiting)?;
        let workarounds =
            (self.precautions).after(self.caller, &channel.gpus_of_host(), size, workarounds)?;
        let params = &self.params;
        if self.is_foreign
            || self
                .builder
                .config
                .may_leave_replays_unordered(&params.variables)
        {
            self.graphs.order_replays();
        }
        let peer = Arc::new(Peer::new(&context, (rank, size), params.settings.sums));
        supervisor::start_for(&params.settings)?;
        // SAFETY: the caller vouches for the handle, and NCCL has just described it.
        let state = unsafe {
            CommState::new(
                (self.params, channel),
                context,
                handle,
                place,
                workarounds,
                peer.clone(),
                &mut self.scratch,
            )
        };
        let mut state = state.map_err(|error| Origin::on(ALLOCATING, rank).cuda(error))?;
        features::attach(&mut state, self.graphs, peer)?;
        let state = Arc::new(state);
        progress_thread::start(&state)?;
        disk::start(&state)?;
        registry::add(&state);
        exit::register_handler();
        log::debug!(
            "rank {rank} of {size} is ready on GPU {device}, and works around {workarounds:?}"
        );
        Ok(Comm::from_state(state, self.stream, self.builder))
    }
}
