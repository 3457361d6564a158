//! Why work stands still, as far as the channel can tell.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::channel::Channel;
use super::node::{NOTICE, Node};
use super::wire::{DIED, FailureKind, UNCOUNTED};

/// How long work may stand still before a rank that has left counts as the reason. One that has died
/// may have done its part first, so that takes longer.
const AFTER_LEAVING: Duration = Duration::from_millis(250);
const AFTER_DEATH: Duration = Duration::from_millis(500);
/// How long work may stand still behind another communicator's failure.
const BEHIND_FAILURE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Nothing,
    /// A call that the ranks count, and so can tell that it has made.
    Counted,
    Uncounted,
}

impl Channel {
    /// Fails if the work has `stalled` for want of a rank that is no longer there, or behind a failure
    /// on another communicator. `needs` tells what the unfinished calls need of a rank.
    pub(crate) fn check_stall(
        &self,
        stalled: Duration,
        is_waiting: bool,
        needs: impl Fn(usize) -> Need,
    ) {
        let shared = &*self.shared;
        if stalled < AFTER_LEAVING || shared.has_failure.load(SeqCst) {
            return;
        }
        let departed = shared.has_departures.load(SeqCst).then(|| {
            self.read(|node| {
                let notes = &node.notes;
                (notes.leaving.keys().chain(notes.gone.keys())).find_map(|&rank| {
                    let leaving = notes.leaving.get(&rank);
                    let last = leaving.map_or_else(|| notes.gone[&rank], |it| it.status);
                    if rank == shared.rank || last.collectives == UNCOUNTED {
                        return None;
                    }
                    let is_ahead = shared.lanes().is_ahead_of(rank, last.collectives);
                    // What a rank that was killed had last said may be out of date.
                    let is_missed = match (leaving, last.has_finished && !is_ahead) {
                        (Some(_), _) if is_ahead => true,
                        (Some(_), true) => false,
                        (None, true) => stalled >= AFTER_DEATH && needs(rank) == Need::Uncounted,
                        (_, false) => stalled >= AFTER_DEATH && needs(rank) != Need::Nothing,
                    };
                    let how =
                        leaving.map_or((FailureKind::Died, DIED), |it| (it.kind, &*it.reason));
                    let (kind, reason) = is_missed.then_some(how)?;
                    Some((kind, rank, node.cause(rank, reason)))
                })
            })
        });
        let followed = || {
            let cause = shared
                .order()
                .failure_before(shared.id, BEHIND_FAILURE, is_waiting);
            Some((
                FailureKind::Followed,
                shared.rank,
                cause.filter(|_| stalled >= BEHIND_FAILURE)?,
            ))
        };
        if let Some((kind, rank, cause)) = departed.flatten().or_else(followed) {
            self.change(|node| node.fail(kind, rank, cause));
        }
    }

    /// Whether `other` has failed, and may be why this one's work has `stalled`.
    pub(crate) fn is_stuck_behind(&self, other: &Self, stalled: Duration) -> bool {
        let order = self.shared.order();
        let first = order.failure_before(self.shared.id, BEHIND_FAILURE, true);
        let mut failures = order.failures_beside(self.shared.id).into_iter();
        stalled >= BEHIND_FAILURE
            && first.is_some_and(|first| failures.any(|it| it == (other.shared.id, first.clone())))
    }

    /// Whether this rank is late for a call on any communicator, while some rank of its host has yet to
    /// leave this one. The two may then be waiting for each other.
    pub(crate) fn is_awaited(&self) -> bool {
        let own = &*self.shared;
        self.control.read(|all| {
            let stays = |node: &Node, rank| {
                !node.notes.leaving.contains_key(&rank) && !node.notes.gone.contains_key(&rank)
            };
            let is_left = (all.nodes.all.get(&own.id))
                .is_some_and(|node| !self.gpus_of_host().iter().any(|it| stays(node, it.0)));
            let is_late = |node: &Node| {
                let other = &*node.shared;
                Arc::ptr_eq(&other.order, &own.order)
                    && (other.id == own.id || stays(node, other.rank))
                    && other.lanes().is_behind()
            };
            !is_left && all.nodes.all.values().any(|node| is_late(node))
        })
    }

    /// The ranks that do not answer, and one that has not made this rank's last collective.
    pub(crate) fn laggards(&self) -> (Vec<usize>, Option<(u64, usize)>) {
        let own = self.shared.lanes().collectives();
        let round = self.round(NOTICE / 5);
        let slowest = round
            .and_then(|summary| summary.slowest)
            .filter(|it| it.0 < own);
        let mut silent = self
            .read(|node| Some(node.silent_ranks(None)))
            .unwrap_or_default();
        silent.sort_unstable();
        (silent, slowest)
    }

    /// The ranks whose processes have ended without closing the communicator.
    pub(crate) fn dead_ranks(&self) -> Vec<usize> {
        let dead = |node: &Node| {
            let is_dead = |rank: &&usize| {
                (node.notes.leaving.get(rank)).is_none_or(|it| it.kind == FailureKind::Died)
            };
            Some(node.notes.gone.keys().filter(is_dead).copied().collect())
        };
        self.read(dead).unwrap_or_default()
    }
}
