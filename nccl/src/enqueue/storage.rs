//! Where a launch keeps its lists.

use std::ops::DerefMut;

use arrayvec::ArrayVec;

use crate::types::buffer::INLINE_BUFFERS;

pub(super) trait List<T>: Default + DerefMut<Target = [T]> {
    fn push(&mut self, item: T);
}

impl<T> List<T> for Vec<T> {
    fn push(&mut self, item: T) {
        self.push(item);
    }
}

impl<T, const N: usize> List<T> for ArrayVec<T, N> {
    #[inline(always)]
    fn push(&mut self, item: T) {
        self.push(item);
    }
}

pub(super) trait Storage {
    type PerEntry<T>: List<T>;
    type PerBuffer<T>: List<T>;

    /// Returns `batches`, which is not empty. If it knows their number, the compiler removes the loops.
    #[inline(always)]
    fn counted<T>(batches: &[T]) -> &[T] {
        batches
    }
}

/// For a lone call, which must not allocate.
pub(super) struct Stack;

impl Storage for Stack {
    type PerEntry<T> = ArrayVec<T, 1>;
    type PerBuffer<T> = ArrayVec<T, INLINE_BUFFERS>;

    #[inline(always)]
    fn counted<T>(batches: &[T]) -> &[T] {
        &batches[..1]
    }
}

pub(super) struct Heap;

impl Storage for Heap {
    type PerEntry<T> = Vec<T>;
    type PerBuffer<T> = Vec<T>;
}
