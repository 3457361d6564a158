//! Memory that NCCL knows, from its registration to its release.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, ncclWindow_t};

use super::feature::Memory;
use super::listing::Listing;
use super::regions::DeferredFree;
use crate::feature::Features;
use crate::ffi::comm::CommRef;
use crate::ffi::cuda::{self, DriverResult, Event, StreamRef, beside_captures};
use crate::ffi::nccl::{Caller, Status, call, int};
use crate::os::mutex::try_lock;
use crate::state::comm_state::CommState;
use crate::state::target::StreamTarget;
use crate::supervise::locking::{lock_handle, with_deadline};
use crate::supervise::management::{await_worker, manage};
use crate::supervise::wait;
use crate::types::error::Result;
use crate::workarounds::Fault;

pub(crate) const ALLOC: &str = "alloc";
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

/// NCCL's name for a registration. It is a number here, so that it can cross threads.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Registration {
    Local(usize),
    Window(usize),
}

impl Registration {
    pub(crate) fn window(self) -> Option<ncclWindow_t> {
        match self {
            Self::Local(_) => None,
            Self::Window(handle) => Some(handle as ncclWindow_t),
        }
    }

    /// # Safety
    /// The registration is `comm`'s and is used no more, and its work has finished.
    unsafe fn end(self, comm: CommRef<'_>) -> Result<Status> {
        let (caller, comm) = (comm.caller, comm.raw());
        // SAFETY: the handle is locked, and the caller vouches for the rest.
        unsafe {
            match self {
                Self::Local(handle) => call!(caller, ?ncclCommDeregister(comm, handle as _)),
                Self::Window(handle) => call!(caller, ?ncclCommWindowDeregister(comm, handle as _)),
            }
        }
    }
}

/// Memory from `ncclMemAlloc`, or a framework's. Freeing it waits for nothing, so it is leaked unless known to be idle.
pub(crate) struct Block {
    pub address: u64,
    pub registration: Option<Registration>,
    /// Its number among the windows, until it is deregistered.
    window_number: Option<Arc<usize>>,
    bytes: usize,
    is_ours: bool,
    listing: Option<Listing>,
    caller: Caller,
    /// Follows the last use.
    idle: Option<Event>,
    context: Arc<CudaContext>,
}

impl Block {
    pub(crate) fn new(state: &CommState, bytes: usize) -> Result<Self> {
        let (caller, mut address) = (state.caller(ALLOC), null_mut());
        // SAFETY: `address` is a pointer to write to.
        let allocate = || Ok(unsafe { call!(caller, ?ncclMemAlloc(&mut address, bytes)) });
        cuda::bind(&state.context)
            .and_then(|()| beside_captures(allocate))
            .map_err(|error| caller.origin.cuda(error))??;
        let listing = Listing::of_new(address as u64, bytes);
        Ok(Self::at(state, address as u64, bytes, listing, true))
    }

    /// A framework's memory. `None` if it overlaps a block, other than by being the same range.
    ///
    /// # Safety
    /// It stays allocated for as long as it is registered.
    pub(crate) unsafe fn borrowed(state: &CommState, address: u64, bytes: usize) -> Option<Self> {
        Listing::of_existing(address, bytes)
            .map(|listing| Self::at(state, address, bytes, listing, false))
    }

    fn at(state: &CommState, address: u64, bytes: usize, listing: Listing, is_ours: bool) -> Self {
        Self {
            address,
            registration: None,
            window_number: None,
            bytes,
            is_ours,
            listing: Some(listing),
            caller: state.caller(ALLOC),
            idle: None,
            context: Arc::clone(&state.context),
        }
    }

    /// What NCCL's collectives take it for.
    pub(super) fn kind(&self, state: &CommState) -> MemoryKind {
        match self.registration {
            None => MemoryKind::Plain,
            Some(Registration::Window(_)) if !state.workarounds.has(Fault::WindowKernels) => {
                MemoryKind::Window
            }
            Some(_) => MemoryKind::Registered,
        }
    }

    /// Registers the block, unless NCCL has no use for that kind on this communicator.
    pub(crate) fn register(&mut self, state: &Arc<CommState>, kind: MemoryKind) -> Result<()> {
        let (address, bytes) = (self.address, self.bytes);
        let name = if self.is_ours { ALLOC } else { "register" };
        self.registration = manage(state, name, move |state, guard| {
            let (caller, comm) = (state.caller(name), state.handle(guard, name)?.raw());
            let (start, mut slot) = (address as *mut c_void, null_mut::<c_void>());
            let out = &raw mut slot;
            let is_symmetric = !state.workarounds.has(Fault::WindowKernels);
            let flags = if is_symmetric {
                NCCL_WIN_COLL_SYMMETRIC
            } else {
                0
            };
            // SAFETY: the block is whole and allocated, and is not freed before the
            // communicator has ended if this fails. The worker that fills the slot is awaited.
            unsafe {
                if kind == MemoryKind::Window {
                    call!(caller, ?ncclCommWindowRegister(comm, start, bytes, out.cast(), flags))
                } else {
                    call!(caller, ?ncclCommRegister(comm, start, bytes, out))
                }
            }?;
            await_worker(state, guard, name)?;
            // SAFETY: the slot is ours. NCCL may have written it from another thread.
            Ok(match (unsafe { out.read_volatile() } as usize, kind) {
                (0, _) => None,
                (handle, MemoryKind::Window) => Some(Registration::Window(handle)),
                (handle, _) => Some(Registration::Local(handle)),
            })
        })?;
        if let Some(registration) = self.registration {
            let is_window = registration.window().is_some();
            self.window_number = Memory::of(state).regions.insert(address, bytes, is_window);
            let faults = [Fault::MisalignedWindows, Fault::WindowKernelsStartEarly];
            if is_window && faults.iter().any(|&fault| state.workarounds.has(fault)) {
                Features::join_launches(state);
            }
        }
        Ok(())
    }

