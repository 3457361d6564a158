//! The lock that every call takes. It costs one atomic exchange, where a `Mutex` costs two.

use try_lock::{Locked, TryLock};

use super::helper::Backoff;

#[inline(always)]
pub(super) fn lock<T>(lock: &TryLock<T>) -> Locked<'_, T> {
    lock.try_lock().unwrap_or_else(|| wait_for(lock))
}

#[cold]
fn wait_for<T>(lock: &TryLock<T>) -> Locked<'_, T> {
    let mut backoff = Backoff::default();
    loop {
        backoff.pause();
        if let Some(locked) = lock.try_lock() {
            return locked;
        }
    }
}
