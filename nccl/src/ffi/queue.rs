//! Counting the *places* that this crate's work takes in a stream's queue. A small kernel takes one.

use std::cell::Cell;

thread_local!(static TAKEN: Cell<usize> = const { Cell::new(0) });

/// How many more places a kernel takes for so many bytes of parameters.
pub(crate) const fn for_parameters(bytes: usize) -> usize {
    bytes / 768
}

#[inline(always)]
pub(crate) fn take(places: usize) {
    TAKEN.set(TAKEN.get().wrapping_add(places));
}

/// By this thread so far. The number wraps.
#[inline(always)]
pub(crate) fn taken() -> usize {
    TAKEN.get()
}
