//! Counting the *places* that this crate's work takes in a stream's queue. A copy or a kernel
//! takes one, and a kernel with some KiB of parameters up to two.

use std::cell::Cell;

thread_local!(static TAKEN: Cell<usize> = const { Cell::new(0) });

#[inline(always)]
pub(crate) fn take(places: usize) {
    TAKEN.set(TAKEN.get().wrapping_add(places));
}

/// By this thread so far. The number wraps.
#[inline(always)]
pub(crate) fn taken() -> usize {
    TAKEN.get()
}
