//! Memory that NCCL knows, from its registration to its release.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, ncclWindow_t};

use super::allocation::Allocation;
use super::feature::Memory;
use super::regions::Region;
use crate::comm::Comm;
use crate::feature::Features;
use crate::ffi::cuda::{Span, beside_captures};
use crate::ffi::mapping::Mapping;
use crate::ffi::nccl::{call, int};
use crate::os::mutex::try_lock;
use crate::state::comm_state::CommState;
use crate::state::target::StreamTarget;
use crate::supervise::locking::{lock_handle, with_deadline};
use crate::supervise::management::{Step, await_worker, manage};
use crate::supervise::wait;
use crate::types::error::Result;
use crate::workarounds::Fault;

pub(super) const ALLOC: &str = "alloc";
const RELEASE: &str = "dropping a buffer";

/// What NCCL knows of a buffer. No kind is fastest at every size: `cargo bench` compares them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary device memory, which NCCL moves through staging buffers of its own.
    #[default]
    Plain,
    /// Memory that peers and network cards reach directly (NCCL 2.19).
    #[doc(alias("ncclCommRegister", "ncclCommDeregister"))]
    Registered,
    /// A symmetric window: all ranks map each other's, which lets NCCL use its kernels of lowest
    /// latency, and one-sided operations (NCCL 2.29.2). Those kernels give wrong data in 2.27 and 2.28,
    /// where a window is therefore [`Registered`](Self::Registered).
    #[doc(alias("ncclCommWindowRegister", "ncclCommWindowDeregister"))]
    Window,
}

impl MemoryKind {
    pub(crate) fn is_registrable(self, state: &CommState) -> bool {
        match self {
            Self::Plain => false,
            Self::Registered => state.library.api().ncclCommRegister.is_some(),
            Self::Window => state.library.api().ncclCommWindowRegister.is_some(),
        }
    }
}

/// Whose kernels use a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Users {
    Any,
    OwnKernels,
}

pub(crate) struct Block {
    pub span: Span,
    /// What NCCL's collectives take it for.
    pub(super) kind: MemoryKind,
    region: Option<Region>,
    /// Unless the memory is a framework's.
    allocation: Option<Allocation>,
}

impl Block {
    pub(crate) fn new(state: &CommState, bytes: usize) -> Result<Self> {
        let allocation = Allocation::new(state.caller(ALLOC), &state.context, bytes)?;
        let address = allocation.address;
        // SAFETY: the block keeps the allocation, and then the communicator does.
        let block = unsafe { Self::borrowed(Span { address, bytes }) };
        Ok(Self {
            allocation: Some(allocation),
            ..block
        })
    }

    /// # Safety
    /// The memory stays allocated for as long as it is registered.
    pub(super) unsafe fn borrowed(span: Span) -> Self {
        Self {
            span,
            kind: MemoryKind::Plain,
            region: None,
            allocation: None,
        }
    }

    pub(super) fn window(&self) -> Option<ncclWindow_t> {
        let region = self.region?;
        region.window.map(|_| region.handle as ncclWindow_t)
    }

    /// Registers the block, unless NCCL has no use for that kind on this communicator.
    /// For a window that only our kernels use, NCCL is not asked to set up its own, which would take
    /// one of the switch's multicast groups.
    pub(crate) fn register(
        &mut self,
        state: &Arc<CommState>,
        kind: MemoryKind,
        users: Users,
    ) -> Result<()> {
        let (span, is_window) = (self.span, kind == MemoryKind::Window);
        let name = self.allocation.as_ref().map_or("register", |_| ALLOC);
        let (granted, flags) = match state.workarounds.has(Fault::WindowKernels) {
            true => (MemoryKind::Registered, 0),
            false if users == Users::OwnKernels => (kind, 0),
            false => (kind, NCCL_WIN_COLL_SYMMETRIC),
        };
        let handle = manage(state, Step::new(name), move |state, guard| {
            let (caller, comm) = (state.caller(name), state.handle(guard, name)?.raw());
            let (start, mut slot) = (span.address as *mut c_void, null_mut::<c_void>());
            let out = &raw mut slot;
            // SAFETY: the block is whole and allocated, and is not freed before the
            // communicator has ended if this fails. The worker that fills the slot is awaited.
            unsafe {
                if is_window {
                    call!(caller, ?ncclCommWindowRegister(comm, start, span.bytes, out.cast(), flags))
                } else {
                    call!(caller, ?ncclCommRegister(comm, start, span.bytes, out))
                }
            }?;
            await_worker(state, guard, name)?;
            // SAFETY: the slot is ours. NCCL may have written it from another thread.
            Ok(unsafe { out.read_volatile() } as usize)
        })?;
        if handle != 0 {
            state.has_registered.store(true, Ordering::Relaxed);
            self.region = Some(Memory::of(state).regions.insert(span, handle, is_window));
            self.kind = granted;
        }
        let faults = [Fault::MisalignedWindows, Fault::WindowKernelsStartEarly];
        if is_window && faults.iter().any(|&fault| state.workarounds.has(fault)) {
            Features::join_launches::<Memory>(state);
        }
        Ok(())
    }

