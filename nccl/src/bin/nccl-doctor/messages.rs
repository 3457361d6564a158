//! Which sends and receives wait for their peers.
//!
//! Each history is summed up once, so that a pair of ranks costs no search of their calls.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Call, History};

/// A rank, the call that it waits in, and the peer that has not begun the matching one.
pub type Wait<'h> = (usize, &'h Call, &'h History);

/// For each peer, the sends to it and the receives from it.
type Counts = BTreeMap<usize, [u64; 2]>;

pub fn waits(ranks: &BTreeMap<usize, History>) -> Vec<Wait<'_>> {
    let all = BTreeMap::from_iter(ranks.iter().map(|(rank, it)| (rank, Messages::of(it))));
    let mut waits = Vec::new();
    for own in all.values() {
        let totals = own.begun.iter().flat_map(Counts::keys);
        let peers = BTreeSet::from_iter(own.in_stuck_calls.keys().chain(totals));
        for peer in peers.iter().filter_map(|peer| all.get(peer)) {
            let call = own.unanswered_call(peer);
            waits.extend(call.map(|call| (own.history.rank, call, peer.history)));
        }
    }
    waits
}

struct Messages<'h> {
    history: &'h History,
    stuck: &'h [Call],
    in_stuck_calls: Counts,
    /// For a peer and a way, the place in `stuck` of the first such call.
    first_stuck: BTreeMap<(usize, usize), usize>,
    begun: Option<Counts>,
}

impl<'h> Messages<'h> {
    fn of(history: &'h History) -> Self {
        let stuck = history.stuck_calls();
        let mut first_stuck = BTreeMap::new();
        for (place, call) in stuck.iter().enumerate() {
            for end in ends(call) {
                first_stuck.entry(end).or_insert(place);
            }
        }
        let mut in_stuck_calls = Counts::new();
        for (peer, way) in stuck.iter().flat_map(ends) {
            in_stuck_calls.entry(peer).or_default()[way] += 1;
        }
        Self {
            history,
            stuck,
            in_stuck_calls,
            first_stuck,
            begun: begun(history, stuck),
        }
    }

    /// The first call that waits for a message which `peer` has not begun.
    fn unanswered_call(&self, peer: &Self) -> Option<&'h Call> {
        // Without totals, only the calls that both are stuck in can be compared.
        let (own, peers) = (self.begun.as_ref().zip(peer.begun.as_ref()))
            .unwrap_or((&self.in_stuck_calls, &peer.in_stuck_calls));
        let (rank, peer) = (self.history.rank, peer.history.rank);
        let count = |counts: &Counts, rank, way: usize| counts.get(&rank).map_or(0, |it| it[way]);
        let mut ways = (0..2).filter(|&way| count(own, peer, way) > count(peers, rank, 1 - way));
        let places = (ways.clone()).filter_map(|way| self.first_stuck.get(&(peer, way)));
        let first = self.stuck.first()?;
        // In a group longer than the ring, it may be among those that are gone.
        let is_cut = first.sequence > self.history.first_unfinished?;
        (places.min().map(|&place| &self.stuck[place]))
            .or_else(|| (is_cut && ways.next().is_some()).then_some(first))
    }
}

/// A call's peers, each with its way: 0 for a send and 1 for a receive.
fn ends(call: &Call) -> impl Iterator<Item = (usize, usize)> {
    let peers = [call.sends_to, call.receives_from].into_iter().zip(0..);
    peers.filter_map(|(peer, way)| Some((peer?, way)))
}

/// The messages that the GPU has come to. Calls behind a stuck one answer nobody.
fn begun(history: &History, stuck: &[Call]) -> Option<Counts> {
    let mut counts = history.messages.clone()?;
    if history.first_unfinished.is_some() {
        let last = stuck.last()?.sequence;
        let behind = history.calls.iter().filter(|call| call.sequence > last);
        for (peer, way) in behind.flat_map(ends) {
            let count = &mut counts.entry(peer).or_default()[way];
            *count = count.saturating_sub(1);
        }
    }
    Some(counts)
}
