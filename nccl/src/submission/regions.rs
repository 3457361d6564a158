//! Which addresses are registered with a communicator, so that checking mode can compare them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::lock;

#[derive(Default)]
pub(crate) struct Regions(Mutex<BTreeMap<u64, (usize, String)>>);

impl Regions {
    /// `label` is the same on ranks that agree.
    pub(crate) fn insert(&self, start: u64, bytes: usize, label: String) {
        lock(&self.0).insert(start, (bytes, label));
    }

    pub(crate) fn remove(&self, start: u64) {
        lock(&self.0).remove(&start);
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub(super) fn describe(&self, address: u64) -> Option<String> {
        let regions = lock(&self.0);
        let (start, (bytes, label)) = regions.range(..=address).next_back()?;
        (address - start < *bytes as u64).then(|| format!("{label} at byte {}", address - start))
    }
}