    /// Where this GPU reaches `rank`'s part of the window, if the block is one and it can.
    pub(crate) fn peer_address(&self, state: &Arc<CommState>, rank: usize) -> Result<Option<u64>> {
        const PEER_ADDRESS: &str = "peer_address";
        let (caller, mut address) = (state.caller(PEER_ADDRESS), null_mut());
        caller.require("ncclGetPeerDevicePointer")?;
        let Some(window) = self.window() else {
            return Ok(None);
        };
        let guard = lock_handle(state, PEER_ADDRESS, false)?;
        state.handle(&guard, PEER_ADDRESS)?;
        // SAFETY: the window is registered with a communicator that is alive and locked.
        unsafe { call!(caller, ?ncclGetPeerDevicePointer(window, 0, int(rank), &mut address)) }?;
        Ok(Some(address as u64).filter(|&address| address != 0))
    }

    /// Maps every rank's part of the window, or says why that cannot be done. NCCL has mapped them
    /// too, but its abort unmaps them without waiting for our kernels.
    pub(crate) fn map(&self, state: &Arc<CommState>) -> Result<Result<Mapping, String>> {
        let starts = (0..state.size).map(|rank| self.peer_address(state, rank));
        let Some(starts) = starts.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(Err(
                "NCCL gives the GPUs no direct access to each other".into()
            ));
        };
        let mapping = beside_captures(|| Mapping::new(&starts, self.span.bytes));
        Ok(mapping.map_err(|error| format!("the peers' memory cannot be mapped: {error}")))
    }

    /// As [`release`](Self::release), for a drop. A spawned rank may be on its way out with an error,
    /// which must not wait behind calls that no peer will answer.
    pub(super) fn release_on_drop(self, comm: &Comm, is_ordered: bool, is_deregistrable: bool) {
        let own = comm.clone();
        let release = move || {
            let is_bound = own.target.state.bind(RELEASE).is_ok();
            self.release(&own.target, is_ordered && is_bound, is_deregistrable);
        };
        match comm.scope() {
            Some(scope) => scope.release_after_calls(&comm.target.state, release),
            None => release(),
        }
    }

    /// Makes room for new memory, by finishing the releases that were put off.
    pub(super) fn release_dropped(comm: &Comm) {
        (comm.scope()).inspect(|scope| scope.release_dropped(comm.target.state.world_rank()));
    }

    /// Frees the block once `target`'s stream has come this far. If the communicator is in no state
    /// to deregister it, that waits until the communicator resumes or ends. Unless that stream
    /// `is_ordered` after all its uses, it is never freed. Returns whether it is deregistered.
    pub(crate) fn release(
        mut self,
        target: &StreamTarget,
        is_ordered: bool,
        is_deregistrable: bool,
    ) -> bool {
        let (state, start) = (&target.state, self.span.address);
        if let Some(allocation) = self.allocation.as_mut().filter(|_| is_ordered) {
            let _ = allocation.mark_last_use(target.stream());
        }
        let warn = |error: &_| log::warn!("{error}");
        let is_idle = is_deregistrable
            && !state.progress.may_idle()
            && !std::thread::panicking()
            && wait::status(state, RELEASE).is_ok()
            && wait::synchronize(target, RELEASE).inspect_err(warn).is_ok();
        let (is_window, is_borrowed) = (self.window().is_some(), state.params.is_borrowed);
        // Such a window waits for a point that the ranks share. A framework answers for its own.
        let is_kept = is_window
            && self.allocation.is_some()
            && state.workarounds.has(Fault::CopyEngineWindow)
            && !is_borrowed;
        let deregister = || {
            // A window that is being allocated counts on those that the ranks have just compared.
            let no_allocation =
                || with_deadline(state, RELEASE, false, || try_lock(&state.host_scratch));
            let _lock = is_window.then(no_allocation).transpose()?;
            // SAFETY: the block is being released, and a wait has just vouched for its work.
            manage(state, Step::new(RELEASE), move |state, guard| unsafe {
                Memory::of(state).deregister(state, guard, RELEASE, start)
            })
        };
        let is_released = is_idle && !is_kept && deregister().inspect_err(warn).is_ok();
        if !is_released && is_borrowed {
            // The registration will outlive all that this crate knows of.
            std::mem::forget(self);
        } else if !is_released && (self.region.is_some() || self.allocation.is_some()) {
            Memory::of(state).regions.defer(start, self.allocation);
        }
        is_released
    }
}
