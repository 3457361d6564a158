//! Whether the ranks agree, and who differs if not.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;

use super::rank_names::named;

const MOST_GROUPS: usize = 16;
const MOST_RUNS: usize = 8;

/// Each distinct value with the ranks that have it, in the order of their lowest. `values` is in
/// rank order.
pub(crate) fn groups<T: Eq + Hash>(values: impl IntoIterator<Item = T>) -> Vec<(T, Vec<usize>)> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for (rank, value) in values.into_iter().enumerate() {
        groups.entry(value).or_default().push(rank);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_unstable_by_key(|(_, ranks)| ranks[0]);
    groups
}

/// An indented line for each group, such as `ranks 0-2: its value`.
pub(crate) fn describe(groups: &[(impl Display, Vec<usize>)]) -> String {
    let line = |(value, ranks): &(_, Vec<_>)| format!("  {}: {value}", briefly(ranks));
    Vec::from_iter(groups.iter().take(MOST_GROUPS).map(line)).join("\n")
}

/// Names ascending ranks, and only counts them beyond the first few runs.
pub(crate) fn briefly(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|left, right| left + 1 == *right);
    let shown = runs.take(MOST_RUNS).map(<[_]>::len).sum();
    let first = named(&ranks[..shown]);
    match ranks.len() - shown {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
