//! Aborting a communicator in bounded time.
//!
//! NCCL's abort waits without limit for the other ranks on the host, for other communicators'
//! kernels and for graphs. So a thread of its own makes the call, and is left to finish alone.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::history_file::{self, Messages};
use super::{diagnosis, registry};
use crate::control::FailureKind;
use crate::feature::Features;
use crate::ffi::comm::OwnedComm;
use crate::ffi::cuda;
use crate::ffi::nccl::Status;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::os::mutex::{lock, try_lock};
use crate::os::{exit, helper};
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::health::Teardown;
use crate::types::error::{Error, Result};
use crate::workarounds::Fault;

/// How long a caller waits for an abort, which usually takes half a second.
pub(crate) const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

const ABORT: &str = "abort";

/// Records why the communicator is dead, unless it already is. Its kernels are left running.
pub(crate) fn mark_failed(state: &CommState, cause: &Error) {
    note_failure(state, cause).log();
}

/// As [`mark_failed`], when its buffers may already hold garbage.
#[cold]
pub(crate) fn mark_cancelled(state: &CommState, cause: &Error) {
    let reason = diagnosis::headline(cause);
    (state.channel).fail(FailureKind::Aborted, state.rank, &reason, true);
    mark_failed(state, cause);
}

/// It logs nothing, since that can block on a full pipe.
fn note_failure(state: &CommState, cause: &Error) -> Messages {
    state.progress.end_idling();
    if !is_harmless(state) {
        report(state, cause);
    }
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

/// Whether an abort would cancel nothing. To the other ranks this one then only leaves.
fn is_harmless(state: &CommState) -> bool {
    state.progress.is_idle() && !state.params.resources.is_shared()
}

/// Tells the other ranks, unless they know of an earlier failure.
pub(super) fn report(state: &CommState, cause: &Error) {
    let by = match cause {
        Error::Aborted { by, .. } if *by < state.size => *by,
        _ => state.rank,
    };
    (state.channel).fail(FailureKind::Aborted, by, &diagnosis::headline(cause), false);
}

/// Marks the communicator failed if the channel has, unless it can still be shrunk, or other ranks
/// need its next calls to get out of their launches.
pub(super) fn notice_failure(state: &CommState, operation: &'static str) {
    let Some(failure) = state.channel.failure() else {
        return;
    };
    state.progress.end_idling();
    let goes_on = match failure.kind {
        FailureKind::Died | FailureKind::Revoked => true,
        FailureKind::Mismatch(position) => state.channel.is_before(position),
        FailureKind::Aborted | FailureKind::Followed => false,
    };
    if !goes_on && state.health.get().failure().is_none() {
        mark_failed(state, &diagnosis::of_failure(state, operation, failure));
    }
}

/// Returns `cause`.
pub(crate) fn abort(state: &Arc<CommState>, cause: Error) -> Error {
    abort_all(&[state], cause, ABORT_TIMEOUT)
}

/// As [`abort_unasked`], for a `cause` that goes to the program. It also aborts the communicators whose
/// failure led to that, since their kernels hold these up.
pub(crate) fn abort_all(states: &[&Arc<CommState>], cause: Error, timeout: Duration) -> Error {
    if !states.iter().all(|state| state.process.is_current()) {
        return cause;
    }
    let mut first = registry::all();
    first.retain(|other| {
        states
            .iter()
            .any(|state| state.channel.follows(&other.channel))
    });
    for state in &first {
        notice_failure(state, ABORT);
        state.channel.note_told();
        abort_unasked(&[state], cause.clone(), Duration::ZERO);
    }
    states.iter().for_each(|state| state.channel.note_told());
    abort_unasked(states, cause, timeout)
}

/// A revoke waits for its kernels, which cannot end while they are stuck behind a failed communicator's.
pub(super) fn abort_what_holds_up(state: &CommState) {
    let Some(stalled) = state.progress.stalled_for() else {
        return;
    };
    for other in registry::all() {
        if state.channel.is_stuck_behind(&other.channel, stalled)
            && other.health.get().teardown() == Teardown::NotStarted
            && let Some(failure) = other.channel.failure()
        {
            let cause = diagnosis::of_failure(&other, ABORT, failure);
            abort_unasked(&[&other], cause, Duration::ZERO);
        }
    }
}

/// A mismatch is the error that a program matches on, even if another thread heard of it first.
pub(super) fn revealed(error: Error) -> Error {
    match &error {
        Error::Dead { cause, .. } if matches!(**cause, Error::Mismatch { .. }) => {
            Error::clone(cause)
        }
        _ => error,
    }
}

/// Aborts all at once, since one's abort can wait for another's kernel. Waits for those that this
/// call began, and returns `cause`.
pub(super) fn abort_unasked(states: &[&Arc<CommState>], cause: Error, timeout: Duration) -> Error {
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
    if state.process.is_current() {
        begin_because(state, reason);
        (state.health).wait_for_teardown(Deadline::after(Some(ABORT_TIMEOUT)));
    }
}

pub(super) fn begin_because(state: &Arc<CommState>, reason: &str) {
    let (by, reason) = (state.rank, reason.into());
    note_own_choice(state);
    let messages = note_failure(state, &Error::Aborted { by, reason });
    begin(state, ABORT_TIMEOUT);
    messages.log();
}

/// The thread that launches knows of a cancel only if it is the one that asks for it.
pub(super) fn note_own_choice(state: &CommState) {
    if state.progress.launch.was_last_made_by_this_thread() {
        state.channel.note_told();
    }
}

/// Passes `checked` on. If it reports the communicator's death, its kernels are cancelled first.
#[inline(always)]
pub(crate) fn abort_if_dead(state: &Arc<CommState>, checked: Result<()>) -> Result<()> {
    let Err(error) = checked else { return Ok(()) };
    let is_news = state.process.is_current() && !state.channel.was_told();
    match &error {
        Error::Dead { cause, .. } => drop(abort(state, Error::clone(cause))),
        Error::Revoked { .. } => state.channel.note_told(),
        _ => {}
    }
    Err(if is_news { revealed(error) } else { error })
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
        // In time for the program's next communicator, which would otherwise allocate.
        release_scratch(&own);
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

/// Returns whether nothing uses it any more. A call that holds it can still add a marker.
fn release_scratch(state: &CommState) -> bool {
    let has_ended = |_: &_| state.progress.has_passed(state.progress.placed());
    let scratch = try_lock(&state.host_scratch).filter(has_ended);
    scratch.map(|mut scratch| scratch.release(true)).is_some()
}

/// Keeps the state, and so its markers' streams and its memory, until its kernels have ended. NCCL's
/// abort may return before they have even started, and a borrowed communicator is never aborted.
fn outlive_kernels(state: Arc<CommState>) {
    let backoff = kernel_backoff();
    while !release_scratch(&state) {
        backoff.pause();
        if exit::unless_exiting(|| state.refresh_progress()) != Some(Ok(())) {
            return std::mem::forget(state);
        }
    }
    // A framework may not know yet that its replays were cancelled.
    if state.progress.is_idle() {
        exit::unless_exiting(|| Features::release(&state));
    }
}

/// For cancelled kernels, each of which takes some milliseconds to notice.
fn kernel_backoff() -> Backoff {
    Backoff::sleeping(16, Duration::from_micros(100), Duration::from_millis(100))
}

/// A handle that has been taken away to be aborted.
pub(crate) struct PendingAbort<'s> {
    state: &'s CommState,
    handle: Option<OwnedComm>,
    second: Option<OwnedComm>,
    is_harmless: bool,
}

impl<'s> PendingAbort<'s> {
    pub(crate) fn new(state: &'s CommState, guard: &mut HandleGuard<'_>) -> Self {
        let handle = state.take_handle(guard, ABORT);
        Self {
            state,
            handle,
            second: state.take_second(guard, ABORT),
            is_harmless: is_harmless(state),
        }
    }

    /// Tells first, and cancels second.
    pub(crate) fn run(self) {
        let (state, resources) = (self.state, &self.state.params.resources);
        let (by, reason) = (
            state.rank,
            "NCCL reported a failure while it was closed".into(),
        );
        let cause = (state.health.get().failure())
            .map_or(Error::Aborted { by, reason }, |it| Error::clone(it));
        let reason = diagnosis::headline(&cause);
        if self.is_harmless {
            state.channel.leave(Some(&reason), true);
        } else {
            report(state, &cause);
            // NCCL has one abort flag for all that share resources.
            for other in registry::all() {
                if Arc::ptr_eq(&other.params.resources, resources) && !std::ptr::eq(&*other, state)
                {
                    (other.channel).fail(FailureKind::Aborted, other.rank, &reason, true);
                }
            }
            state.channel.before_cancel();
        }
        if let Some(mut handle) = self.handle {
            let _ = cuda::bind(&state.context);
            Features::cancel(state);
            // Each abort waits for its kernels, which may be queued behind the other's.
            thread::scope(|scope| {
                if let Some(mut other) = self.second {
                    // Before NCCL 2.19 only the launching thread's abort finds a worker's job.
                    if matches!(other.get().async_status(), Ok(Status::InProgress)) {
                        std::mem::swap(&mut handle, &mut other);
                    }
                    let abort = || abort_handle(state, other);
                    drop(thread::Builder::new().spawn_scoped(scope, abort));
                }
                abort_handle(state, handle);
            });
        }
        state.channel.close();
    }
}

/// The other ranks have been told.
pub(super) fn abort_handle(state: &CommState, handle: OwnedComm) {
    let _ = cuda::bind(&state.context);
    let is_running = || state.refresh_progress().is_ok() && state.progress.has_marked_calls();
    match state.workarounds.has(Fault::AbortFreesEarly) && state.progress.has_marked_calls() {
        true => handle.abort_and_free_after(|| {
            let backoff = kernel_backoff();
            while is_running() {
                backoff.pause();
            }
        }),
        false => handle.abort(),
    }
}
