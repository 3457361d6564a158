//! Which devices a test has. Tests that run at once may each ask for another number.

use std::cell::Cell;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::settings::SETTINGS;

const UNSET: i32 = -1;

static MOST: AtomicI32 = AtomicI32::new(UNSET);

/// Linux's default, in nanoseconds.
const TIMER_SLACK: i32 = 50_000;

thread_local!(static OWN: Cell<Option<i32>> = const { Cell::new(None) });

pub fn set(count: u8) {
    OWN.set(Some(count.into()));
    MOST.fetch_max(count.into(), Ordering::Relaxed);
    static TESTS: AtomicI32 = AtomicI32::new(1);
    let slack = TIMER_SLACK + TESTS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: it takes a number, and only lets this thread's sleeps end some nanoseconds later.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, slack as libc::c_ulong) };
}

/// It differs between tests, since `nccl` takes a failure on a GPU to endanger the GPU's other work.
///
/// A test's number is kept in the timer slack, which new threads inherit, unlike a thread-local.
pub fn uuid(device: i32) -> [u8; 16] {
    // SAFETY: it takes no argument.
    let test = unsafe { libc::prctl(libc::PR_GET_TIMERSLACK) };
    let mut uuid = [device as u8 + 1; 16];
    uuid[12..].copy_from_slice(&test.to_be_bytes());
    uuid
}

/// How many exist.
pub fn most() -> i32 {
    match MOST.load(Ordering::Relaxed) {
        UNSET => SETTINGS.devices,
        most => most,
    }
}

/// How many this thread is told of.
pub fn count() -> i32 {
    OWN.get().unwrap_or_else(most)
}
