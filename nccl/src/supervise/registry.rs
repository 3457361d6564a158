//! The process's communicators, and whether the program is dealing with a failure of one.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::os::deadline::Deadline;
use crate::os::exit;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;

/// How long the watchdog leaves alone a program that has been handed an error.
pub(super) const REACTION_TIME: Duration = Duration::from_secs(1);

static ALL: Mutex<Vec<Weak<CommState>>> = Mutex::new(Vec::new());
static PAUSED_UNTIL: Mutex<Option<Deadline>> = Mutex::new(None);

pub(crate) fn add(state: &Arc<CommState>) {
    let mut all = lock(&ALL);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(state));
    exit::skip_handlers_if(|| {
        self::all()
            .iter()
            .any(|state| state.progress.launch.is_under_way())
    });
}

pub(super) fn all() -> Vec<Arc<CommState>> {
    lock(&ALL).iter().filter_map(Weak::upgrade).collect()
}

/// Whether a thread of the program's is in a launch, on any communicator.
pub(crate) fn is_program_launching() -> bool {
    (all().iter()).any(|state| state.progress.launch.holds_the_program())
}

/// The program will be handed an error within `delay`.
pub(super) fn pause_watchdog(delay: Duration) {
    let mut until = lock(&PAUSED_UNTIL);
    let left = until.and_then(Deadline::left);
    *until = Some(Deadline::after(left.max(Some(delay + REACTION_TIME))));
}

pub(super) fn is_watchdog_paused() -> bool {
    lock(&PAUSED_UNTIL).is_some_and(|until| !until.has_passed())
}
