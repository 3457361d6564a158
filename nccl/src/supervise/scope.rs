//! The communicators of ranks that were spawned together, which fail together.
//!
//! A rank that returns an error drops its communicators on the way out, and closing one waits for
//! the peers, who then fail too. So a dropped one is kept until the rank's outcome is known. So is
//! registered memory, whose release waits for calls that may never end.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::abort::{ABORT_TIMEOUT, abort_unasked};
use super::close::stop_idling;
use super::polling;
use super::wait::Wait;
use crate::os::backoff::Backoff;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::health::HealthCell;
use crate::types::error::{Error, Origin, Result};

const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

/// The scopes that have been aborted, each with its first failure.
static FAILED: Mutex<Vec<(Weak<Scope>, String)>> = Mutex::new(Vec::new());

/// Of a spawned rank, if the program has yet to be given it.
pub(super) fn first_failure() -> Option<String> {
    let failed = lock(&FAILED);
    let open = failed.iter().find(|(scope, _)| scope.strong_count() > 0);
    open.map(|(_, text)| text.clone())
}

/// A communicator's place in a scope. Outside one it is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Membership {
    pub scope: Weak<Scope>,
    /// The identities of the communicators that it was made from.
    pub ancestors: Vec<u128>,
}

pub(crate) struct Scope {
    /// The ranks are threads of this process, which only an abort can stop.
    pub has_threads: bool,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    all: Vec<Member>,
    abort: Option<Error>,
    /// Releases that have been put off, by world rank.
    releases: Vec<(usize, Box<dyn FnOnce() + Send>)>,
}

struct Member {
    state: Weak<CommState>,
    health: Arc<HealthCell>,
    rank: usize,
    world_rank: usize,
    ancestors: Vec<u128>,
    /// Whether its failure is its rank's too. It is not once the rank has dealt with it.
    counts: bool,
    /// Once it has been dropped, the value whose drop closes it.
    dropped: Option<Box<dyn Send>>,
}

impl Member {
    /// An abort by the rank's own choice is none.
    fn failure(&self) -> Option<Arc<Error>> {
        let is_own = |cause: &Error| matches!(cause, Error::Aborted { by, .. } if *by == self.rank);
        let cause = self.health.get().failure().cloned();
        cause.filter(|cause| self.counts && !is_own(cause))
    }

    fn is(&self, state: &CommState) -> bool {
        Arc::ptr_eq(&self.health, &state.health)
    }
}

impl Scope {
    pub(crate) fn new(has_threads: bool) -> Arc<Self> {
        Arc::new(Self {
            has_threads,
            members: Mutex::default(),
        })
    }

    pub(crate) fn add(&self, state: &Arc<CommState>, ancestors: &[u128]) {
        let mut members = lock(&self.members);
        (members.all).retain(|other| other.state.strong_count() > 0 || other.failure().is_some());
        members.all.push(Member {
            state: Arc::downgrade(state),
            health: Arc::clone(&state.health),
            rank: state.rank,
            world_rank: state.world_rank(),
            ancestors: ancestors.to_vec(),
            counts: true,
            dropped: None,
        });
        let cause = members.abort.clone();
        drop(members);
        if let Some(cause) = cause {
            abort_unasked(&[state], cause, ABORT_TIMEOUT);
        }
    }

    /// Takes a communicator that has been dropped. A dead one waits for nobody, and is not kept.
    pub(crate) fn keep(&self, state: &CommState, owner: Box<dyn Send>) {
        let mut members = lock(&self.members);
        let member = members.all.iter_mut().find(|member| member.is(state));
        if let Some(member) = member.filter(|_| state.health.get().failure().is_none()) {
            member.dropped = Some(owner);
        }
    }

    /// Runs `release` once the communicator's calls have finished, but does not wait for calls that
    /// stand still.
    pub(crate) fn release_after_calls(
        &self,
        state: &CommState,
        release: impl FnOnce() + Send + 'static,
    ) {
        let (progress, backoff) = (&state.progress, Backoff::spinning());
        let is_running = || {
            polling::refresh(state).is_ok()
                && progress.has_marked_calls()
                && state.health.is_ready()
        };
        while !std::thread::panicking() && !progress.may_idle() && is_running() {
            if progress.stalled_for() >= Some(RELEASE_TIMEOUT) {
                return (lock(&self.members).releases)
                    .push((state.world_rank(), Box::new(release)));
            }
            backoff.pause();
        }
        release();
    }

