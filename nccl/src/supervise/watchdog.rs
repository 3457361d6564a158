//! Catching a program that is stuck where no wait of ours can time out.

use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::abort::{self, abort_unasked};
use super::registry::{self, REACTION_TIME};
use super::{diagnosis, history_file, scope};
use crate::control::FailureKind;
use crate::os::{exit, helper};
use crate::state::comm_state::CommState;
use crate::state::health::Teardown;
use crate::state::settings::Watchdog;
use crate::types::error::Error;

/// What `timeout(1)` exits with.
const EXIT_STATUS: i32 = 124;

/// How long after the deadline the watchdog acts, so that a wait of ours gets there first.
fn grace(timeout: Duration) -> Duration {
    (timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(5))
}

/// Acts on those of `all` that are stuck, unless they are `known` to be, and returns them.
pub(super) fn watch(all: &[Arc<CommState>], known: &[Weak<CommState>]) -> Vec<Weak<CommState>> {
    let is_watched = |state: &&Arc<CommState>| state.params.settings.watchdog != Watchdog::Off;
    let stuck = Vec::from_iter(
        all.iter()
            .filter(is_watched)
            .filter(|state| is_stuck(state)),
    );
    for state in &stuck {
        if !(known.iter()).any(|known| known.as_ptr() == Arc::as_ptr(state)) {
            act(state);
        }
    }
    stuck.into_iter().map(Arc::downgrade).collect()
}

/// Why a launch that is blocked will never return, unless some thread is dealing with that.
fn hopeless(state: &CommState) -> Option<Error> {
    let stalled = state.progress.stalled_for();
    diagnosis::check_stall(state, stalled, false);
    let is_unheard = state.health.get().teardown() == Teardown::NotStarted;
    let failure = (state.channel.failure()).filter(|it| {
        it.kind != FailureKind::Revoked && is_unheard && stalled >= Some(REACTION_TIME)
    })?;
    Some(diagnosis::of_failure(state, "the watchdog", failure))
}

fn is_stuck(state: &CommState) -> bool {
    let progress = &state.progress;
    let is_running = state.health.get().teardown() == Teardown::NotStarted;
    let has_work = progress.launch.holds_the_program() || progress.has_marked_calls() && is_running;
    let is_late = |timeout| progress.late_for() >= Some(timeout + grace(timeout));
    let is_hopeless = || progress.launch.holds_the_program() && hopeless(state).is_some();
    has_work
        && (state.timeout().is_some_and(is_late) || is_hopeless())
        && !registry::is_watchdog_paused()
}

fn act(state: &Arc<CommState>) {
    let error = match hopeless(state) {
        Some(error) => state.annotate(error),
        None => diagnosis::timeout(state, "the watchdog"),
    };
    let action = state.params.settings.watchdog;
    let place = if state.progress.launch.holds_the_program() {
        "is blocked inside an NCCL launch"
    } else {
        "is not in a wait that could return this error"
    };
    let consequence = match action {
        Watchdog::Exit => "the process ends now",
        Watchdog::Abort => "the communicator is aborted, and its buffers hold garbage",
        Watchdog::Report | Watchdog::Off => "it stays stuck",
    };
    let earlier = (state.health.get().failure())
        .filter(|_| matches!(error, Error::Timeout { .. }))
        .map_or_else(String::new, |cause| format!("\n  earlier: {cause}"));
    let first = scope::first_failure().map_or_else(String::new, |text| format!("\n  {text}"));
    let message =
        format!("nccl: {error}{earlier}{first}\n  The program {place}, so {consequence}.\n");
    // The stuck thread may hold the lock of the logger, stderr may be a full pipe, and a disk may hang.
    let (own, again) = (Arc::clone(state), Arc::clone(state));
    let last_words = (action == Watchdog::Exit).then(|| error.clone());
    helper::attempt(REACTION_TIME, move || {
        last_words.inspect(|error| abort::report(&own, error));
        report(&own, &message)
    });
    match action {
        Watchdog::Exit => {
            // Flushing can block.
            helper::attempt(REACTION_TIME, exit::leave_if_exiting);
            exit::immediately(EXIT_STATUS)
        }
        Watchdog::Abort => helper::attempt(REACTION_TIME, move || {
            _ = abort_unasked(&[&again], error, Duration::ZERO)
        }),
        Watchdog::Report | Watchdog::Off => {}
    }
}

fn report(state: &CommState, message: &str) {
    let saved = history_file::save_all(state, message);
    // A descriptor of its own, because `eprintln!` takes a lock and can be captured.
    if let Ok(stderr) = std::io::stderr().as_fd().try_clone_to_owned() {
        let _ = std::fs::File::from(stderr).write_all(message.as_bytes());
    }
    log::error!("{}", message.trim_end());
    saved.log();
    log::logger().flush();
}
