//! Waiting for a communicator's work under its deadline.

use std::sync::Arc;
use std::time::Duration;

use super::abort::{ABORT_TIMEOUT, abort, abort_all, abort_if_dead};
use super::diagnosis::{self, AFTER_A_RANK_LEFT};
use super::{polling, registry};
use crate::feature::Features;
use crate::ffi::cuda::{self, DriverResult};
use crate::os::backoff::Backoff;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::health::{Health, Teardown};
use crate::state::peer_aborts::{Notice, NoticeKind};
use crate::state::settings::Watchdog;
use crate::state::target::StreamTarget;
use crate::types::error::{Error, Result};

/// How often a wait looks for a failure, which costs more than looking for its marker.
const FAILURE_INTERVAL: Duration = Duration::from_millis(2);

/// How long the news of another rank's abort or leaving is held back for this rank's abort. NCCL can
/// keep that waiting for the other rank.
const LATER_ABORT_TIMEOUT: Duration = Duration::from_millis(750);

/// Waits for all calls so far, and all else on `target`'s stream.
///
/// While another thread waits for room in the stream's queue, the driver blocks every record and
/// query on that stream. So this waits for the markers that exist before it touches the stream.
pub(crate) fn synchronize(target: &StreamTarget, operation: &'static str) -> Result<()> {
    let (state, stream) = (&target.state, target.stream());
    abort_if_dead(state, state.require_alive(operation))?;
    let mut wait = Wait::for_calls(state, operation);
    if !state.progress.may_be_blocked() {
        target.refuse_capture(operation)?;
    }
    wait.block()?;
    target.refuse_capture(operation)?;
    if let Some(later) = state.progress.marker_since(wait.marker, stream.id()) {
        wait.marker = later;
    } else if stream.is_idle() != Ok(true) {
        wait = Wait::for_stream(target, operation)?;
    }
    // Even with nothing left to wait for, since a framework's replay may just have been cancelled.
    wait.block()
}

/// Tells whether the communicator can take calls, and aborts it if it has failed.
pub(crate) fn status(state: &Arc<CommState>, operation: &'static str) -> Result<()> {
    state.require_same_process(operation)?;
    match check_health(state, operation) {
        Ok(_) => state.require_ready(operation),
        Err(error @ Error::Revoked { .. }) => Err(error),
        Err(error) => Err(abort(state, error)),
    }
}

/// A wait for all markers up to one.
pub(crate) struct Wait {
    pub(super) state: Arc<CommState>,
    pub(super) marker: u64,
    operation: &'static str,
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
            Error::Aborted { .. } => timeout.min(LATER_ABORT_TIMEOUT),
            _ => timeout,
        };
        abort_all(&Vec::from_iter(&self.states), self.error, timeout)
    }
}

impl Wait {
    /// Covers all calls so far, and all else on `target`'s stream.
    pub(crate) fn for_stream(target: &StreamTarget, operation: &'static str) -> Result<Self> {
        let state = &target.state;
        abort_if_dead(state, state.require_alive(operation))?;
        target.refuse_capture(operation)?;
        let marker = state
            .progress
            .mark_stream(target.stream(), target.has_deadline);
        Ok(Self {
            marker: marker.map_err(|error| state.origin(operation).cuda(error))?,
            ..Self::for_calls(state, operation)
        })
    }

    /// Covers all calls so far, but none of the user's later work.
    pub(crate) fn for_calls(state: &Arc<CommState>, operation: &'static str) -> Self {
        Self {
            state: Arc::clone(state),
            marker: state.progress.placed(),
            operation,
        }
    }

