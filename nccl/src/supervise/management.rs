//! NCCL calls that may block on the peers, made on a helper thread under the deadline.

use std::sync::Arc;

use super::abort::{
    ABORT_TIMEOUT, PendingAbort, abort, abort_all, abort_handle, abort_what_holds_up, mark_failed,
    note_own_choice, notice_failure,
};
use super::diagnosis;
use super::locking::lock_handle;
use crate::control::{FailureKind, Need};
use crate::feature::Features;
use crate::ffi::comm::OwnedComm;
use crate::ffi::nccl::Status;
use crate::os::deadline::Deadline;
use crate::os::helper;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::health::Health;
use crate::state::target::StreamTarget;
use crate::types::error::{Error, Result};

/// What a helper thread does, and how long to wait for it.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub operation: &'static str,
    has_deadline: bool,
    needs_all_ranks: bool,
}

impl Step {
    pub(crate) fn new(operation: &'static str) -> Self {
        Self {
            operation,
            has_deadline: true,
            needs_all_ranks: false,
        }
    }

    /// With the deadline of that handle.
    pub(crate) fn of(target: &StreamTarget, operation: &'static str) -> Self {
        Self {
            has_deadline: target.has_deadline,
            ..Self::new(operation)
        }
    }

    /// It launches nothing, but waits in NCCL for every rank.
    pub(crate) fn on_all_ranks(self) -> Self {
        Self {
            needs_all_ranks: true,
            ..self
        }
    }
}

/// Runs `job`. If one of `states` dies or passes its deadline first, all are aborted and the job is
/// left behind.
pub(crate) fn on_helper<T: Send + 'static>(
    states: &[&Arc<CommState>],
    step: Step,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let Step {
        operation,
        has_deadline,
        needs_all_ranks,
    } = step;
    let timeouts = states.iter().filter_map(|state| state.timeout());
    let deadline = Deadline::after(timeouts.min().filter(|_| has_deadline));
    let failure = || {
        states.iter().find_map(|state| {
            match needs_all_ranks {
                true => state
                    .channel
                    .check_stall(deadline.elapsed(), false, |_| Need::Uncounted),
                false => diagnosis::check_stall(state, state.progress.stalled_for(), false),
            }
            notice_failure(state, operation);
            let health = state.health.get();
            if matches!(health, Health::Revoked { .. }) {
                abort_what_holds_up(state);
            }
            // A shrink or a revoke goes on without the dead.
            let is_launching =
                state.progress.launch.is_under_way() && matches!(health, Health::Ready);
            let died = state
                .channel
                .failure()
                .filter(|it| it.kind == FailureKind::Died && (needs_all_ranks || is_launching));
            (health.failure().map(|cause| Error::clone(cause)))
                .or_else(|| Some(diagnosis::of_failure(state, operation, died?)))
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
    step: Step,
    work: impl FnOnce(&Arc<CommState>, &mut HandleGuard<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (operation, own) = (step.operation, Arc::clone(state));
    state.require_alive(operation)?;
    let outcome = on_helper(&[state], step, move || {
        own.bind(operation)?;
        let mut guard = lock_handle(&own, operation, false)?;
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

/// Waits for a call that has `started` to make a child of `state`.
///
/// If that fails, NCCL's parent keeps pointing into the child and its abort writes there. So it is
/// aborted here, before the child can be.
pub(crate) fn await_child(
    state: &CommState,
    guard: &mut HandleGuard<'_>,
    operation: &'static str,
    started: Result<Status>,
) -> Result<Status> {
    let outcome = started.and_then(|_| await_worker(state, guard, operation));
    if let Err(error @ Error::Nccl { .. }) = &outcome {
        mark_failed(state, error);
        PendingAbort::new(state, guard).run();
    }
    outcome.map(|()| Status::Done)
}

pub(crate) fn revoke(state: &Arc<CommState>) -> Result<()> {
    const REVOKE: &str = "revoke";
    state.caller(REVOKE).require("ncclCommRevoke")?;
    mark_revoked(state, REVOKE)?;
    manage(state, Step::new(REVOKE), |state, guard| {
        if !state.health.revoke_in_nccl() {
            return state.require_alive(REVOKE);
        }
        begin_revoke(state, guard);
        state.handle(guard, REVOKE)?.revoke()?;
        await_worker(state, guard, REVOKE)
    })
}

/// Cancels all that NCCL's revoke would not. The communicator is [marked](mark_revoked).
pub(crate) fn begin_revoke(state: &Arc<CommState>, guard: &mut HandleGuard<'_>) {
    state.channel.before_cancel();
    Features::cancel(state);
    end_second(state, guard, abort_handle);
}

/// Leaves it to a thread of its own, since NCCL may wait for ranks that the caller must not wait for.
pub(crate) fn end_second(
    state: &Arc<CommState>,
    guard: &mut HandleGuard<'_>,
    end: fn(&CommState, OwnedComm),
) {
    if let Some(second) = state.take_second(guard, "close") {
        let own = Arc::clone(state);
        if let Err(error) = helper::spawn("nccl-abort", move || end(&own, second)) {
            log::error!("rank {} keeps its second communicator: {error}", state.rank);
        }
    }
}

/// Tells all ranks' waits to distrust their kernels, which must come before any is cancelled.
pub(crate) fn mark_revoked(state: &CommState, operation: &'static str) -> Result<()> {
    state.require_alive(operation)?;
    require_sole_use(state, operation)?;
    state.health.revoke(state.rank);
    note_own_choice(state);
    (state.channel).fail(
        FailureKind::Revoked,
        state.rank,
        "the program revoked it",
        false,
    );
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
