//! NCCL calls that may block on the peers, made on a helper thread under the deadline.

use std::sync::Arc;

use super::abort::{ABORT_TIMEOUT, PendingAbort, abort, abort_all, notice_peer_abort};
use super::diagnosis;
use super::locking::lock_handle;
use crate::feature::Features;
use crate::os::deadline::Deadline;
use crate::os::helper;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::peer_aborts::NoticeKind;
use crate::types::error::{Error, Result};

/// Runs `job`. If one of `states` dies or passes its deadline first, all are aborted and the job is
/// left behind.
pub(crate) fn on_helper<T: Send + 'static>(
    states: &[&Arc<CommState>],
    operation: &'static str,
    has_deadline: bool,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let timeouts = states.iter().filter_map(|state| state.timeout());
    let deadline = Deadline::after(timeouts.min().filter(|_| has_deadline));
    let failure = || {
        states.iter().find_map(|state| {
            notice_peer_abort(state);
            state
                .health
                .get()
                .failure()
                .map(|cause| Error::clone(cause))
        })
    };
    let give_up = || deadline.has_passed() || failure().is_some();
    if let Some(mut values) = helper::run_all(give_up, [job])? {
        return Ok(values.remove(0));
    }
    let cause = failure().unwrap_or_else(|| diagnosis::timeout(states[0], operation));
    Err(abort_all(states, cause, ABORT_TIMEOUT))
}

/// Runs `work` with the context bound and the handle locked. A failure inside NCCL aborts.
///
/// NCCL's workers write some results late, so `work` must not return before [`await_worker`] has.
pub(crate) fn manage<T: Send + 'static>(
    state: &Arc<CommState>,
    operation: &'static str,
    work: impl FnOnce(&Arc<CommState>, &mut HandleGuard<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    state.require_alive(operation)?;
    let own = Arc::clone(state);
    let outcome = on_helper(&[state], operation, true, move || {
        own.bind(operation)?;
        let mut guard = lock_handle(&own, operation)?;
        own.require_alive(operation)?;
        work(&own, &mut guard)
    });
    outcome.map_err(|error| match error {
        Error::Nccl { .. } => abort(state, error),
        _ => error,
    })
}

/// Waits for NCCL's worker. If the communicator dies first, aborting it ends the worker.
pub(crate) fn await_worker(
    state: &CommState,
    guard: &mut HandleGuard<'_>,
    operation: &'static str,
) -> Result<()> {
    let is_alive = || match state.params.is_borrowed {
        true => Ok(()),
        false => state.require_alive(operation),
    };
    let outcome = state.handle(guard, operation)?.await_worker(is_alive);
    if let Err(Error::Dead { .. }) = outcome {
        PendingAbort::new(state, guard).run();
    }
    outcome
}

pub(crate) fn revoke(state: &Arc<CommState>) -> Result<()> {
    const REVOKE: &str = "revoke";
    state.caller(REVOKE).require("ncclCommRevoke")?;
    mark_revoked(state, REVOKE)?;
    manage(state, REVOKE, |state, guard| {
        let handle = state.handle(guard, REVOKE)?;
        if !state.health.revoke_in_nccl() {
            return state.require_alive(REVOKE);
        }
        Features::cancel(state);
        handle.revoke()?;
        await_worker(state, guard, REVOKE)
    })
}

/// Tells this host's waits to distrust their kernels, which must come before any is cancelled.
pub(crate) fn mark_revoked(state: &CommState, operation: &'static str) -> Result<()> {
    state.require_alive(operation)?;
    require_sole_use(state, operation)?;
    if state.health.revoke(state.rank)
        && let Some(file) = &state.params.resources.peer_aborts
    {
        file.post(NoticeKind::Revoked, state.rank, "");
    }
    // The stuck work is being dealt with.
    state.progress.restart_clock();
    Ok(())
}

/// Refuses `operation` where it would disturb a communicator's other users.
pub(crate) fn require_sole_use(state: &CommState, operation: &'static str) -> Result<()> {
    let problem = if state.params.is_borrowed {
        "the communicator is borrowed, so this is for its owner to do"
    } else if state.params.resources.is_shared() {
        "the communicator shares its resources with another. Close that first, or turn \
         `split_share` and `shrink_share` off"
    } else {
        return Ok(());
    };
    Err(state.origin(operation).invalid(problem))
}

/// The communicator's work must have finished.
pub(crate) fn tell_idle(state: &CommState, guard: &mut HandleGuard<'_>, operation: &'static str) {
    (Features::of(state).iter().rev())
        .for_each(|feature| feature.when_idle(state, guard, operation));
}
