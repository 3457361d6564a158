//! The locks that every call takes. Each costs one atomic exchange, where a `Mutex` costs two.

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::helper::Backoff;

/// Unlike the lock's own method, this gives up the CPU in a long wait.
#[inline(always)]
pub(super) fn lock<T>(lock: &SpinMutex<T>) -> SpinMutexGuard<'_, T> {
    lock.try_lock().unwrap_or_else(|| until(|| lock.try_lock()))
}

#[cold]
pub(super) fn until<T>(attempt: impl Fn() -> Option<T>) -> T {
    let mut backoff = Backoff::default();
    loop {
        if let Some(taken) = attempt() {
            return taken;
        }
        backoff.pause();
    }
}
