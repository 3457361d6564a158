//! The calls of a launch.

use std::cell::Cell;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::DriverError;

use crate::control::{Call, LaneId, Launching};
use crate::ffi::cuda::{DriverResult, SharedEvent, Span};
use crate::operations::call::{AnyCall, Enqueue, Plan, Staging};
use crate::operations::signature::Signature;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::target::StreamTarget;
use crate::types::buffer::Operand;
use crate::types::error::{Error, Origin};

/// What the other ranks are told of an entry.
#[derive(Clone, Copy)]
pub(crate) enum CountsAs<'e> {
    Itself,
    /// A round of host values, which leaves nothing on the GPU.
    HostRound,
    /// The same, in which the ranks find out whether their calls differ.
    Comparison,
    /// A replay's.
    Recorded(&'e [(LaneId, Call)]),
}

/// A checked call, and where it goes.
pub(crate) struct Entry<'e, 'a> {
    pub target: &'e StreamTarget,
    pub signature: &'e Signature,
    pub operands: &'e mut [Operand<'a>],
    pub enqueue: &'e dyn Enqueue,
    pub location: &'static Location<'static>,
    pub plan: Plan,
    /// Its number in the history, if it is there already.
    pub sequence: Option<u64>,
    /// The program waits for the launching thread under the deadline.
    pub is_on_helper: bool,
    pub counts_as: CountsAs<'e>,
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
            plan: Plan::SIMPLE,
            sequence: None,
            is_on_helper: false,
            counts_as: CountsAs::Itself,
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
            plan: call.plan,
            ..Self::new(target, signature, &mut call.operands, enqueue, location)
        }
    }

    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        self.signature.kind.name()
    }

    /// How many buffers it is given, of which the last is its scratch memory if it has any.
    #[inline]
    fn buffer_count(&self) -> usize {
        let has_another =
            self.plan.staging == Staging::AllToAllInPlace || self.plan.scratch_bytes > 0;
        self.operands.len() + usize::from(has_another)
    }

    pub(crate) fn origin(&self) -> Origin {
        self.target.state.origin(self.name())
    }
}

/// The calls of a launch that share a communicator and a stream.
pub(crate) struct StreamBatch<'e> {
    pub target: &'e StreamTarget,
    pub is_capturing: bool,
    pub is_replay: bool,
    /// Of its first call.
    pub name: &'static str,
    pub sequence: Cell<Option<u64>>,
    /// From its announcement until NCCL has answered.
    pub launching: Cell<Option<Launching>>,
}

impl<'e> StreamBatch<'e> {
    #[cold]
    pub(crate) fn failed(&self, error: DriverError) -> Error {
        self.state().origin(self.name).cuda(error)
    }

    pub(crate) fn state(&self) -> &'e Arc<CommState> {
        &self.target.state
    }

    pub(crate) fn holds(&self, target: &StreamTarget) -> bool {
        Arc::ptr_eq(self.state(), &target.state) && self.target.stream() == target.stream()
    }
}

/// A batch as a feature sees it, with its handle locked, its context current and its buffers acquired.
pub(crate) struct Launch<'l, 'e, 'a> {
    pub batch: &'l StreamBatch<'e>,
    pub lock: &'l HandleGuard<'e>,
    /// Those of all batches.
    pub entries: &'l [Entry<'e, 'a>],
    pub buffers: &'l [Span],
}

impl<'l, 'e, 'a> Launch<'l, 'e, 'a> {
    /// The batch's own calls, each with the buffers that NCCL is given.
    pub(crate) fn calls(&self) -> impl Iterator<Item = (&'l Entry<'e, 'a>, &'l [Span])> {
        with_buffers(self.entries, self.buffers).filter(|(entry, _)| self.batch.holds(entry.target))
    }
}

/// `buffers` is in the order of the entries.
pub(crate) fn with_buffers<'l, 'e, 'a>(
    entries: &'l [Entry<'e, 'a>],
    mut buffers: &'l [Span],
) -> impl Iterator<Item = (&'l Entry<'e, 'a>, &'l [Span])> {
    entries.iter().map(move |entry| {
        let own;
        (own, buffers) = buffers.split_at(entry.buffer_count());
        (entry, own)
    })
}

/// The event that follows a batch in its stream. It is placed once, by the first that asks.
pub(crate) struct Marker<'l, 'e> {
    pub batch: &'l StreamBatch<'e>,
    /// Whether any of the calls may have reached its stream.
    pub has_launched: bool,
    places: usize,
    placed: Option<DriverResult<u64>>,
}

impl<'l, 'e> Marker<'l, 'e> {
    /// `batch` is not capturing. Its handle is locked, and its context current.
    #[inline(always)]
    pub(crate) fn new(batch: &'l StreamBatch<'e>, has_launched: bool, places: usize) -> Self {
        Self {
            batch,
            has_launched,
            places,
            placed: None,
        }
    }

    /// Returns its number. It uses `lent`, if that is an event.
    #[inline(always)]
    pub(crate) fn place(&mut self, lent: Option<&SharedEvent>) -> DriverResult<u64> {
        let (target, sequence) = (self.batch.target, self.batch.sequence.get());
        let (progress, sequence) = (
            &target.state.progress,
            sequence.filter(|_| self.has_launched),
        );
        if let Some(placed) = self.placed {
            return placed;
        }
        *(self.placed).insert(progress.mark_launch(
            target.stream(),
            &target.cudarc_stream,
            (sequence, self.places),
            lent,
        ))
    }
}
