//! Asking the driver for progress without being blocked by it.
//!
//! A driver call that waits for a stuck kernel, as a free does, can hold up other threads' queries.
//! So each communicator has a thread that asks in place of those that must keep a deadline.

use std::sync::mpsc;
use std::time::Duration;

use crate::ffi::cuda::DriverResult;
use crate::state::comm_state::CommState;

pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Takes note of the markers that have fired, unless the driver is blocked.
pub(crate) fn refresh(state: &CommState) -> DriverResult<()> {
    match state.poll_requests.get() {
        Some(requests) if state.progress.may_be_blocked() => {
            let (sender, answer) = mpsc::channel();
            drop(requests.try_send(Some(sender)));
            answer.recv_timeout(TICK).unwrap_or(Ok(()))
        }
        _ => state.refresh_progress(),
    }
}
