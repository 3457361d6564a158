//! The process's one thread that never calls the driver, and so can always act.

use std::sync::Arc;
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::history_file::save_healthy;
use super::polling::TICK;
use super::{awaited, registry, watchdog};
use crate::os::{exit, helper, signals};
use crate::state::comm_state::CommState;
use crate::state::settings::{Settings, Watchdog};
use crate::types::error::Result;

/// How long a slow disk may put a signal off.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts the thread if `settings` need it.
pub(crate) fn start_for(settings: &Settings) -> Result<()> {
    if settings.history_on_signal && settings.history_dir.is_some() {
        start().map(|()| signals::catch())?;
    }
    if settings.watchdog != Watchdog::Off {
        start()?;
    }
    Ok(())
}

pub(super) fn start() -> Result<()> {
    static STARTED: OnceCell<()> = OnceCell::new();
    (STARTED.get_or_try_init(|| helper::spawn("nccl-supervisor", supervise).map(drop))).copied()
}

fn supervise() {
    let mut stalls = Vec::new();
    loop {
        std::thread::sleep(TICK);
        signals::serve(save_histories);
        let all = registry::all();
        all.iter().for_each(wake_futures);
        stalls = watchdog::watch(&all, &stalls);
    }
}

/// The thread that wakes them may be held up in the driver, or have ended.
fn wake_futures(state: &Arc<CommState>) {
    let may_have_ended = |state: &CommState, marker| {
        state.progress.has_passed(marker)
            || !state.health.is_ready()
            || state.is_overdue()
            || state.channel.failure().is_some()
    };
    if awaited::first(&state.awaited).is_some_and(|(marker, _)| may_have_ended(state, marker)) {
        // A waker is the program's code, which may block.
        let state = Arc::clone(state);
        let wake =
            move || awaited::wake_while(&state.awaited, |marker, _| may_have_ended(&state, marker));
        drop(helper::spawn("nccl-helper", wake));
    }
}

fn save_histories(signal: &'static str) {
    helper::attempt(SIGNAL_TIMEOUT, move || {
        let is_wanted = |state: &CommState| state.params.settings.history_on_signal;
        let save = || save_healthy(&format!("the process got {signal}"), is_wanted);
        exit::unless_exiting(save).unwrap_or_default().log();
    });
}
