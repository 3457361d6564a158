//! An operation that has been checked.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::launch_args::LaunchArgs;
use super::signature::Signature;
use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::nccl::Status;
use crate::types::buffer::Operand;
use crate::types::error::Result;

/// Makes a call's NCCL calls. It may rely on being given the addresses of the very buffers whose
/// lengths were checked, in their order.
pub trait Enqueue {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status>;

    /// Queues kernels of our own that run before NCCL's.
    fn before(&self, _buffers: &[Span], _: StreamRef<'_>) -> DriverResult<()> {
        Ok(())
    }

    /// Queues those that run after, once NCCL has launched.
    fn after(&self, _buffers: &[Span], _: StreamRef<'_>) -> DriverResult<()> {
        Ok(())
    }

    /// The buffers that only those kernels use, and NCCL never sees.
    fn packed(&self) -> Range<usize> {
        0..0
    }

    /// If the counts differ from peer to peer.
    fn transfers(&self) -> &[Transfer] {
        &[]
    }
}

impl<F: Fn(&LaunchArgs) -> Result<Status>> Enqueue for F {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        self(args)
    }
}

pub struct Call<'a, E: ?Sized> {
    pub(crate) signature: Signature,
    /// The input, then the output. A call may lack either, and a norm has three.
    pub(crate) operands: ArrayVec<Operand<'a>, 3>,
    pub(crate) plan: Plan,
    pub(crate) enqueue: E,
}

/// What a call needs of its launch.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// It makes several NCCL calls, which must share a group.
    pub is_compound: bool,
    pub staging: Staging,
    /// Whether the first operand is an input.
    pub has_input: bool,
    pub has_peer_kernel: bool,
    /// How often it is enqueued. NCCL has launched each round before the next begins.
    pub rounds: usize,
    /// It is an ordered sum, which shares none of NCCL's launches with another collective.
    pub is_ordered: bool,
    /// It is an ordered sum that sends messages of its own.
    pub sends_messages: bool,
    /// Plain memory that the call has to itself.
    pub scratch_bytes: usize,
}

impl Plan {
    /// One NCCL call, on buffers that it writes.
    pub(crate) const SIMPLE: Self = Self {
        is_compound: false,
        staging: Staging::None,
        has_input: false,
        has_peer_kernel: false,
        rounds: 1,
        is_ordered: false,
        sends_messages: false,
        scratch_bytes: 0,
    };
}

/// The mixes of memory kinds that NCCL gets wrong in a call. `memory::staging` avoids them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Staging {
    /// None, since all ranks pass the same kinds.
    None,
    /// A send or a receive, whose peer may pass any kind.
    Message,
    /// A gather or scatter, in which only the root knows the kind of the whole.
    Parts,
    /// An all-to-all, whose input meets the peers' outputs. With gaps it fills only parts of its output.
    AllToAll { has_gaps: bool },
    /// The same, where the input is a copy of the output, since NCCL cannot do it in place.
    AllToAllInPlace,
    /// A broadcast whose input goes to this byte of the output. Other ranks pass only that.
    Broadcast(usize),
}

/// How many elements of an uneven collective go to one peer, and come from it.
pub type Transfer = (usize, usize);

pub(crate) type AnyCall<'a> = Call<'a, dyn Enqueue + 'a>;

impl<E> Call<'_, E> {
    #[inline]
    pub(crate) fn compound(mut self, is_compound: bool) -> Self {
        self.plan.is_compound = is_compound;
        self
    }

    #[inline]
    pub(crate) fn staged(mut self, staging: Staging) -> Self {
        self.plan.staging = staging;
        self
    }
}
