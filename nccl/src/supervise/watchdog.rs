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

/// How long a launch may take to connect once its calls are known to differ.
const CONNECT_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stall {
    /// Ranks launch even calls that differ, so NCCL may still connect them and return.
    Connecting,
    Stuck,
}

type Stalls = Vec<(Weak<CommState>, Stall)>;

/// Acts on the stalls of `all` that are not yet `known`, and returns them all.
pub(super) fn watch(all: &[Arc<CommState>], known: &Stalls) -> Stalls {
    let is_watched = |state: &&Arc<CommState>| state.params.settings.watchdog != Watchdog::Off;
    let watched = all.iter().filter(is_watched);
    let stalls = Vec::from_iter(watched.filter_map(|state| Some((state, stall_of(state)?))));
    for &(state, stall) in &stalls {
        if !(known.iter()).any(|it| it.0.as_ptr() == Arc::as_ptr(state) && it.1 == stall) {
            act(state, stall);
        }
    }
    (stalls.into_iter())
        .map(|(state, stall)| (Arc::downgrade(state), stall))
        .collect()
}

/// The failure that a blocked launch cannot hear of, unless some thread is dealing with that.
fn unheard(state: &CommState) -> Option<(Error, Stall)> {
    let stalled = state.progress.stalled_for();
    diagnosis::check_stall(state, stalled, false);
    let is_unheard = state.health.get().teardown() == Teardown::NotStarted;
    let failure = (state.channel.failure()).filter(|it| {
        it.kind != FailureKind::Revoked && is_unheard && stalled >= Some(REACTION_TIME)
    })?;
    let stall = match failure.kind {
        FailureKind::Mismatch(_) if stalled < Some(CONNECT_TIME) => Stall::Connecting,
        _ => Stall::Stuck,
    };
    Some((diagnosis::of_failure(state, "the watchdog", failure), stall))
}

fn stall_of(state: &CommState) -> Option<Stall> {
    let progress = &state.progress;
    let is_running = state.health.get().teardown() == Teardown::NotStarted;
    let has_work = progress.launch.holds_the_program() || progress.has_marked_calls() && is_running;
    let is_late = |timeout| progress.late_for() >= Some(timeout + grace(timeout));
    let stall = if has_work && state.timeout().is_some_and(is_late) {
        Stall::Stuck
    } else if progress.launch.holds_the_program() {
        unheard(state)?.1
    } else {
        return None;
    };
    (!registry::is_watchdog_paused()).then_some(stall)
}

fn act(state: &Arc<CommState>, stall: Stall) {
    let error = match unheard(state) {
        Some((error, _)) => state.annotate(error),
        // The launch has returned meanwhile.
        None if stall == Stall::Connecting => return,
        None => diagnosis::timeout(state, "the watchdog"),
    };
    let action = match stall {
        Stall::Connecting => Watchdog::Report,
        Stall::Stuck => state.params.settings.watchdog,
    };
    let place = if state.progress.launch.holds_the_program() {
        "is blocked inside an NCCL launch"
    } else {
        "is not in a wait that could return this error"
    };
    let consequence = match action {
        _ if stall == Stall::Connecting => "the error reaches it only if that returns",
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
