//! What the ranks settle before they register a window.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nccl_sys::{ncclResult_t, ncclWaitSignalDesc_t};

use super::block::{ALLOC, Block, MemoryKind, Users};
use super::feature::Memory;
use crate::comm::Comm;
use crate::ffi::cuda::{self, PrivateStream};
use crate::ffi::device;
use crate::ffi::nccl::{call, int};
use crate::host::exchange::Exchange;
use crate::operations::signature::Signature;
use crate::state::comm_state::CommState;
use crate::supervise::management::{Step, manage};
use crate::types::agreement::groups;
use crate::types::error::{Error, Result};
use crate::workarounds::Fault;

/// NCCL refuses one-sided calls on a driver before CUDA 12.5.
const SIGNAL_DRIVER: i32 = 12_050;

/// A window's allocation, from the ranks' agreement to its registration.
pub(super) struct PendingWindow<'c> {
    /// Also keeps other threads from deregistering a window.
    exchange: Exchange<'c>,
    has_one_offset: bool,
    sets_up_signals: bool,
}

impl<'c> PendingWindow<'c> {
    /// Comes before the allocation, which could wait for a faster rank's kernel in this exchange.
    #[track_caller]
    pub(super) fn begin(comm: &'c Comm, signature: Signature) -> Result<Self> {
        let (state, mut exchange) = (&comm.target.state, comm.begin(signature)?);
        let (mut has_one_offset, mut sets_up_signals) = (true, false);
        if state.workarounds.has(Fault::WindowOffsets) {
            let driver =
                device::driver_version().map_err(|error| state.origin(ALLOC).cuda(error))?;
            let memory = Memory::of(state);
            // A refusal would leave a nonblocking communicator failed.
            let would_signal = state.workarounds.has(Fault::FirstSignalWaits)
                && !memory.has_signalled.load(Ordering::Relaxed)
                && !state.params.has_worker
                && driver >= SIGNAL_DRIVER;
            let all = exchange.gather(&(would_signal, memory.regions.windows()))?;
            sets_up_signals = all.iter().all(|(would_signal, _)| *would_signal);
            let is_held = |number: &usize| {
                all.iter()
                    .any(|(_, windows)| windows.get(number) == Some(&false))
            };
            let split = |windows: &BTreeMap<usize, bool>| {
                windows.keys().partition(|number| is_held(number))
            };
            let (held, mut unused): (Vec<Vec<usize>>, Vec<Vec<usize>>) =
                all.iter().map(|(_, windows)| split(windows)).unzip();
            has_one_offset = groups(held).len() == 1;
            let unused = unused.swap_remove(state.rank);
            if !unused.is_empty() {
                manage(state, Step::new(ALLOC), move |state, guard| {
                    let is_unused = |window: Option<usize>| {
                        window.is_some_and(|number| unused.contains(&number))
                    };
                    Memory::of(state).free_deferred(state, guard, ALLOC, is_unused);
                    Ok(())
                })?;
            }
        }
        Ok(Self {
            exchange,
            has_one_offset,
            sets_up_signals,
        })
    }

    /// Registers `block`, which its owner has finished writing, unless its collectives would go wrong.
    pub(super) fn register(&mut self, block: &mut Block, users: Users) -> Result<()> {
        let state = &self.exchange.target.state;
        if !self.has_one_offset {
            log::warn!(
                "{}: the memory is plain and not a window, because some ranks have dropped a window \
                 that others still hold. Drop windows at the same point on all ranks",
                state.origin(ALLOC)
            );
            return Ok(());
        }
        if self.sets_up_signals {
            // First, so that its own allocations come before the barrier that ends a registration.
            signal_self(state)?;
            Memory::of(state)
                .has_signalled
                .store(true, Ordering::Relaxed);
        }
        block.register(state, MemoryKind::Window, users)?;
        if state.kernels.uses_windows() {
            let mapping = block.map(state)?;
            let problem = self
                .exchange
                .first_problem(mapping.as_ref().err().cloned())?;
            (problem.iter())
                .for_each(|why| log::info!("our kernels cannot use a window, because {why}"));
            if block.window().is_some() {
                (state.kernels).add_window(block.span, mapping.ok().filter(|_| problem.is_none()));
            }
        }
        Ok(())
    }
}

/// Makes this rank's first one-sided call while all ranks are here to make theirs.
fn signal_self(state: &Arc<CommState>) -> Result<()> {
    manage(state, Step::new(ALLOC), |state, guard| {
        let (caller, comm) = (state.caller(ALLOC), state.handle(guard, ALLOC)?.raw());
        let failed = |error| caller.origin.cuda(error);
        let stream = cuda::beside_captures(PrivateStream::new).map_err(failed)?;
        let (peer, raw) = (int(state.rank), stream.get().raw().cast());
        // SAFETY: the handle is locked, `peer` is a rank, and signal 0 of context 0 always exists.
        match unsafe { call!(caller, ?ncclSignal(peer, 0, 0, 0, comm, raw)) } {
            // The communicator has no one-sided operations, on any rank.
            Err(Error::Nccl { code, .. }) if code == ncclResult_t::ncclInvalidArgument.0 => {
                return Ok(());
            }
            other => other?,
        };
        let mut signals = ncclWaitSignalDesc_t {
            opCnt: 1,
            peer,
            sigIdx: 0,
            ctx: 0,
        };
        // SAFETY: there is one descriptor, which NCCL copies, and it matches the signal above.
        unsafe { call!(caller, ?ncclWaitSignal(1, &mut signals, comm, raw)) }?;
        cuda::beside_captures(|| stream.get().synchronize()).map_err(failed)
    })
}