    /// Runs a rank's releases that were put off. They wait for its calls.
    pub(crate) fn release_dropped(&self, world_rank: usize) {
        let is_own = |(rank, _): &mut (usize, _)| *rank == world_rank;
        let own = Vec::from_iter(lock(&self.members).releases.extract_if(.., is_own));
        own.into_iter().for_each(|(_, release)| release());
    }

    /// The rank ends this communicator itself, and sees how that goes.
    pub(crate) fn leave(&self, state: &CommState) {
        let mut members = lock(&self.members);
        (members.all.iter_mut()).for_each(|member| member.counts &= !member.is(state));
    }

    /// All ranks of `parent` are about to make a child. So all ranks of its dropped descendants are
    /// here to close them, and those do not pile up.
    pub(crate) fn prepare_child(&self, parent: &CommState) {
        let world_rank = parent.world_rank();
        if !parent.health.is_ready() {
            // The rank is recovering.
            let mut members = lock(&self.members);
            (members.all.iter_mut()).for_each(|old| old.counts &= old.world_rank != world_rank);
        }
        let identity = parent.params.identity.map(|identity| identity.value());
        self.close(|member| {
            member.world_rank == world_rank
                && identity.is_some_and(|id| member.ancestors.contains(&id))
        });
    }

    /// Waits for the calls of a rank that has returned, on all of its communicators.
    pub(crate) fn wait_for_calls(&self, world_rank: usize, name: &'static str) -> Result<()> {
        let mut states = Vec::new();
        for member in &lock(&self.members).all {
            if member.world_rank == world_rank && member.counts {
                states.extend(
                    member
                        .state
                        .upgrade()
                        .map(|state| (state, member.dropped.is_some())),
                );
            }
        }
        for (state, is_dropped) in states {
            if is_dropped {
                stop_idling(&state);
            }
            // One that the rank returned may go on waiting for a request.
            if state.health.is_ready() && !state.progress.may_idle() {
                match Wait::for_calls(&state, name).block() {
                    Err(Error::Revoked { .. }) => {}
                    outcome => outcome?,
                }
            }
        }
        let origin = Origin::on(name, world_rank);
        (self.failure(world_rank)).map_or(Ok(()), |cause| Err(Error::Dead { origin, cause }))
    }

    /// Why one of a rank's communicators failed, if one has.
    pub(crate) fn failure(&self, world_rank: usize) -> Option<Arc<Error>> {
        let members = lock(&self.members);
        let mut own = (members.all.iter()).filter(|member| member.world_rank == world_rank);
        own.find_map(Member::failure)
    }

    pub(crate) fn close_dropped(&self, world_rank: usize) {
        self.release_dropped(world_rank);
        self.close(|member| member.world_rank == world_rank);
    }

    /// The order is that of making, reversed, and so the same on all ranks.
    fn close(&self, is_chosen: impl Fn(&Member) -> bool) {
        let mut members = lock(&self.members);
        let chosen = members.all.iter_mut().filter(|member| is_chosen(member));
        let owners = Vec::from_iter(chosen.rev().filter_map(|member| member.dropped.take()));
        drop(members);
        drop(owners);
    }

    /// Aborts every communicator, and any that is made later.
    pub(crate) fn abort(self: &Arc<Self>, by: usize, reason: &str) {
        let mut failed = lock(&FAILED);
        failed.retain(|(scope, _)| scope.strong_count() > 0);
        failed.push((
            Arc::downgrade(self),
            format!("rank {by} failed first: {reason}"),
        ));
        drop(failed);
        let reason = reason.to_owned();
        let mut members = lock(&self.members);
        let cause = (members.abort.get_or_insert(Error::Aborted { by, reason })).clone();
        let states = Vec::from_iter(
            members
                .all
                .iter()
                .filter_map(|member| member.state.upgrade()),
        );
        drop(members);
        abort_unasked(&Vec::from_iter(&states), cause, ABORT_TIMEOUT);
    }
}

impl Drop for Scope {
    /// A thread that a rank started can drop memory after that rank has returned.
    fn drop(&mut self) {
        let releases = std::mem::take(&mut lock(&self.members).releases);
        releases.into_iter().for_each(|(_, release)| release());
    }
}
