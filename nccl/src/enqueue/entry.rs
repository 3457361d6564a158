//! The calls of a launch.

use std::ops::DerefMut;
use std::panic::Location;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::operations::call::{AnyCall, Enqueue, Staging};
use crate::operations::signature::{Kind, Signature};
use crate::state::comm_state::CommState;
use crate::state::target::StreamTarget;
use crate::types::buffer::{INLINE_BUFFERS, Operand};
use crate::types::error::Origin;

/// A checked call, and where it goes.
pub(crate) struct Entry<'e, 'a> {
    pub target: &'e StreamTarget,
    pub signature: &'e Signature,
    pub operands: &'e mut [Operand<'a>],
    pub enqueue: &'e dyn Enqueue,
    pub location: &'static Location<'static>,
    /// As in [`Call`](crate::operations::call::Call).
    pub is_compound: bool,
    pub staging: Staging,
    pub has_input: bool,
    pub rounds: usize,
    pub scratch_bytes: usize,
    pub has_peer_kernel: bool,
    /// Its number in the history, if it is there already.
    pub sequence: Option<u64>,
    /// The program waits for the launching thread under the deadline.
    pub is_on_helper: bool,
}

impl<'e, 'a> Entry<'e, 'a> {
    #[inline]
    pub(crate) fn new(
        target: &'e StreamTarget,
        signature: &'e Signature,
        operands: &'e mut [Operand<'a>],
        enqueue: &'e dyn Enqueue,
        location: &'static Location<'static>,
    ) -> Self {
        Self {
            target,
            signature,
            operands,
            enqueue,
            location,
            is_compound: false,
            staging: Staging::None,
            has_input: false,
            rounds: 1,
            scratch_bytes: 0,
            has_peer_kernel: false,
            sequence: None,
            is_on_helper: false,
        }
    }

    #[inline]
    pub(crate) fn of(
        target: &'e StreamTarget,
        call: &'e mut AnyCall<'a>,
        location: &'static Location<'static>,
    ) -> Self {
        let (signature, enqueue) = (&call.signature, &call.enqueue);
        Self {
            is_compound: call.is_compound,
            staging: call.staging,
            has_input: call.has_input,
            rounds: call.rounds,
            scratch_bytes: call.scratch_bytes,
            has_peer_kernel: call.has_peer_kernel,
            ..Self::new(target, signature, &mut call.operands, enqueue, location)
        }
    }

    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        self.signature.kind.name()
    }

    /// How many buffers it is given, of which the last is its scratch memory if it has any.
    #[inline]
    pub(super) fn buffer_count(&self) -> usize {
        let has_another = self.staging == Staging::AllToAllInPlace || self.scratch_bytes > 0;
        self.operands.len() + usize::from(has_another)
    }

    /// Whether it may run the kernel that uses the communicator's inbox.
    #[inline]
    pub(super) fn may_use_inbox(&self) -> bool {
        let is_replay = self.signature.kind == Kind::Replay;
        self.has_peer_kernel || is_replay && self.target.state.kernels.peer.get().is_some()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.target.state.origin(self.name())
    }
}

/// The calls of a launch that share a communicator and a stream.
pub(crate) struct StreamBatch<'e> {
    pub target: &'e StreamTarget,
    pub is_capturing: bool,
    pub(super) is_replay: bool,
    /// Of its first call.
    pub(super) name: &'static str,
    pub(super) sequence: Option<u64>,
}

impl<'e> StreamBatch<'e> {
    pub(super) fn state(&self) -> &'e Arc<CommState> {
        &self.target.state
    }

    pub(super) fn holds(&self, target: &StreamTarget) -> bool {
        Arc::ptr_eq(self.state(), &target.state) && self.target.stream() == target.stream()
    }
}

pub(crate) trait List<T>: Default + DerefMut<Target = [T]> {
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

/// Where a launch keeps its lists.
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
