//! The thread that asks the driver for a communicator's progress, and wakes its futures.
//!
//! It polls, because a host callback would never run behind a dead peer. It only wakes: if a
//! forgotten future could abort, a plain CUDA wait would get garbage that nobody hears of.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::abort::{abort_unasked, notice_failure};
use super::polling::TICK;
use super::wait::Wait;
use super::{awaited, diagnosis};
use crate::control::Unfinished;
use crate::ffi::cuda::DriverResult;
use crate::os::{exit, helper};
use crate::state::comm_state::{CommState, PollRequest};
use crate::state::health::Teardown;
use crate::state::settings::Watchdog;
use crate::types::error::Result;

const WATCHING: &str = "watching progress";
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

pub(crate) fn start(state: &Arc<CommState>) -> Result<()> {
    // Once the thread is blocked this fills, and nobody waits for it any more.
    let (sender, requests) = mpsc::sync_channel(4);
    state.poll_requests.get_or_init(|| sender.clone());
    (state.channel).on_look_wanted(move || drop(sender.try_send(None)));
    let own = Arc::downgrade(state);
    helper::spawn("nccl-progress", move || poll(&own, &requests)).map(drop)
}

/// Takes note of the markers that have fired, and tells the channel.
fn look(state: &CommState) -> DriverResult<()> {
    let mut refreshed = Ok(());
    state.channel.look(|is_thorough| {
        exit::unless_exiting(|| {
            refreshed = state.refresh_progress();
            // After a fault of the GPU, nothing is known to be still running.
            let is_overtaken = is_thorough && state.progress.is_overtaken() != Ok(false);
            Unfinished {
                is_overtaken,
                ..state.progress.unfinished()
            }
        })
    });
    refreshed
}

fn poll(state: &Weak<CommState>, requests: &Receiver<PollRequest>) {
    let (mut pause, mut awaited_since) = (TICK, Instant::now());
    loop {
        let request = requests.recv_timeout(pause);
        let Some(state) = state.upgrade() else { return };
        let teardown = state.health.get().teardown();
        let refreshed = look(&state);
        if teardown != Teardown::NotStarted {
            awaited::wake_while(&state.awaited, |_, _| true);
            match teardown {
                Teardown::Finished => return,
                // Other communicators still ask whether its kernels have ended.
                _ => continue,
            }
        }
        // This also starts the clock that `may_be_blocked` reads.
        diagnosis::check_stall(&state, state.progress.stalled_for(), false);
        match request {
            Ok(Some(answer)) => drop(answer.send(refreshed)),
            Ok(None) => awaited_since = Instant::now(),
            // Only while nobody waits, since a wait has its own error to give.
            Err(_) if pause < TICK || state.params.settings.watchdog == Watchdog::Off => {}
            Err(_) => {
                if let Err(error) = refreshed {
                    // The GPU has faulted, so nothing is stuck and the program's next call will say so.
                    let cause = state.origin(WATCHING).cuda(error);
                    abort_unasked(&[&state], cause, Duration::ZERO);
                }
                notice_failure(&state, WATCHING);
            }
        }
        awaited::wake_while(&state.awaited, |marker, confirmation| {
            Wait::may_have_ended(&state, marker, confirmation, refreshed)
        });
        pause = match awaited::first(&state.awaited) {
            Some(_) => (awaited_since.elapsed() / 50).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            None => TICK,
        };
    }
}
