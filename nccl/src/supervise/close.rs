//! Closing a healthy communicator in bounded time.
//!
//! NCCL's destroy waits without limit for the other ranks on the host and for graphs. So a helper
//! thread makes the call, and is left to finish alone if it overruns.

use std::sync::Arc;
use std::time::Duration;

use super::abort::{ABORT_TIMEOUT, PendingAbort, begin_because};
use super::management::tell_idle;
use super::polling::TICK;
use super::wait::Wait;
use crate::feature::Features;
use crate::ffi::comm::OwnedComm;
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
/// How long `Drop` waits for NCCL to free a healthy communicator. It must be short, because ranks
/// that drop two communicators in different orders wait for each other until one gives up.
const DROP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call that had no deadline may still take.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn stop_idling(state: &CommState) {
    if state.progress.may_idle() {
        state.set_timeout(state.timeout().into_iter().chain([IDLE_TIMEOUT]).min());
        state.progress.end_idling();
    }
}

/// Ends a communicator whose last handle is dropped. NCCL's teardown waits for the host's other ranks,
/// so it is left to itself if those wait for a call of this rank's. Its error may be yet to be printed.
pub(crate) fn drop_last_handle(state: &Arc<CommState>) {
    let is_awaited = || state.channel.is_awaited();
    if std::thread::panicking() {
        begin_because(state, "it was dropped during a panic");
        return await_abort(state, is_awaited);
    }
    state.channel.note_dropped();
    match close_unless(state, Some(DROP_TIMEOUT), is_awaited) {
        Ok(()) | Err(Error::Dead { .. }) => {}
        Err(error) => log::warn!("{error}"),
    }
}

/// Lets the queued work finish, then destroys the communicator under its deadline. An unhealthy one
/// is aborted.
pub(crate) fn close(state: &Arc<CommState>) -> Result<()> {
    close_unless(state, None, || false)
}

fn close_unless(
    state: &Arc<CommState>,
    timeout: Option<Duration>,
    gives_up: impl Fn() -> bool,
) -> Result<()> {
    state.require_same_process(CLOSE)?;
    stop_idling(state);
    let has_begun = || state.health.get().teardown() != Teardown::NotStarted;
    let had_begun = has_begun();
    if let Err(error) = Wait::for_calls(state, CLOSE).block() {
        // A wait that began the abort has already waited for it.
        if had_begun || !has_begun() {
            begin_because(state, &error.to_string());
            await_abort(state, gives_up);
        }
        return match error {
            Error::Revoked { .. } => Ok(()),
            _ => Err(error),
        };
    }
    if !(state.health).advance_teardown(Teardown::NotStarted, Teardown::Running) {
        await_abort(state, gives_up);
        return state.require_alive(CLOSE);
    }
    state.channel.leave(Some(LEFT), false);
    let deadline = Deadline::after(timeout.into_iter().chain(state.timeout()).min());
    let own = Arc::clone(state);
    let job = move || {
        let outcome = destroy(&own);
        own.channel.close();
        lock(&own.host_scratch).release(false);
        exit::unless_exiting(|| Features::release(&own));
        (own.health).advance_teardown(Teardown::Running, Teardown::Finished);
        outcome
    };
    let destroyed = helper::run_all(|| deadline.has_passed() || gives_up(), [job])?;
    destroyed.map(drop).ok_or_else(|| state.annotate(Error::Timeout {
        origin: state.origin(CLOSE),
        diagnosis: format!(
            "its work has finished, but after {:.1?} NCCL still waits for the other ranks on this host \
             to close theirs, or for a CUDA graph to be destroyed. It goes on in the background",
            deadline.elapsed()
        ),
    }))
}

/// Its time counts from the abort's start, so that aborts which began together are awaited only once.
fn await_abort(state: &CommState, gives_up: impl Fn() -> bool) {
    let deadline = Deadline::after(Some(
        ABORT_TIMEOUT.saturating_sub(state.health.teardown_time()),
    ));
    let is_running = || state.health.get().teardown() == Teardown::Running;
    while is_running() && !deadline.has_passed() && !gives_up() {
        state.health.wait_for_teardown(deadline.within(TICK));
    }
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
    let handles = [
        state.take_second(&mut guard, CLOSE),
        state.take_handle(&mut guard, CLOSE),
    ];
    drop(guard);
    Features::cancel(state);
    let [second, first] = handles.map(|handle| handle.map_or(Ok(()), OwnedComm::destroy));
    first.and(second)
}
