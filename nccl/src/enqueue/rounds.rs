//! The round in which each call of a group begins.
//!
//! A peer may make the same collectives one by one. NCCL runs those of a group in order, but our kernels
//! start at once, and a large ordered sum takes several rounds. So each begins only after those before it.

use std::sync::Arc;

use crate::feature::entry::Entry;

/// Empty if all begin in round 0, as messages always do.
pub(super) fn first_rounds(entries: &[Entry<'_, '_>]) -> Vec<usize> {
    let is_own = |entry: &Entry<'_, '_>| entry.plan.has_peer_kernel || entry.plan.sends_later;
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
        let (_, last, is_pending) = &mut all[index];
        let first = *last + usize::from(entry.plan.has_peer_kernel && *is_pending);
        // Other calls' later rounds involve no peer.
        let later = if entry.plan.sends_later {
            entry.plan.rounds - 1
        } else {
            0
        };
        (*last, *is_pending) = (first + later, !is_own(entry));
        first
    };
    entries.iter().map(first_round).collect()
}
