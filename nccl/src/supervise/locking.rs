//! Taking a lock whose holder may be stuck.

use std::sync::Arc;
use std::time::Duration;

use super::abort::abort_all;
use super::{diagnosis, polling};
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::types::error::Result;

/// A lock that is only busy comes sooner, so until then the driver is not asked about progress.
const BUSY: Duration = Duration::from_millis(2);

/// Repeats `try_lock` until it succeeds, or the communicator is dead or overdue. That starts its
/// abort, but does not wait for it, since the caller may hold what the abort needs.
///
/// A call that `has_deadline` keeps it, though the holder may have none.
pub(crate) fn with_deadline<G>(
    state: &Arc<CommState>,
    operation: &'static str,
    has_deadline: bool,
    mut try_lock: impl FnMut() -> Option<G>,
) -> Result<G> {
    let (backoff, mut stalled) = (Backoff::spinning(), None::<(u64, Deadline)>);
    loop {
        if let Some(guard) = try_lock() {
            return Ok(guard);
        }
        backoff.pause();
        if backoff.waited() > BUSY {
            let failed = |error| abort_all(&[state], error, Duration::ZERO);
            require_progress(state, operation).map_err(failed)?;
            let passed = state.progress.passed();
            stalled.take_if(|(before, _)| *before != passed);
            let (_, deadline) =
                stalled.get_or_insert_with(|| (passed, Deadline::after(state.timeout())));
            if has_deadline && deadline.has_passed() {
                return Err(failed(diagnosis::timeout_behind_another(state, operation)));
            }
        }
    }
}

pub(crate) fn lock_handle<'s>(
    state: &'s Arc<CommState>,
    operation: &'static str,
    has_deadline: bool,
) -> Result<HandleGuard<'s>> {
    with_deadline(state, operation, has_deadline, || state.try_lock_handle())
}

/// Fails once the communicator is dead, or its work has stood still for the whole deadline.
pub(crate) fn require_progress(state: &CommState, operation: &'static str) -> Result<()> {
    state.require_alive(operation)?;
    // An error here surfaces in the launch or the next wait.
    let _ = polling::refresh(state);
    if state.is_overdue() {
        return Err(diagnosis::timeout(state, operation));
    }
    Ok(())
}
