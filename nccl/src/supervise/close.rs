//! Closing a healthy communicator in bounded time.
//!
//! NCCL's destroy waits without limit for the other ranks on the host and for graphs. So a helper
//! thread makes the call, and is left to finish alone if it overruns.

use std::sync::Arc;
use std::time::Duration;

use super::abort::{ABORT_TIMEOUT, PendingAbort, abort_because};
use super::management::tell_idle;
use super::wait::Wait;
use crate::feature::Features;
use crate::ffi::nccl::Status;
use crate::os::deadline::Deadline;
use crate::os::mutex::lock;
use crate::os::{exit, helper};
use crate::state::comm_state::CommState;
use crate::state::health::Teardown;
use crate::types::error::{Error, Result};

const CLOSE: &str = "close";

const LEFT: &str = "it left, by dropping or closing its `Comm`, without making a call that this rank waits \
    for. See why that rank returned early";
/// How long a call that had no deadline may still take.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn stop_idling(state: &CommState) {
    if state.progress.may_idle() {
        state.set_timeout(state.timeout().into_iter().chain([IDLE_TIMEOUT]).min());
        state.progress.end_idling();
    }
}

/// Lets the queued work finish, then destroys the communicator, waiting for that no longer than
/// `timeout` or the deadline. An unhealthy one is aborted.
pub(crate) fn close(state: &Arc<CommState>, timeout: Option<Duration>) -> Result<()> {
    state.require_same_process(CLOSE)?;
    stop_idling(state);
    let has_begun = || state.health.get().teardown() != Teardown::NotStarted;
    let had_begun = has_begun();
    if let Err(error) = Wait::for_calls(state, CLOSE).block() {
        // A wait that began the abort has already waited for it.
        if had_begun || !has_begun() {
            abort_because(state, &error.to_string());
        }
        return match error {
            Error::Revoked { .. } => Ok(()),
            _ => Err(error),
        };
    }
    if !(state.health).advance_teardown(Teardown::NotStarted, Teardown::Running) {
        (state.health).wait_for_teardown(Deadline::after(Some(ABORT_TIMEOUT)));
        return state.require_alive(CLOSE);
    }
    state.channel.leave(Some(LEFT), false);
    let timeout = timeout.into_iter().chain(state.timeout()).min();
    let own = Arc::clone(state);
    let destroyed = helper::run(Deadline::after(timeout), move || {
        let outcome = destroy(&own);
        own.channel.close();
        lock(&own.host_scratch).release(false);
        exit::unless_exiting(|| Features::release(&own));
        (own.health).advance_teardown(Teardown::Running, Teardown::Finished);
        outcome
    })?;
    destroyed.ok_or_else(|| state.annotate(Error::Timeout {
        origin: state.origin(CLOSE),
        diagnosis: format!(
            "its work has finished, but after {:?} NCCL still waits for the other ranks on this host \
             to close theirs, or for a CUDA graph to be destroyed. It goes on in the background",
            timeout.unwrap_or_default()
        ),
    }))
}

fn destroy(state: &CommState) -> Result<()> {
    let _ = state.bind(CLOSE);
    let mut guard = state.wait_for_handle();
    if state.params.is_borrowed || state.unguarded_handle().is_null() {
        state.take_handle(&mut guard, CLOSE);
        return state.require_alive(CLOSE);
    }
    tell_idle(state, &mut guard, CLOSE);
    let status =
        (state.require_alive(CLOSE)).and_then(|()| state.handle(&guard, CLOSE)?.async_status());
    if !matches!(status, Ok(Status::Done)) {
        let pending = PendingAbort::new(state, &mut guard);
        drop(guard);
        pending.run();
        return status.map(drop);
    }
    let handle = state.take_handle(&mut guard, CLOSE);
    drop(guard);
    Features::cancel(state);
    handle.map_or(Ok(()), |handle| handle.destroy())
}
