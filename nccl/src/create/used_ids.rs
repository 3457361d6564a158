//! The ids that this process has joined with. NCCL would hang on a second try.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::os::mutex::lock;
use crate::types::digest::Digest;
use crate::types::error::{Origin, Result};

const ADVICE: &str = "An id serves one communicator: make another with `UniqueId::new`";

/// The size that was given with each id and rank.
static JOINED: Mutex<BTreeMap<(u128, usize), usize>> = Mutex::new(BTreeMap::new());
/// The ids for which every rank has come.
static FORMED: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());

/// With this variable every id is the same, and serves one communicator at a time.
pub(super) fn ids_repeat() -> bool {
    std::env::var_os("NCCL_COMM_ID").is_some()
}

/// No rank's init returns before all have begun theirs, so this refuses none of them.
pub(super) fn mark_formed(ids: &[Digest]) {
    if !ids_repeat() {
        lock(&FORMED).extend(ids.iter().map(|id| id.value()));
    }
}

/// The ranks that one call takes of a communicator.
pub(super) struct JoinedRanks(u128, Vec<usize>);

impl JoinedRanks {
    /// The first of `ids` names the communicator.
    pub fn new(origin: Origin, ids: &[Digest], ranks: Vec<usize>, size: usize) -> Result<Self> {
        let (id, mut joined) = (ids[0].value(), lock(&JOINED));
        if let Some(rank) = ranks.iter().find(|&&rank| joined.contains_key(&(id, rank))) {
            return Err(origin.invalid(format!(
                "this process has already joined as rank {rank} with this id. {ADVICE}"
            )));
        }
        if let Some((_, other)) = joined
            .range((id, 0)..=(id, usize::MAX))
            .next()
            .filter(|(_, other)| **other != size)
        {
            return Err(origin.invalid(format!(
                "`size` is {size}, but this process joined with this id and a size of {other}"
            )));
        }
        if ids.iter().any(|id| lock(&FORMED).contains(&id.value())) {
            return Err(origin.invalid(format!(
                "a communicator has already formed with this id. {ADVICE}"
            )));
        }
        joined.extend(ranks.iter().map(|&rank| ((id, rank), size)));
        Ok(Self(id, ranks))
    }
}

impl Drop for JoinedRanks {
    fn drop(&mut self) {
        if ids_repeat() {
            lock(&JOINED).retain(|(id, rank), _| *id != self.0 || !self.1.contains(rank));
        }
    }
}
