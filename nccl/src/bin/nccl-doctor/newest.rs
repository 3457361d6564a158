//! Choosing among several files of one rank.

use std::collections::BTreeMap;

use super::rank_names::named;

/// One communicator's files: the newest of each rank.
pub struct Newest<T> {
    pub ranks: BTreeMap<usize, T>,
    /// Says which ranks had more.
    pub note: Option<String>,
}

impl<T> Newest<T> {
    pub fn of<M: Ord>(mut files: Vec<T>, rank: fn(&T) -> usize, moment: fn(&T) -> M) -> Self {
        files.sort_by_cached_key(|file| (rank(file), moment(file)));
        let repeated = Vec::from_iter(
            (files.chunk_by(|a, b| rank(a) == rank(b)))
                .filter_map(|same_rank| same_rank.get(1).map(rank)),
        );
        let mut ranks = BTreeMap::new();
        ranks.extend(files.into_iter().map(|file| (rank(&file), file)));
        let note = (!repeated.is_empty()).then(|| {
            format!(
                "{} left several files, of which the newest counts",
                named(&repeated)
            )
        });
        Self { ranks, note }
    }
}
