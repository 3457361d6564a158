//! The round in which each call of a group begins.
//!
//! A peer may make the same sums one by one. So each of our kernels and ordered sums begins only after the
//! collectives before it, and those after it wait their turn. The others share a launch of NCCL's, which
//! sorts them and deals them out to its channels. That goes right only if all ranks group them alike.
//!
//! Each channel then runs its collectives before its messages, so a peer may answer those only after all of the
//! collectives. They therefore go with NCCL's last launch, and never with a sum's own messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::feature::entry::{CountsAs, Entry};

fn is_own(entry: &Entry<'_, '_>) -> bool {
    entry.plan.has_peer_kernel || entry.plan.is_ordered
}

/// How far a communicator's collectives have come.
#[derive(Default)]
struct Rounds {
    last: usize,
    /// NCCL launches a collective at the end of the last.
    is_pending: bool,
    of_messages: usize,
}

impl Rounds {
    /// Returns the collective's first round.
    fn add(&mut self, entry: &Entry<'_, '_>) -> usize {
        let plan = entry.plan;
        let first = self.last + usize::from(self.is_pending && is_own(entry));
        // An ordered sum's last round involves no peer, and nor do other calls' later ones.
        self.last = first + if plan.is_ordered { plan.rounds - 1 } else { 0 };
        self.is_pending = !is_own(entry);
        if plan.sends_messages {
            self.of_messages = self.last;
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
    let (mut all, mut firsts) = (BTreeMap::<_, Rounds>::new(), vec![0; entries.len()]);
    for are_messages in [false, true] {
        for (entry, first) in entries.iter().zip(&mut firsts) {
            let rounds = all.entry(Arc::as_ptr(&entry.target.state)).or_default();
            match (entry.signature.has_messages(), are_messages) {
                (false, false) => *first = rounds.add(entry),
                (true, true) => *first = rounds.of_messages,
                _ => {}
            }
        }
    }
    firsts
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
