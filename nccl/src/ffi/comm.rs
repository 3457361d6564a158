//! NCCL's handle to a communicator, and the calls on it that take no memory.

use std::marker::PhantomData;
use std::ptr::null_mut;

use nccl_sys::{
    NCCL_REVOKE_DEFAULT, NCCL_SUSPEND_MEM, ncclComm_t, ncclCommMemStat_t, ncclConfig_t,
    ncclResult_t, ncclUniqueId,
};

use super::nccl::{Caller, Status, call, int};
use crate::os::backoff::Backoff;
use crate::os::exit;
use crate::types::error::{Error, Origin, Result};
use crate::types::unique_id::UniqueId;

/// A handle that is alive, and used by no other thread, for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct CommRef<'a> {
    pub caller: Caller,
    raw: ncclComm_t,
    /// That of the ordered sums' messages, or null. Its status and its memory count as this one's.
    second: ncclComm_t,
    lifetime: PhantomData<&'a ()>,
}

impl CommRef<'_> {
    /// # Safety
    /// `raw` is as the type says.
    pub(crate) unsafe fn new(caller: Caller, raw: ncclComm_t) -> Self {
        Self {
            caller,
            raw,
            second: null_mut(),
            lifetime: PhantomData,
        }
    }

    /// # Safety
    /// `second` is null, or as the type says.
    pub(crate) unsafe fn with_second(self, second: ncclComm_t) -> Self {
        Self { second, ..self }
    }

    pub(crate) fn second(self) -> ncclComm_t {
        self.second
    }

    /// Makes `call` on each handle, up to the first error.
    pub(crate) fn on_each(
        self,
        mut call: impl FnMut(ncclComm_t) -> Result<Status>,
    ) -> Result<Status> {
        let first = call(self.raw)?;
        match !self.second.is_null() && call(self.second)? == Status::InProgress {
            true => Ok(Status::InProgress),
            false => Ok(first),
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
        self.on_each(|raw| {
            let mut code = ncclResult_t::ncclSuccess;
            // SAFETY: no other thread uses the handle, which asking changes.
            unsafe { call!(self.caller, ncclCommGetAsyncError(raw, &mut code)) }?;
            self.caller.status("the work in the background", code)
        })
    }

    /// Waits until NCCL's worker has finished the latest call, which it may not have even after
    /// reporting success. An error of `keep_waiting` ends the wait, but only an abort ends the worker.
    pub(crate) fn await_worker(self, mut keep_waiting: impl FnMut() -> Result<()>) -> Result<()> {
        let backoff = Backoff::spinning();
        while self.async_status()? == Status::InProgress {
            keep_waiting()?;
            backoff.pause();
        }
        // From 2.19 to 2.25 the job stays in this thread's group until such a call, and a launch on
        // another communicator would crash.
        // SAFETY: the handle is alive, and the call writes one `int`.
        self.on_each(|raw| unsafe { call!(self.caller, ncclCommCount(raw, &mut 0)) })
            .map(drop)
    }

    pub(crate) fn revoke(self) -> Result<Status> {
        // SAFETY: the handle is alive, and no other thread uses it.
        unsafe { call!(self.caller, ?ncclCommRevoke(self.raw, NCCL_REVOKE_DEFAULT)) }
    }

    pub(crate) fn suspend(self) -> Result<Status> {
        // SAFETY: the handle is alive, and NCCL waits for its kernels before it frees.
        self.on_each(|raw| unsafe { call!(self.caller, ?ncclCommSuspend(raw, NCCL_SUSPEND_MEM)) })
    }

    pub(crate) fn resume(self) -> Result<Status> {
        // SAFETY: the handle is alive, and no other thread uses it.
        self.on_each(|raw| unsafe { call!(self.caller, ?ncclCommResume(raw)) })
    }

    pub(crate) fn memory_stat(self, statistic: ncclCommMemStat_t) -> Result<u64> {
        let (mut sum, mut value) = (0, 0);
        self.on_each(|raw| {
            // SAFETY: the handle is alive, and `value` is a number to write to.
            unsafe { call!(self.caller, ?ncclCommMemStats(raw, statistic, &mut value)) }
                .inspect(|_| sum += value)
        })?;
        Ok(sum)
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

    /// Makes a communicator with `start`, and waits for NCCL's worker unless `keep_waiting` fails. Also
    /// returns the status of `start`, or `None` if NCCL made none.
    ///
    /// # Safety
    /// `start` gives its argument to an NCCL call that makes a communicator. If that writes its result
    /// late, `start` returns only once it has, or never will.
    pub(crate) unsafe fn make(
        caller: Caller,
        start: impl FnOnce(*mut ncclComm_t) -> Result<Status>,
        keep_waiting: impl FnMut() -> Result<()>,
    ) -> Result<Option<(Self, Status)>> {
        // Failure paths read the slot, and old workers re-read it, so it starts null and stays put.
        let mut slot: ncclComm_t = null_mut();
        let started = start(&raw mut slot);
        // SAFETY: the slot is ours. NCCL may have written it from another thread.
        let raw = unsafe { (&raw const slot).read_volatile() };
        if raw.is_null() {
            return started.map(|_| None);
        }
        // SAFETY: the handle is new, so only this thread knows it.
        let handle = unsafe { Self::new(caller, raw) };
        match started.and_then(|status| handle.0.await_worker(keep_waiting).map(|()| status)) {
            Ok(status) => Ok(Some((handle, status))),
            Err(error) => {
                // That also ends any worker that uses the slot.
                handle.abort();
                Err(error)
            }
        }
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

/// # Safety
/// NCCL may write a handle to `slot`, and read `config`.
pub(crate) unsafe fn init_rank(
    caller: Caller,
    slot: *mut ncclComm_t,
    id: &UniqueId,
    (rank, size): (usize, usize),
    config: *mut ncclConfig_t,
) -> Result<Status> {
    let (id, rank, size) = (id.to_raw(), int(rank), int(size));
    // SAFETY: the contract is the same.
    unsafe {
        match caller.library.api().ncclCommInitRankConfig {
            Some(_) => call!(
                caller,
                ?ncclCommInitRankConfig(slot, size, id, rank, config)
            ),
            // This NCCL predates every option, so none was accepted.
            None => call!(caller, ncclCommInitRank(slot, size, id, rank)),
        }
    }
}

pub(crate) fn none_made(origin: Origin) -> Error {
    origin.invalid("NCCL reported success but made no communicator")
}
