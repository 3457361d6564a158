//! The round in which each call of a group begins.
//!
//! A peer may make the same sums one by one. So each of our kernels and ordered sums begins only after the
//! collectives before it, and those after it wait their turn. The others share a launch of NCCL's, which
//! sorts them and deals them out to its channels. That goes right only if all ranks group them alike.
//!
//! Each channel then runs its collectives before its messages, so a peer may answer those only after all of the
//! collectives. They therefore go with NCCL's last launch, or after a sum that sends messages itself.

use std::sync::Arc;

use crate::feature::entry::{CountsAs, Entry};
use crate::state::comm_state::CommState;
use crate::workarounds::Fault;

fn is_own(entry: &Entry<'_, '_>) -> bool {
    entry.plan.has_peer_kernel || entry.plan.is_ordered
}

/// How far a communicator's collectives have come.
struct Rounds {
    last: usize,
    /// NCCL launches a collective at the end of the last.
    is_pending: bool,
    of_messages: usize,
}

impl Rounds {
    fn starting_at(first: usize) -> Self {
        Self {
            last: first,
            is_pending: false,
            of_messages: first,
        }
    }

    /// Returns the collective's first round.
    fn add(&mut self, entry: &Entry<'_, '_>) -> usize {
        let plan = entry.plan;
        let first = self.last + usize::from(self.is_pending && is_own(entry));
        // An ordered sum's last round involves no peer, and nor do other calls' later ones.
        self.last = first + if plan.is_ordered { plan.rounds - 1 } else { 0 };
        self.is_pending = !is_own(entry);
        if plan.sends_messages {
            self.of_messages = self.last;
        } else if plan.is_ordered {
            self.of_messages = self.last - 1;
        } else if !plan.has_peer_kernel {
            self.of_messages = first;
        }
        first
    }
}

/// Empty if all begin in round 0.
pub(super) fn first_rounds(entries: &[Entry<'_, '_>]) -> Vec<usize> {
    if !(entries.iter()).any(|it| it.target.state.has_own_sums && is_own(it)) {
        return Vec::new();
    }
    let mut firsts = vec![0; entries.len()];
    // Where one thread drives several ranks, those must connect in the same round.
    let is_one_gpu =
        (entries.iter()).all(|it| it.target.state.context == entries[0].target.state.context);
    // Each communicator so far, with the first round in which another comes after all of its launches.
    let mut ends = Vec::<(&Arc<CommState>, usize)>::new();
    for state in entries.iter().map(|entry| &entry.target.state) {
        if ends.iter().any(|(known, _)| Arc::ptr_eq(known, state)) {
            continue;
        }
        let in_turn = is_one_gpu && state.workarounds.has(Fault::CommunicatorsInTurn);
        let earlier =
            (ends.iter()).filter(|(other, _)| in_turn && share_a_stream(entries, other, state));
        let start = earlier.map(|&(_, end)| end).max().unwrap_or(0);
        let mut rounds = Rounds::starting_at(start);
        for are_messages in [false, true] {
            for (entry, first) in entries.iter().zip(&mut firsts) {
                match (entry.signature.has_messages(), are_messages) {
                    _ if !Arc::ptr_eq(&entry.target.state, state) => {}
                    (false, false) => *first = rounds.add(entry),
                    (true, true) => *first = rounds.of_messages,
                    _ => {}
                }
            }
        }
        let last = rounds.of_messages;
        ends.push((state, last + usize::from(last > start)));
    }
    firsts
}

fn share_a_stream(entries: &[Entry<'_, '_>], one: &Arc<CommState>, other: &Arc<CommState>) -> bool {
    let streams = |state| {
        let own = (entries.iter()).filter(move |it| Arc::ptr_eq(&it.target.state, state));
        own.map(|it| it.target.stream())
    };
    streams(one).any(|stream| streams(other).any(|it| it == stream))
}

/// Gives each of one communicator's entries the number of other collectives in its launch of NCCL's. For
/// one that is made of messages, those are the sums whose own messages overtake them.
#[inline(always)]
pub(super) fn with_company<'l, 'e: 'l, 'a: 'e>(
    mut entries: impl Iterator<Item = &'l Entry<'e, 'a>> + Clone,
) -> impl Iterator<Item = (&'l Entry<'e, 'a>, u32)> {
    let is_nccls = |entry: &&Entry<'_, '_>| {
        let is_launched =
            matches!(entry.counts_as, CountsAs::Itself) && !entry.signature.is_empty();
        is_launched && !entry.signature.has_messages()
    };
    let mut company = None;
    std::iter::from_fn(move || {
        let entry = entries.next()?;
        if is_own(entry) {
            company = None;
        } else if is_nccls(&entry) {
            let rest = entries.clone().take_while(|it| !is_own(it));
            return Some((
                entry,
                *company.get_or_insert_with(|| rest.filter(is_nccls).count() as u32),
            ));
        } else if entry.signature.is_made_of_messages() && !entry.signature.is_empty() {
            let overtaking = entries.clone().filter(|it| it.plan.sends_messages);
            return Some((entry, overtaking.count() as u32));
        }
        Some((entry, 0))
    })
}