    /// Where this GPU reaches `rank`'s part of the window, if the block is one and it can.
    pub(crate) fn peer_address(&self, state: &Arc<CommState>, rank: usize) -> Result<Option<u64>> {
        const PEER_ADDRESS: &str = "peer_address";
        let (caller, mut address) = (state.caller(PEER_ADDRESS), null_mut());
        caller.require("ncclGetPeerDevicePointer")?;
        let Some(window) = self.registration.and_then(Registration::window) else {
            return Ok(None);
        };
        let guard = lock_handle(state, PEER_ADDRESS)?;
        state.handle(&guard, PEER_ADDRESS)?;
        // SAFETY: the window is registered with a communicator that is alive and locked.
        unsafe { call!(caller, ?ncclGetPeerDevicePointer(window, 0, int(rank), &mut address)) }?;
        Ok(Some(address as u64).filter(|&address| address != 0))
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
        let (state, regions) = (&target.state, &Memory::of(&target.state).regions);
        regions.remove(self.address);
        if is_ordered {
            self.idle = self.mark(target.stream()).ok().flatten();
        }
        let can_wait = is_deregistrable
            && !state.progress.may_idle()
            && !std::thread::panicking()
            && wait::status(state, RELEASE).is_ok();
        // Such a window waits for a point that the ranks share. A framework answers for its own.
        let is_kept = self.is_ours
            && !state.params.is_borrowed
            && self.window_number.is_some()
            && state.workarounds.has(Fault::CopyEngineWindow);
        let warn = |error: &_| log::warn!("{error}");
        let released = can_wait
            && wait::synchronize(target, RELEASE).inspect_err(warn).is_ok()
            && !is_kept
            && self.deregister_now(state).inspect_err(warn).is_ok();
        if !self.is_ours && state.health.get().failure().is_some() {
            // No call will use this registration again, and the framework may reuse the addresses.
            self.listing = None;
        }
        if !released && state.params.is_borrowed {
            // The registration will outlive all that this crate knows of.
            std::mem::forget(self);
        } else if !released {
            regions.defer(Box::new(self));
        }
        released
    }

    fn mark(&self, stream: StreamRef<'_>) -> DriverResult<Option<Event>> {
        if stream.is_capturing()? {
            return Ok(None);
        }
        let event = Event::new()?;
        event.get().record(stream)?;
        Ok(Some(event))
    }

    fn deregister_now(&mut self, state: &Arc<CommState>) -> Result<()> {
        let Some(registration) = self.registration else {
            return Ok(());
        };
        // A window that is being allocated counts on those that the ranks have just compared.
        let no_allocation = || with_deadline(state, RELEASE, || try_lock(&state.host_scratch));
        let _lock = registration.window().map(|_| no_allocation()).transpose()?;
        manage(state, RELEASE, move |state, guard| {
            // SAFETY: the block is being released, and a wait has just vouched for its work.
            unsafe { registration.end(state.handle(guard, RELEASE)?) }?;
            await_worker(state, guard, RELEASE)
        })?;
        self.window_number = None;
        Ok(())
    }
}

impl DeferredFree for Block {
    fn deregister(&mut self, comm: CommRef<'_>) -> Result<Status> {
        // SAFETY: the block was released, and the communicator is idle.
        let end = |registration: Registration| unsafe { registration.end(comm) };
        self.window_number = None;
        self.registration.take().map_or(Ok(Status::Done), end)
    }

    fn is_idle(&self) -> bool {
        let has_fired = |event: &Event| beside_captures(|| event.get().has_fired()) == Ok(true);
        self.idle.as_ref().is_some_and(has_fired)
    }

    fn window(&self) -> Option<usize> {
        self.window_number.as_deref().copied()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // Before the addresses can be given out again.
        self.listing = None;
        if !self.is_ours {
            return;
        }
        // SAFETY: this value owns the allocation, whose last use has finished. It is deregistered,
        // or its communicator has ended.
        let free = || Ok(unsafe { call!(self.caller, ?ncclMemFree(self.address as _)) }.is_ok());
        if !self.is_idle()
            || cuda::bind(&self.context).and_then(|()| beside_captures(free)) != Ok(true)
        {
            log::warn!(
                "{} bytes of GPU memory may still be in use, so they were not freed",
                self.bytes
            );
        }
    }
}
