//! Waiting for a communicator's work under its deadline.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::abort::{ABORT_TIMEOUT, abort, abort_all, abort_if_dead, revealed};
use super::{diagnosis, polling, registry};
use crate::control::FailureKind;
use crate::feature::Features;
use crate::ffi::cuda::{self, DriverResult};
use crate::os::backoff::Backoff;
use crate::os::clock::Moment;
use crate::os::deadline::Deadline;
use crate::os::mutex::lock;
use crate::state::comm_state::{CommState, Link};
use crate::state::health::{Health, Teardown};
use crate::state::settings::Watchdog;
use crate::state::target::StreamTarget;
use crate::types::error::{Error, Result};

/// How often a wait looks for a failure, which costs more than looking for its marker.
const FAILURE_INTERVAL: Duration = Duration::from_millis(2);

/// How long the news of another rank's abort or leaving is held back for this rank's abort. NCCL can
/// keep that waiting for the other rank.
const LATER_ABORT_TIMEOUT: Duration = Duration::from_millis(500);
/// Less than the watchdog leaves a wait, which thus gets there first.
const HELD_UP: Duration = Duration::from_millis(400);
/// How long an error of NCCL's is held back for the news of what broke its connection.
const CAUSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Waits for all calls so far, and all else on `target`'s stream.
///
/// While another thread waits for room in the stream's queue, the driver blocks every record and
/// query on that stream. So this waits for the markers that exist before it touches the stream.
pub(crate) fn synchronize(target: &StreamTarget, operation: &'static str) -> Result<()> {
    let (state, stream) = (&target.state, target.stream());
    abort_if_dead(state, state.require_alive(operation)).map_err(revealed)?;
    let mut wait = Wait::for_calls(state, operation);
    let may_be_blocked = state.progress.may_be_blocked();
    if !may_be_blocked {
        target.refuse_capture(operation)?;
        if is_soon_idle(target, wait.marker) {
            wait.covers = Covers::Stream;
            return wait.block();
        }
    }
    wait.covers = Covers::Markers;
    wait.block()?;
    if may_be_blocked {
        target.refuse_capture(operation)?;
    }
    wait.covers = Covers::Stream;
    if let Some(later) = state.progress.marker_since(wait.marker, stream.id()) {
        wait.marker = later;
    } else if stream.is_idle() != Ok(true) {
        wait = Wait::for_stream(target, operation)?;
    }
    // Even with nothing left to wait for, since a framework's replay may just have been cancelled.
    wait.block()
}

/// Whether the stream, and with it all markers up to `marker`, finishes before a wait would look for a
/// failure. Asking only the stream saves a query once it has, which is much of a short wait's cost.
fn is_soon_idle(target: &StreamTarget, marker: u64) -> bool {
    let (progress, stream, backoff) =
        (&target.state.progress, target.stream(), Backoff::spinning());
    for turn in 1.. {
        match stream.is_idle() {
            Ok(false) if backoff.waited() < FAILURE_INTERVAL && !progress.launch.is_under_way() => {
            }
            is_idle => return is_idle == Ok(true) && progress.pass_on(stream.id(), marker),
        }
        // Other work may keep the stream busy.
        if turn % 16 == 0 && progress.has_fired(marker) != Ok(false) {
            break;
        }
        backoff.pause();
    }
    false
}

/// Tells whether the communicator can take calls, and aborts it if it has failed.
pub(crate) fn status(state: &Arc<CommState>, operation: &'static str) -> Result<()> {
    state.require_same_process(operation)?;
    match check_health(state, operation) {
        Ok(()) => state.require_ready(operation),
        Err(error @ (Error::Revoked { .. } | Error::Dead { .. })) => {
            abort_if_dead(state, Err(error))
        }
        Err(error) => Err(abort(state, error)),
    }
}

/// A wait for all markers up to one.
pub(crate) struct Wait {
    pub(super) state: Arc<CommState>,
    pub(super) marker: u64,
    operation: &'static str,
    covers: Covers,
    /// Once the markers have fired: the number of its confirmation, and when that began.
    confirmation: AtomicU64,
    confirming_since: OnceLock<Moment>,
}

/// What a wait answers for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Covers {
    /// Nothing, since another wait follows.
    Markers,
    Calls,
    /// Those, and what other communicators have put in its stream.
    Stream,
}

/// An error, and the communicators that it aborts once somebody is there to receive it.
pub(super) struct Failure {
    error: Error,
    states: Box<[Arc<CommState>]>,
}

impl Failure {
    pub(super) fn abort(self, timeout: Duration) -> Error {
        let cause = match &self.error {
            Error::Dead { cause, .. } => cause,
            error => error,
        };
        let timeout = match cause {
            Error::Aborted { .. } | Error::Spoiled { .. } | Error::Mismatch { .. } => {
                timeout.min(LATER_ABORT_TIMEOUT)
            }
            _ => timeout,
        };
        if let Error::Revoked { .. } = self.error {
            self.states
                .iter()
                .for_each(|state| state.channel.note_told());
            return self.error;
        }
        revealed(abort_all(
            &Vec::from_iter(&self.states),
            self.error,
            timeout,
        ))
    }
}

