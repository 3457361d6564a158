//! The round in which each call of a group begins.
//!
//! A peer may make the same sums one by one. So each of our kernels and ordered sums begins only after the
//! collectives before it, and those after it wait their turn. The others share a launch of NCCL's, which
//! sorts them and deals them out to its channels. That goes right only if all ranks group them alike.

use std::sync::Arc;

use crate::feature::entry::{CountsAs, Entry};

fn is_own(entry: &Entry<'_, '_>) -> bool {
    entry.plan.has_peer_kernel || entry.plan.is_ordered
}

/// Empty if all begin in round 0, as messages always do.
pub(super) fn first_rounds(entries: &[Entry<'_, '_>]) -> Vec<usize> {
    if !entries
        .iter()
        .any(|it| it.target.state.has_own_sums && is_own(it))
    {
        return Vec::new();
    }
    // For each communicator: its last round so far, and whether NCCL launches a collective at its end.
    let mut all = Vec::<(_, usize, bool)>::new();
    let first_round = |entry: &Entry<'_, '_>| {
        if entry.signature.has_messages() {
            return 0;
        }
        let state = Arc::as_ptr(&entry.target.state);
        let index = (all.iter().position(|it| it.0 == state)).unwrap_or_else(|| {
            all.push((state, 0, false));
            all.len() - 1
        });
        let ((_, last, is_pending), plan) = (&mut all[index], entry.plan);
        // A large sum does nothing in its first round.
        let first = *last + usize::from(*is_pending && is_own(entry) && !plan.sends_later);
        // An ordered sum's last round involves no peer, and nor do other calls' later ones.
        let later = if plan.is_ordered { plan.rounds - 1 } else { 0 };
        (*last, *is_pending) = (first + later, !is_own(entry));
        first
    };
    entries.iter().map(first_round).collect()
}

/// Gives each of one communicator's entries the number of other collectives in its launch of NCCL's.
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
        }
        Some((entry, 0))
    })
}
