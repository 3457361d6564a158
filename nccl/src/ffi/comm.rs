//! NCCL's handle to a communicator, and the calls on it that take no memory.

use std::marker::PhantomData;

use nccl_sys::{
    NCCL_REVOKE_DEFAULT, NCCL_SUSPEND_MEM, ncclComm_t, ncclCommMemStat_t, ncclResult_t,
    ncclUniqueId,
};

use super::nccl::{Caller, Status, call};
use crate::os::backoff::Backoff;
use crate::os::exit;
use crate::types::error::Result;
use crate::types::unique_id::UniqueId;

/// A handle that is alive, and used by no other thread, for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct CommRef<'a> {
    pub caller: Caller,
    raw: ncclComm_t,
    lifetime: PhantomData<&'a ()>,
}

impl CommRef<'_> {
    /// # Safety
    /// `raw` is as the type says.
    pub(crate) unsafe fn new(caller: Caller, raw: ncclComm_t) -> Self {
        Self {
            caller,
            raw,
            lifetime: PhantomData,
        }
    }

    pub(crate) fn raw(self) -> ncclComm_t {
        self.raw
    }

    /// Its rank, size and GPU.
    pub(crate) fn describe(self) -> Result<[usize; 3]> {
        let [mut rank, mut size, mut device] = [0; 3];
        // SAFETY: the handle is alive, and each call writes one `int`.
        unsafe {
            call!(self.caller, ncclCommUserRank(self.raw, &mut rank))?;
            call!(self.caller, ncclCommCount(self.raw, &mut size))?;
            call!(self.caller, ncclCommCuDevice(self.raw, &mut device))?;
        }
        Ok([rank, size, device].map(|value| value as usize))
    }

    pub(crate) fn async_status(self) -> Result<Status> {
        let mut code = ncclResult_t::ncclSuccess;
        // SAFETY: no other thread uses the handle, which asking changes.
        unsafe { call!(self.caller, ncclCommGetAsyncError(self.raw, &mut code)) }?;
        self.caller.status("the work in the background", code)
    }

    /// Waits until NCCL's worker has finished the latest call, which it may not have even after
    /// reporting success. An error of `keep_waiting` ends the wait, but only an abort ends the worker.
    pub(crate) fn await_worker(self, mut keep_waiting: impl FnMut() -> Result<()>) -> Result<()> {
        let backoff = Backoff::spinning();
        while self.async_status()? == Status::InProgress {
            keep_waiting()?;
            backoff.pause();
        }
        Ok(())
    }

    pub(crate) fn revoke(self) -> Result<Status> {
        // SAFETY: the handle is alive, and no other thread uses it.
        unsafe { call!(self.caller, ?ncclCommRevoke(self.raw, NCCL_REVOKE_DEFAULT)) }
    }

    pub(crate) fn suspend(self) -> Result<Status> {
        // SAFETY: the handle is alive, and NCCL waits for its kernels before it frees.
        unsafe { call!(self.caller, ?ncclCommSuspend(self.raw, NCCL_SUSPEND_MEM)) }
    }

    pub(crate) fn resume(self) -> Result<Status> {
        // SAFETY: the handle is alive, and no other thread uses it.
        unsafe { call!(self.caller, ?ncclCommResume(self.raw)) }
    }

    pub(crate) fn memory_stat(self, statistic: ncclCommMemStat_t) -> Result<u64> {
        let mut value = 0;
        // SAFETY: the handle is alive, and `value` is a number to write to.
        unsafe { call!(self.caller, ?ncclCommMemStats(self.raw, statistic, &mut value)) }?;
        Ok(value)
    }

    /// NCCL also sends it to two of the ranks, so it must be used by the very next grow.
    pub(crate) fn id_for_growth(self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the handle is alive, and `id` is a whole id to write to.
        unsafe { call!(self.caller, ?ncclCommGetUniqueId(self.raw, &mut id)) }?;
        Ok(UniqueId::from_raw(id))
    }
}

/// The only copy of a handle. Ending it does nothing once the process has begun to exit.
pub(crate) struct OwnedComm(CommRef<'static>);

// SAFETY: any thread may use a communicator that no other is using.
unsafe impl Send for OwnedComm {}

impl OwnedComm {
    /// # Safety
    /// `raw` is alive, and no other code uses it again.
    pub(crate) unsafe fn new(caller: Caller, raw: ncclComm_t) -> Self {
        // SAFETY: only this value knows the handle.
        Self(unsafe { CommRef::new(caller, raw) })
    }

    pub(crate) fn get(&self) -> CommRef<'_> {
        self.0
    }

    pub(crate) fn abort(self) {
        // SAFETY: this is the only copy.
        let abort = || unsafe { call!(self.0.caller, ncclCommAbort(self.0.raw)) };
        if let Err(error) = exit::abort_or_leave(abort) {
            log::warn!("{error}");
        }
    }

    /// As [`abort`](Self::abort), but NCCL frees nothing until `wait` has returned (NCCL 2.22.3).
    pub(crate) fn abort_and_free_after(self, wait: impl FnOnce()) {
        let caller = self.0.caller;
        // SAFETY: this is the only copy, and the group is ended on this thread.
        let abort = || unsafe {
            call!(caller, ncclGroupStart())?;
            let aborted = call!(caller, ncclCommAbort(self.0.raw));
            wait();
            aborted.and(call!(caller, ncclGroupEnd()))
        };
        if let Err(error) = exit::abort_or_leave(abort) {
            log::warn!("{error}");
        }
    }

    /// NCCL frees nothing of a communicator that has failed: abort that.
    pub(crate) fn destroy(self) -> Result<()> {
        // SAFETY: this is the only copy.
        let destroy = || unsafe { call!(self.0.caller, ncclCommDestroy(self.0.raw)) };
        exit::unless_exiting(destroy).transpose().map(drop)
    }
}
