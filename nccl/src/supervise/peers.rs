//! Waiting for the peers of a first message outside NCCL, where an abort and the deadline reach.

use std::sync::Arc;
use std::time::Duration;

use super::wait::check_health;
use super::{diagnosis, polling};
use crate::os::backoff::Backoff;
use crate::state::comm_state::CommState;
use crate::types::error::Result;

const ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

/// Returns once NCCL can connect for all of `states`, which have begun connecting. It aborts nothing.
pub(crate) fn await_peers(
    states: &[&Arc<CommState>],
    operation: &'static str,
    is_counted: bool,
) -> Result<()> {
    (states.iter()).for_each(|state| state.progress.launch.set_awaits_peers(true));
    let backoff = Backoff::sleeping(8, Duration::from_micros(100), Duration::from_millis(100));
    let mut waiting = Vec::from_iter(states.iter().map(|state| (state, None)));
    while let Some((state, round)) = waiting.last_mut() {
        // The ranks are asked once more after a failure, since a peer that has entered needs this one.
        let health = states.iter().try_for_each(|state| check(state, operation));
        if state.channel.may_connect(round, is_counted, ANSWER_TIMEOUT) == Some(true) {
            waiting.pop();
        } else {
            health?;
            backoff.pause();
        }
    }
    for state in states {
        state.channel.enter_connecting();
        state.progress.restart_clock();
        state.progress.launch.set_awaits_peers(false);
    }
    Ok(())
}

fn check(state: &CommState, operation: &'static str) -> Result<()> {
    // An error here surfaces in the launch or the next wait.
    let _ = polling::refresh(state);
    diagnosis::check_stall(state, state.progress.stalled_for(), false);
    check_health(state, operation)?;
    match state.is_overdue() {
        true => Err(diagnosis::timeout(state, operation)),
        false => Ok(()),
    }
}
