//! Aborting a communicator in bounded time.
//!
//! NCCL's abort waits without limit for the other ranks on the host, for other communicators'
//! kernels and for graphs. So a thread of its own makes the call, and is left to finish alone.

use std::sync::Arc;
use std::time::Duration;

use super::history_file::{self, Messages};
use super::{diagnosis, registry};
use crate::feature::Features;
use crate::ffi::comm::OwnedComm;
use crate::ffi::cuda;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::os::mutex::{lock, try_lock};
use crate::os::{exit, helper};
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::health::Teardown;
use crate::state::peer_aborts::NoticeKind;
use crate::types::error::{Error, Result};

/// How long a caller waits for an abort, which usually takes half a second.
pub(crate) const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

const ABORT: &str = "abort";

/// Records why the communicator is dead, unless it already is. Its kernels are left running.
pub(crate) fn mark_failed(state: &CommState, cause: &Error) {
    note_failure(state, cause).log();
}

/// It logs nothing, since that can block on a full pipe.
fn note_failure(state: &CommState, cause: &Error) -> Messages {
    state.progress.end_idling();
    let (cause, mut messages) = (&state.annotate(cause.clone()), Messages::default());
    if state.health.get().teardown() != Teardown::Finished && state.params.resources.fail(cause) {
        let level = match cause {
            Error::Aborted { by, .. } if *by == state.rank => log::Level::Info,
            _ => log::Level::Error,
        };
        messages.0.push((level, cause.to_string()));
    }
    if let Some(first) = state.health.get().failure() {
        // Every caller waits for the files, since the program may exit on the error that it gets.
        let save = || {
            messages
                .0
                .extend(history_file::save_all(state, &first.to_string()).0)
        };
        state.history.saved.call_once(save);
    }
    messages
}

/// Marks the communicator failed if another rank on this host has cancelled its kernels, or has left
/// it waiting.
pub(super) fn notice_peer_abort(state: &CommState) {
    let notice = (state.params.resources.peer_aborts.as_ref()).and_then(|file| file.worst());
    if notice.is_some() {
        state.progress.end_idling();
    }
    if state.health.get().failure().is_some() {
        return;
    }
    let notice = notice.filter(|notice| notice.kind == NoticeKind::Aborted);
    let aborted = notice.map(|notice| diagnosis::of_notice(state, notice));
    if let Some(cause) = aborted.or_else(|| diagnosis::deserted(state)) {
        mark_failed(state, &cause);
    }
}

/// Returns `cause`.
pub(crate) fn abort(state: &Arc<CommState>, cause: Error) -> Error {
    abort_all(&[state], cause, ABORT_TIMEOUT)
}

/// Aborts all at once, since one's abort can wait for another's kernel. Waits for those that this
/// call began, and returns `cause`.
pub(crate) fn abort_all(states: &[&Arc<CommState>], cause: Error, timeout: Duration) -> Error {
    if !states.iter().all(|state| state.process.is_current()) {
        return cause;
    }
    let cause = (states.iter()).fold(cause, |cause, state| state.annotate(cause));
    let messages = Vec::from_iter(states.iter().map(|state| note_failure(state, &cause)));
    let begun = Vec::from_iter(states.iter().filter(|state| begin(state, timeout)));
    let deadline = Deadline::after(Some(timeout));
    messages.into_iter().for_each(Messages::log);
    (begun.iter()).for_each(|state| state.health.wait_for_teardown(deadline));
    cause
}

/// Aborts for a reason of this rank's own, and waits even if the abort had begun already.
pub(crate) fn abort_because(state: &Arc<CommState>, reason: &str) {
    let (by, reason) = (state.rank, reason.into());
    if state.process.is_current() {
        let messages = note_failure(state, &Error::Aborted { by, reason });
        begin(state, ABORT_TIMEOUT);
        messages.log();
        (state.health).wait_for_teardown(Deadline::after(Some(ABORT_TIMEOUT)));
    }
}

/// Passes `checked` on. If it reports the communicator's death, its kernels are cancelled first.
#[inline(always)]
pub(crate) fn abort_if_dead(state: &Arc<CommState>, checked: Result<()>) -> Result<()> {
    let Err(error) = checked else { return Ok(()) };
    if let Error::Dead { cause, .. } = &error {
        abort(state, Error::clone(cause));
    }
    Err(error)
}

/// Returns whether this call was the one to begin it.
fn begin(state: &Arc<CommState>, timeout: Duration) -> bool {
    if !(state.health).advance_teardown(Teardown::NotStarted, Teardown::Running) {
        return false;
    }
    registry::pause_watchdog(timeout);
    let own = Arc::clone(state);
    let spawned = helper::spawn("nccl-abort", move || {
        let pending = PendingAbort::new(&own, &mut own.wait_for_handle());
        pending.run();
        drop(std::mem::take(&mut *lock(&own.linked)));
        if own.progress.has_passed(own.progress.placed())
            && let Some(mut scratch) = try_lock(&own.host_scratch)
        {
            // In time for the program's next communicator, which would otherwise allocate.
            scratch.release(true);
        }
        (own.health).advance_teardown(Teardown::Running, Teardown::Finished);
        outlive_kernels(own);
    });
    if let Err(error) = &spawned {
        log::error!("rank {} could not be aborted: {error}", state.rank);
        (state.health).advance_teardown(Teardown::Running, Teardown::NotStarted);
        std::mem::forget(Arc::clone(state));
    }
    spawned.is_ok()
}

/// Keeps the state, and so its markers' streams and its memory, until its kernels have ended. NCCL's
/// abort may return before they have even started, and a borrowed communicator is never aborted.
fn outlive_kernels(state: Arc<CommState>) {
    let last = state.progress.placed();
    let backoff = Backoff::sleeping(16, Duration::from_micros(100), Duration::from_millis(100));
    while !state.progress.has_passed(last) {
        backoff.pause();
        if exit::unless_exiting(|| state.refresh_progress()) != Some(Ok(())) {
            return std::mem::forget(state);
        }
    }
    lock(&state.host_scratch).release(true);
    // A framework may not know yet that its replays were cancelled.
    if state.progress.is_idle() {
        exit::unless_exiting(|| Features::release(&state));
    }
}

/// A handle that has been taken away to be aborted.
pub(crate) struct PendingAbort<'s> {
    state: &'s CommState,
    handle: Option<OwnedComm>,
}

impl<'s> PendingAbort<'s> {
    /// Also warns the ranks on this host.
    pub(crate) fn new(state: &'s CommState, guard: &mut HandleGuard<'_>) -> Self {
        let (handle, resources) = (state.take_handle(guard, ABORT), &state.params.resources);
        if let (Some(_), Some(file)) = (&handle, &resources.peer_aborts) {
            let kind = match state.progress.is_idle() && !resources.is_shared() {
                true => NoticeKind::Left,
                false => NoticeKind::Aborted,
            };
            let reason = match state.health.get().failure().map(Arc::as_ref) {
                Some(Error::Aborted { by, reason }) if *by == state.rank => reason.clone(),
                cause => cause.map_or_else(String::new, Error::to_string),
            };
            file.post(kind, state.rank, &reason);
        }
        Self { state, handle }
    }

    pub(crate) fn run(self) {
        let Some(handle) = self.handle else { return };
        let _ = cuda::bind(&self.state.context);
        Features::cancel(self.state);
        handle.abort();
    }
}