impl Wait {
    /// Covers all calls so far, and all else on `target`'s stream.
    pub(crate) fn for_stream(target: &StreamTarget, operation: &'static str) -> Result<Self> {
        let state = &target.state;
        abort_if_dead(state, state.require_alive(operation)).map_err(revealed)?;
        target.refuse_capture(operation)?;
        let marker = state
            .progress
            .mark_stream(target.stream(), target.has_deadline);
        Ok(Self {
            marker: marker.map_err(|error| state.origin(operation).cuda(error))?,
            covers: Covers::Stream,
            ..Self::for_calls(state, operation)
        })
    }

    /// Covers all calls so far, but none of the user's later work.
    pub(crate) fn for_calls(state: &Arc<CommState>, operation: &'static str) -> Self {
        Self {
            state: Arc::clone(state),
            marker: state.progress.placed(),
            operation,
            covers: Covers::Calls,
            confirmation: AtomicU64::new(0),
            confirming_since: OnceLock::new(),
        }
    }

    /// Answers for nothing, but fails as any wait does.
    pub(super) fn for_marker(state: &Arc<CommState>, marker: u64, operation: &'static str) -> Self {
        Self {
            marker,
            covers: Covers::Markers,
            ..Self::for_calls(state, operation)
        }
    }

    /// It is 0 until the confirmation has begun.
    pub(super) fn confirmation(&self) -> u64 {
        self.confirmation.load(Ordering::Relaxed)
    }

    /// Whether a future with these numbers has reason to poll.
    pub(super) fn may_have_ended(
        state: &Arc<CommState>,
        marker: u64,
        confirmation: u64,
        refreshed: DriverResult<()>,
    ) -> bool {
        let wait = Self::for_marker(state, marker, "completion");
        wait.judge(refreshed).map_or(true, |has_fired| {
            has_fired && state.channel.has_confirmed(confirmation)
        })
    }

    pub(crate) fn block(&self) -> Result<()> {
        self.state.require_same_process(self.operation)?;
        let (backoff, mut next_check) = (Backoff::spinning(), FAILURE_INTERVAL);
        // If this fails, so does the first poll.
        let _ = cuda::bind(&self.state.context);
        let (progress, channel) = (&self.state.progress, &self.state.channel);
        loop {
            let outcome = if progress.has_passed(self.marker) {
                channel.await_confirmation(self.confirmation(), polling::TICK);
                Some(self.judge(Ok(())))
            } else if backoff.waited() >= next_check || progress.may_be_blocked() {
                Some(self.poll())
            } else {
                (progress.has_fired(self.marker) != Ok(false)).then(|| self.poll())
            };
            if let Some(outcome) = outcome {
                if outcome.map_err(|failure| failure.abort(ABORT_TIMEOUT))? {
                    return Ok(());
                }
                next_check = backoff.waited() + FAILURE_INTERVAL;
            }
            if channel.has_confirmed(self.confirmation()) {
                backoff.pause();
            }
        }
    }

    /// Whether the work has finished well. Changes nothing that the user can see.
    pub(super) fn poll(&self) -> Result<bool, Failure> {
        self.judge(match self.state.process.is_current() {
            true => polling::refresh(&self.state),
            false => Ok(()),
        })
    }

    /// As [`poll`](Self::poll), once the progress has been `refreshed`.
    fn judge(&self, refreshed: DriverResult<()>) -> Result<bool, Failure> {
        let (state, operation) = (&self.state, self.operation);
        let fatal = |error| Failure {
            error,
            states: [Arc::clone(state)].into(),
        };
        state.require_same_process(operation).map_err(fatal)?;
        // Cancelled kernels look like finished ones, so the reasons to doubt are read afterwards.
        let has_finished = state.progress.has_passed(self.marker);
        let is_right = has_finished && self.is_confirmed();
        if !has_finished {
            let is_waiting = self.covers == Covers::Stream && !state.progress.has_marked_calls();
            diagnosis::check_stall(state, state.progress.stalled_for(), is_waiting);
        }
        check_health(state, operation).map_err(fatal)?;
        refreshed.map_err(|error| fatal(state.origin(operation).cuda(error)))?;
        let (others, do_all_agree) =
            self.check_linked(is_right && self.covers != Covers::Markers)?;
        if is_right && do_all_agree {
            return Ok(true);
        }
        if has_finished {
            let waited = self.confirming_since.get_or_init(Moment::now).elapsed();
            return match state.timeout().is_some_and(|timeout| waited >= timeout) {
                true => Err(fatal(diagnosis::timeout(state, operation))),
                false => Ok(false),
            };
        }
        let overdue = overdue_on_same_gpu(state);
        let own = overdue.iter().find(|other| Arc::ptr_eq(other, state));
        let Some(stuck) = own.or(overdue.first()) else {
            return Ok(false);
        };
        let error = diagnosis::timeout(stuck, operation);
        let states = [Arc::clone(state)]
            .into_iter()
            .chain(overdue)
            .chain(others)
            .collect();
        Err(Failure { error, states })
    }

