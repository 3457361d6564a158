//! Finding out whether NCCL can connect a launch's first messages without waiting for a rank.
//!
//! NCCL connects all of a launch's peers before it returns to any. So a rank enters only once each of its
//! peers is there for it, and each of theirs for them, and so on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::channel::Channel;
use super::wire::{CONNECTIONS, Connecting, End};

/// A round carries every waiting rank's ends, so one with more enters at once.
const MOST_ENDS: usize = 32;

impl Channel {
    #[inline]
    pub(crate) fn is_connected(&self, end: End) -> bool {
        end.0 == self.shared.rank || self.connected.has(end)
    }

    /// Says that this rank's launch is the first for `ends`. The handle is locked.
    pub(crate) fn begin_connecting(&self, ends: &[End], may_wait: bool) {
        let own = match may_wait && ends.len() <= MOST_ENDS && self.has_all_ranks() {
            true => Connecting::Waits(ends.to_vec()),
            false => Connecting::Any,
        };
        self.change(|node| node.connecting = Some(own));
    }

    /// Asks all ranks whether to enter NCCL now, and gives `None` if they have not answered after `limit`.
    /// `round` starts as `None`. The launch `is_counted` unless it is captured.
    pub(crate) fn may_connect(
        &self,
        round: &mut Option<u64>,
        is_counted: bool,
        limit: Duration,
    ) -> Option<bool> {
        let waits =
            self.read(|node| matches!(node.connecting, Some(Connecting::Waits(_))).then_some(()));
        if waits.is_none() || !self.has_all_ranks() {
            return Some(true);
        }
        let number = round.or_else(|| self.change(|node| node.start_round(CONNECTIONS)))?;
        *round = Some(number);
        let summary = self.wait(limit, |node| node.round(CONNECTIONS, number).cloned())?;
        *round = None;
        // A peer that has made the call and does not wait is past it, since NCCL needed no connection.
        let collectives = summary.slowest.map_or(0, |(count, _)| count);
        let is_past = |peer| {
            is_counted
                && self.failure().is_none()
                && !self.shared.lanes().is_ahead_of(peer, collectives)
        };
        Some(are_all_there(
            self.shared.rank,
            &summary.connecting,
            is_past,
        ))
    }

    pub(crate) fn enter_connecting(&self) {
        self.change(|node| {
            if let Some(Connecting::Waits(ends)) = &mut node.connecting {
                node.connecting = Some(Connecting::Entered(std::mem::take(ends)));
            }
        });
    }

    /// The launch has ended, and has made the connections of `made`. With `is_unsure`, NCCL may have
    /// others that this rank does not know of, so no peer waits for it from now on.
    pub(crate) fn end_connecting(&self, made: &[End], is_unsure: bool) {
        made.iter().for_each(|&end| self.connected.add(end));
        self.change(|node| node.connecting = is_unsure.then_some(Connecting::Any));
    }
}

/// A rank that has entered is stuck until the others do, so they follow it even if some are missing.
fn are_all_there(
    own: usize,
    all: &BTreeMap<usize, Connecting>,
    is_past: impl Fn(usize) -> bool,
) -> bool {
    let (mut unvisited, mut seen, mut are_there) = (vec![own], BTreeSet::from([own]), true);
    while let Some(rank) = unvisited.pop() {
        let Some(Connecting::Waits(ends)) = all.get(&rank) else {
            return true;
        };
        for &(peer, is_send) in ends {
            let is_there = match all.get(&peer) {
                Some(Connecting::Waits(ends) | Connecting::Entered(ends)) => {
                    ends.contains(&(rank, !is_send))
                }
                other => other.is_some(),
            };
            if !is_there && rank == own && is_past(peer) {
                return true;
            }
            are_there &= is_there;
            unvisited.extend((is_there && seen.insert(peer)).then_some(peer));
        }
    }
    are_there
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_waits_for_a_rank_that_is_no_neighbour() {
        let ends = |rank: usize| vec![((rank + 1) % 6, true), ((rank + 5) % 6, false)];
        let mut all = BTreeMap::from_iter((0..6).map(|rank| (rank, Connecting::Waits(ends(rank)))));
        assert!(are_all_there(0, &all, |_| false));
        all.remove(&3);
        assert!(!are_all_there(0, &all, |_| false));
        assert!(are_all_there(2, &all, |peer| peer == 3));
        all.insert(3, Connecting::Entered(vec![(7, true)]));
        assert!(!are_all_there(0, &all, |_| false));
        all.insert(2, Connecting::Entered(ends(2)));
        assert!(are_all_there(0, &all, |_| false));
    }
}
