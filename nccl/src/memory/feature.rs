//! The part that memory has in a communicator's launches and in its end.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::CudaContext;

use super::regions::{Region, Regions};
use super::staging;
use crate::control::Place;
use crate::feature::entry::{Entry, Launch, with_buffers};
use crate::feature::temporaries::Buffers;
use crate::feature::{Checked, Feature, Features};
use crate::ffi::cuda::{DriverResult, Span};
use crate::ffi::module::{Kernel, Module};
use crate::ffi::nccl::call;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::health::Health;
use crate::supervise::management::await_worker;
use crate::types::buffer::Operand;
use crate::types::error::Result;
use crate::workarounds::{Fault, Workarounds};

static EMPTY: Module<1> = Module::new(
    ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry nccl_rs_empty() { ret; }\n\0",
    [c"nccl_rs_empty"],
);

pub(crate) struct Memory {
    pub regions: Regions,
    /// This rank has made its first one-sided call.
    pub(super) has_signalled: AtomicBool,
    /// It starts only once the kernel before it has ended, so a window kernel can start no sooner.
    empty_kernel: Option<Kernel>,
}

impl Memory {
    pub(crate) fn new(context: &Arc<CudaContext>, workarounds: Workarounds) -> DriverResult<Self> {
        let is_needed = workarounds.has(Fault::WindowKernelsStartEarly);
        let empty_kernel = is_needed.then(|| EMPTY.load(context)).transpose()?;
        Ok(Self {
            regions: Regions::default(),
            has_signalled: AtomicBool::new(false),
            empty_kernel: empty_kernel.map(|[kernel]| kernel),
        })
    }

    pub(crate) fn of(state: &CommState) -> &Self {
        Features::get(state)
    }

    /// Does nothing unless memory is registered at `start`.
    ///
    /// # Safety
    /// It is used no more, and its work has finished.
    pub(super) unsafe fn deregister(
        &self,
        state: &CommState,
        guard: &mut HandleGuard<'_>,
        operation: &'static str,
        start: u64,
    ) -> Result<()> {
        state.require_alive(operation)?;
        await_worker(state, guard, operation)?;
        let (caller, comm) = (
            state.caller(operation),
            state.handle(guard, operation)?.raw(),
        );
        let Some(Region { handle, window, .. }) = self.regions.remove(start) else {
            return Ok(());
        };
        // SAFETY: the handle is locked, and the caller vouches for the rest.
        unsafe {
            state.kernels.remove_window(start);
            match window {
                None => call!(caller, ?ncclCommDeregister(comm, handle as _)),
                Some(_) => call!(caller, ?ncclCommWindowDeregister(comm, handle as _)),
            }
        }?;
        await_worker(state, guard, operation)
    }

    /// Frees the memory that was dropped earlier, if `is_chosen` given its number as a window, and
    /// unless the communicator has failed. The calls that were made on it must have finished.
    pub(super) fn free_deferred(
        &self,
        state: &CommState,
        guard: &mut HandleGuard<'_>,
        operation: &'static str,
        is_chosen: impl Fn(Option<usize>) -> bool,
    ) {
        for (start, allocation) in self.regions.take_deferred(is_chosen) {
            // SAFETY: it was dropped, and those calls have finished.
            let outcome = unsafe { self.deregister(state, guard, operation, start) };
            let outcome = outcome.inspect_err(|error| log::warn!("{error}"));
            if outcome.is_err() || allocation.as_ref().is_some_and(|memory| !memory.is_idle()) {
                self.regions.defer(start, allocation);
            }
        }
    }
}

impl Feature for Memory {
    fn around(&self, launch: Checked<'_, '_, '_>) -> Result<()> {
        // Those of all batches, since checking mode may compare them all next.
        for entry in launch
            .entries
            .iter()
            .filter(|entry| entry.target.is_zero_copy)
        {
            staging::check_zero_copy(entry, &Self::of(&entry.target.state).regions)?;
        }
        launch.proceed()
    }

    fn stage(&self, call: &mut Buffers<'_, '_, '_>) -> DriverResult<()> {
        staging::stage(call, &self.regions)
    }

    fn before(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        let has_window = |(entry, buffers): (_, &[Span])| {
            let used = &buffers[..staging::summed_or_gathered(entry).0];
            used.iter()
                .any(|buffer| self.regions.is_window(buffer.address))
        };
        // NCCL may launch a group's kernel on any of its streams.
        let mut calls = with_buffers(launch.entries, launch.buffers);
        let Some(kernel) = self.empty_kernel.filter(|_| calls.any(has_window)) else {
            return Ok(());
        };
        // SAFETY: it has no parameters, and touches no memory.
        unsafe { kernel.launch((1, 1), 1, &mut [], launch.batch.target.stream()) }
            .map_err(|error| launch.batch.failed(error))
    }

    fn place(&self, entry: &Entry<'_, '_>, buffer: &Operand<'_>) -> Option<Place> {
        if entry.signature.is_collective() {
            return self.regions.place(buffer.address());
        }
        // Any other message is staged, and so plain.
        let is_direct = || staging::is_direct(entry.target, &self.regions, buffer) == Some(true);
        (entry.target.is_zero_copy && is_direct()).then_some(Place::Direct)
    }

    fn when_idle(&self, state: &CommState, guard: &mut HandleGuard<'_>, operation: &'static str) {
        let is_closed = matches!(state.health.get(), Health::Closed { .. });
        let keeps_windows = state.workarounds.has(Fault::CopyEngineWindow) && !is_closed;
        self.free_deferred(state, guard, operation, |window| {
            window.is_none() || !keeps_windows
        });
    }
}
