//! Giving a communicator's GPU memory back for a while.

use std::panic::Location;

use nccl_sys::ncclCommMemStat_t;

use super::communicator::Comm;
use crate::control::Call;
use crate::host::agree::announce_step;
use crate::operations::signature::{Kind, Signature};
use crate::state::health::Health;
use crate::supervise::locking::lock_handle;
use crate::supervise::management::{Step, await_worker, manage, require_sole_use, tell_idle};
use crate::supervise::wait::Wait;
use crate::types::error::Result;

/// The GPU memory that NCCL tracks for one rank of a communicator, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// All of it, whether released or not.
    pub total: u64,
    /// What [`Comm::suspend`] releases.
    pub suspendable: u64,
    /// What it does not.
    pub persistent: u64,
    /// Whether the suspendable part is released now.
    pub is_suspended: bool,
}

impl Comm {
    /// Waits for the communicator's work, and releases most of its GPU memory (NCCL 2.29.7).
    /// Collective. Calls give [`Error::Suspended`](crate::Error::Suspended) until
    /// [`resume`](Self::resume).
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// comm.suspend()?;
    /// assert!(matches!(comm.barrier(), Err(Error::Suspended { .. })));
    /// // Something else can use the GPU's memory here.
    /// comm.resume()?;
    /// comm.barrier()?;
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), and those of
    /// [`synchronize`](Self::synchronize). It is refused if the communicator is suspended, borrowed
    /// or shares its resources.
    #[doc(alias = "ncclCommSuspend")]
    #[track_caller]
    pub fn suspend(&self) -> Result<()> {
        const SUSPEND: &str = Kind::Suspend.name();
        let state = &self.target.state;
        state.caller(SUSPEND).require("ncclCommSuspend")?;
        require_sole_use(state, SUSPEND)?;
        let _exchange = self.begin(Signature::of(Kind::Suspend))?;
        Wait::for_calls(state, SUSPEND).block()?;
        manage(
            state,
            Step::of(&self.target, SUSPEND).on_all_ranks(),
            |state, guard| {
                // Every later launch sees this once it has locked the handle.
                if !state.health.suspend() {
                    return state.require_ready(SUSPEND);
                }
                state.handle(guard, SUSPEND)?.suspend()?;
                await_worker(state, guard, SUSPEND)
            },
        )
    }

    /// Takes back the memory that [`suspend`](Self::suspend) released. Collective.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), or if the communicator is not suspended. A
    /// timeout or a failure inside NCCL, such as a full GPU, aborts it.
    #[doc(alias = "ncclCommResume")]
    #[track_caller]
    pub fn resume(&self) -> Result<()> {
        const RESUME: &str = Kind::Resume.name();
        let (state, location) = (&self.target.state, Location::caller());
        state.caller(RESUME).require("ncclCommResume")?;
        manage(
            state,
            Step::of(&self.target, RESUME).on_all_ranks(),
            move |state, guard| {
                if !matches!(state.health.get(), Health::Suspended) {
                    state.require_ready(RESUME)?;
                    return Err(state
                        .origin(RESUME)
                        .invalid("the communicator is not suspended"));
                }
                let signature = Signature::of(Kind::Resume);
                state.history.push(&signature, location, false);
                announce_step(state, guard, &Call::new(&signature, location, None));
                state.handle(guard, RESUME)?.resume()?;
                await_worker(state, guard, RESUME)?;
                tell_idle(state, guard, RESUME);
                state.health.resume();
                Ok(())
            },
        )
    }

    /// How much GPU memory NCCL holds for this rank (NCCL 2.29.7). It grows as calls connect.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), or if the communicator has failed.
    #[doc(alias = "ncclCommMemStats")]
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        const STATS: &str = "memory_stats";
        let state = &self.target.state;
        state.require_alive(STATS)?;
        let guard = lock_handle(state, STATS, false)?;
        let handle = state.handle(&guard, STATS)?;
        Ok(MemoryStats {
            total: handle.memory_stat(ncclCommMemStat_t::ncclStatGpuMemTotal)?,
            suspendable: handle.memory_stat(ncclCommMemStat_t::ncclStatGpuMemSuspend)?,
            persistent: handle.memory_stat(ncclCommMemStat_t::ncclStatGpuMemPersist)?,
            is_suspended: handle.memory_stat(ncclCommMemStat_t::ncclStatGpuMemSuspended)? != 0,
        })
    }
}
