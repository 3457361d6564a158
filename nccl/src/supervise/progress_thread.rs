//! The thread that asks the driver for a communicator's progress, and wakes its futures.
//!
//! It polls, because a host callback would never run behind a dead peer. It only wakes: if a
//! forgotten future could abort, a plain CUDA wait would get garbage that nobody hears of.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::abort::{abort_all, notice_peer_abort};
use super::awaited;
use super::polling::TICK;
use super::wait::Wait;
use crate::os::{exit, helper};
use crate::state::comm_state::{CommState, PollRequest};
use crate::state::health::Teardown;
use crate::state::settings::Watchdog;
use crate::types::error::Result;

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

pub(crate) fn start(state: &Arc<CommState>) -> Result<()> {
    // Once the thread is blocked this fills, and nobody waits for it any more.
    let (sender, requests) = mpsc::sync_channel(4);
    state.poll_requests.get_or_init(|| sender);
    let own = Arc::downgrade(state);
    helper::spawn("nccl-progress", move || poll(&own, &requests)).map(drop)
}

fn poll(state: &Weak<CommState>, requests: &Receiver<PollRequest>) {
    let (mut pause, mut awaited_since) = (TICK, Instant::now());
    loop {
        let request = requests.recv_timeout(pause);
        let Some(state) = state.upgrade() else { return };
        if state.health.get().teardown() != Teardown::NotStarted {
            return awaited::wake_while(&state.awaited, |_| true);
        }
        let refreshed = exit::unless_exiting(|| state.refresh_progress()).unwrap_or(Ok(()));
        // This starts the clock that `may_be_blocked` reads.
        state.progress.stalled_for();
        match request {
            Ok(Some(answer)) => drop(answer.send(refreshed)),
            Ok(None) => awaited_since = Instant::now(),
            // Only while nobody waits, since a wait has its own error to give.
            Err(_) if pause < TICK || state.params.settings.watchdog == Watchdog::Off => {}
            Err(_) => {
                if let Err(error) = refreshed {
                    // The GPU has faulted, so nothing is stuck and the program's next call will say so.
                    let cause = state.origin("watching progress").cuda(error);
                    abort_all(&[&state], cause, Duration::ZERO);
                }
                notice_peer_abort(&state);
            }
        }
        awaited::wake_while(&state.awaited, |marker| {
            let mut wait = Wait::for_calls(&state, "completion");
            wait.marker = marker;
            !matches!(wait.judge(refreshed), Ok(false))
        });
        pause = match awaited::first(&state.awaited) {
            Some(_) => (awaited_since.elapsed() / 50).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            None => TICK,
        };
    }
}
