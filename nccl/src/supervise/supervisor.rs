//! The process's one thread that never calls the driver, and so can always act.

use std::time::Duration;

use once_cell::sync::OnceCell;

use super::history_file::save_healthy;
use super::polling::TICK;
use super::{awaited, registry, watchdog};
use crate::os::deadline::Deadline;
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
    let mut stuck = Vec::new();
    loop {
        std::thread::sleep(TICK);
        signals::serve(save_histories);
        let all = registry::all();
        // The thread that wakes futures may be held up in the driver, or have ended.
        for state in &all {
            let may_have_ended =
                |marker| state.progress.has_passed(marker) || may_have_failed(state);
            awaited::wake_while(&state.awaited, may_have_ended);
        }
        stuck = watchdog::watch(&all, &stuck);
    }
}

fn may_have_failed(state: &CommState) -> bool {
    let notices = state.params.resources.peer_aborts.as_ref();
    !state.health.is_ready()
        || state.is_overdue()
        || notices.is_some_and(|file| file.worst().is_some())
}

fn save_histories(signal: &'static str) {
    let save = move || {
        let is_wanted = |state: &CommState| state.params.settings.history_on_signal;
        let save = || save_healthy(&format!("the process got {signal}"), is_wanted);
        exit::unless_exiting(save).unwrap_or_default().log();
        Ok(())
    };
    drop(helper::run(Deadline::after(Some(SIGNAL_TIMEOUT)), save));
}