    /// Its markers have fired.
    fn is_confirmed(&self) -> bool {
        let (state, covers_stream) = (&self.state, self.covers == Covers::Stream);
        self.covers == Covers::Markers
            || (state.channel).confirm(&self.confirmation, covers_stream, || {
                state.progress.unfinished()
            })
            || matches!(state.health.get(), Health::Closed { .. })
    }

    /// The work is right only if the communicators that it is linked to are healthy. Returns those,
    /// and whether they have confirmed it.
    fn check_linked(&self, has_finished: bool) -> Result<(Vec<Arc<CommState>>, bool), Failure> {
        let links = lock(&self.state.linked).clone();
        let others = Vec::from_iter(links.iter().map(|link| Arc::clone(&link.other)));
        for other in &others {
            if let Err(error) = check_health(other, self.operation) {
                let states = [Arc::clone(&self.state), Arc::clone(other)].into();
                return Err(Failure { error, states });
            }
        }
        for link in links
            .iter()
            .filter(|it| has_finished && it.marker <= self.marker)
        {
            if !self.has_confirmed_other(link) {
                return Ok((others, false));
            }
            // The wait has vouched for the replay on both.
            let is =
                |it: &Link, state, marker| Arc::ptr_eq(&it.other, state) && it.marker == marker;
            lock(&self.state.linked).retain(|it| !is(it, &link.other, link.marker));
            lock(&link.other.linked).retain(|it| !is(it, &self.state, link.other_marker));
        }
        Ok((others, true))
    }

    /// Whether the other communicator's part of the replay no longer counts as work that a cancel spoils.
    fn has_confirmed_other(&self, link: &Link) -> bool {
        let CommState {
            progress, channel, ..
        } = &*link.other;
        let _ = polling::refresh(&link.other);
        // Its marker follows the replay at once, unless a wait on another stream stands before it.
        match progress.has_passed(link.other_marker) {
            true => channel.confirm(&link.confirmation, false, || progress.unfinished()),
            false => progress.stalled_for() >= Some(HELD_UP),
        }
    }
}

/// Another communicator's stuck kernel can hold up this one's, and would hold up its abort. Work that
/// still moves is not held up.
fn overdue_on_same_gpu(state: &Arc<CommState>) -> Vec<Arc<CommState>> {
    let is_held_up = state.progress.stalled_for() >= Some(HELD_UP) || state.is_overdue();
    let is_neighbour = |other: &CommState| {
        is_held_up
            && other.context == state.context
            && other.params.settings.watchdog == Watchdog::Exit
            && other.progress.has_marked_calls()
            && other.health.get().teardown() == Teardown::NotStarted
    };
    let mut all = registry::all();
    all.retain(|other| (Arc::ptr_eq(other, state) || is_neighbour(other)) && other.is_overdue());
    all
}

/// Every known reason to distrust the communicator's results.
pub(super) fn check_health(state: &CommState, operation: &'static str) -> Result<()> {
    let (failure, origin) = (state.channel.failure(), state.origin(operation));
    if let Some(failure) = failure
        .as_ref()
        .filter(|it| it.kind == FailureKind::Revoked)
    {
        state.health.revoke(failure.rank);
    }
    match (state.health.get(), failure) {
        (Health::Closed { .. }, _) => Ok(()),
        (Health::Dead { cause, .. }, _) => Err(Error::Dead { origin, cause }),
        (Health::Revoked { by, .. }, None) => Err(Error::Revoked { origin, by }),
        (_, Some(failure)) => Err(diagnosis::of_failure(state, operation, failure)),
        (Health::Ready | Health::Suspended, None) => {
            if let Some(fault) = Features::of(state)
                .iter()
                .find_map(|feature| feature.fault())
            {
                return Err(origin.invalid(fault).fatal());
            }
            let guard = state.try_lock_handle();
            match guard.map(|guard| state.handle(&guard, operation)?.async_status()) {
                Some(Err(error @ Error::Nccl { .. })) => {
                    Err(first_cause(state, operation).unwrap_or(error))
                }
                Some(Err(error @ Error::Dead { .. })) => Err(error),
                _ => Ok(()),
            }
        }
    }
}

/// NCCL says only that a connection broke. The channel can tell which rank broke it, and why.
#[cold]
fn first_cause(state: &CommState, operation: &'static str) -> Option<Error> {
    let (backoff, deadline) = (Backoff::doubling(), Deadline::after(Some(CAUSE_TIMEOUT)));
    loop {
        diagnosis::check_stall(state, Some(Duration::MAX), false);
        let failure = state.channel.failure();
        if failure.is_some() || !backoff.pause_before(deadline) {
            return failure.map(|failure| diagnosis::of_failure(state, operation, failure));
        }
    }
}