    pub(crate) fn block(&self) -> Result<()> {
        self.state.require_same_process(self.operation)?;
        let (backoff, mut next_check) = (Backoff::spinning(), FAILURE_INTERVAL);
        // If this fails, so does the first poll.
        let _ = cuda::bind(&self.state.context);
        loop {
            let progress = &self.state.progress;
            if progress.may_be_blocked()
                || progress.has_fired(self.marker) != Ok(false)
                || backoff.waited() >= next_check
            {
                if (self.poll()).map_err(|failure| failure.abort(ABORT_TIMEOUT))? {
                    return Ok(());
                }
                next_check = backoff.waited() + FAILURE_INTERVAL;
            }
            backoff.pause();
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
    pub(super) fn judge(&self, refreshed: DriverResult<()>) -> Result<bool, Failure> {
        let (state, operation) = (&self.state, self.operation);
        let fatal = |error| Failure {
            error,
            states: [Arc::clone(state)].into(),
        };
        state.require_same_process(operation).map_err(fatal)?;
        // Cancelled kernels look like finished ones, so the reasons to doubt are read afterwards.
        let has_finished = state.progress.has_passed(self.marker);
        let verified = verify(state, operation);
        let rank_left = check_health(state, operation).map_err(|error| match error {
            Error::Revoked { .. } => Failure {
                error,
                states: Box::default(),
            },
            _ => fatal(error),
        })?;
        refreshed.map_err(|error| fatal(state.origin(operation).cuda(error)))?;
        verified.map_err(fatal)?;
        let others = self.check_linked(has_finished)?;
        if has_finished {
            return Ok(true);
        }
        if let Some(notice) = rank_left
            && state.progress.stalled_for() >= Some(AFTER_A_RANK_LEFT)
        {
            return Err(fatal(diagnosis::of_notice(state, notice)));
        }
        if let Some(error) = diagnosis::deserted(state) {
            return Err(fatal(error));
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

    /// The work is right only if the communicators that it is linked to are healthy. Returns those.
    fn check_linked(&self, has_finished: bool) -> Result<Vec<Arc<CommState>>, Failure> {
        let links = lock(&self.state.linked).clone();
        let others = Vec::from_iter(links.into_iter().map(|(other, _)| other));
        for other in &others {
            let verified = verify(other, self.operation);
            if let Err(error) = check_health(other, self.operation).and(verified) {
                let states = [Arc::clone(&self.state), Arc::clone(other)].into();
                return Err(Failure { error, states });
            }
        }
        if has_finished && !others.is_empty() {
            lock(&self.state.linked).retain(|(_, marker)| *marker > self.marker);
        }
        Ok(others)
    }
}

/// Another communicator's stuck kernel can hold up this one's, and would hold up its abort.
fn overdue_on_same_gpu(state: &Arc<CommState>) -> Vec<Arc<CommState>> {
    let is_neighbour = |other: &CommState| {
        other.context == state.context
            && other.params.settings.watchdog == Watchdog::Exit
            && other.progress.has_marked_calls()
            && other.health.get().teardown() == Teardown::NotStarted
    };
    let mut all = registry::all();
    all.retain(|other| (Arc::ptr_eq(other, state) || is_neighbour(other)) && other.is_overdue());
    all
}

fn verify(state: &CommState, operation: &'static str) -> Result<()> {
    (Features::of(state).iter()).try_for_each(|feature| feature.verify(state.origin(operation)))
}

/// Every known reason to distrust the communicator's results. A rank that left with no work in
/// flight is not one, and is returned.
fn check_health(state: &CommState, operation: &'static str) -> Result<Option<Notice>> {
    let notice = (state.params.resources.peer_aborts.as_ref()).and_then(|file| file.worst());
    if let Some(notice) = notice.as_ref().filter(|n| n.kind == NoticeKind::Revoked) {
        state.health.revoke(notice.rank);
    }
    match (state.health.get(), notice) {
        (Health::Closed { .. }, _) => Ok(None),
        (Health::Dead { cause, .. }, _) => Err(Error::Dead {
            origin: state.origin(operation),
            cause,
        }),
        (_, Some(notice)) if notice.kind == NoticeKind::Aborted => {
            Err(diagnosis::of_notice(state, notice))
        }
        (Health::Revoked { by, .. }, _) => Err(Error::Revoked {
            origin: state.origin(operation),
            by,
        }),
        (Health::Ready | Health::Suspended, rank_left) => {
            let guard = state.try_lock_handle();
            match guard.map(|guard| state.handle(&guard, operation)?.async_status()) {
                Some(Err(error @ (Error::Nccl { .. } | Error::Dead { .. }))) => Err(error),
                _ => Ok(rank_left),
            }
        }
    }
}
