//! Memory that is never freed, only handed to its next user. Freeing waits for every kernel on the
//! GPU, and meanwhile holds up the driver calls with which other threads would end a stuck one.

use std::sync::Mutex;

use crate::os::mutex::lock;

/// Its lock is never held across a driver call.
pub(crate) struct Pool<T>(Mutex<Vec<T>>);

impl<T> Pool<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.0).len()
    }

    /// The newest that `fits`.
    pub(crate) fn take(&self, fits: impl Fn(&T) -> bool) -> Option<T> {
        let mut all = lock(&self.0);
        all.iter().rposition(fits).map(|index| all.remove(index))
    }

    pub(crate) fn take_all(&self, fits: impl Fn(&T) -> bool) -> Vec<T> {
        lock(&self.0).extract_if(.., |item| fits(item)).collect()
    }

    pub(crate) fn put(&self, items: impl IntoIterator<Item = T>) {
        lock(&self.0).extend(items);
    }
}
