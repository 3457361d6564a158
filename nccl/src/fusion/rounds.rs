//! A packed call: pack, communicate and unpack, as often as the scratch memory needs.

use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use super::collective::Collective;
use super::packer::{Direction, Packer};
use super::plan;
use crate::comm::Comm;
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::feature::{Feature, Features};
use crate::ffi::cuda::{self, DriverResult, Event, PrivateStream, Span, StreamRef};
use crate::ffi::nccl::Status;
use crate::operations::call::Enqueue;
use crate::operations::launch_args::LaunchArgs;
use crate::operations::signature::Signature;
use crate::os::mutex::try_lock;
use crate::state::comm_state::CommState;
use crate::supervise::abort::abort;
use crate::supervise::locking::with_deadline;
use crate::types::buffer::Operand;
use crate::types::error::Result;

#[derive(Default)]
pub(crate) struct Fusion(Mutex<Option<Scratch>>);

impl Feature for Fusion {
    unsafe fn release(&self, _: &CommState) {
        drop(try_lock(&self.0).and_then(|mut slot| slot.take()));
    }
}

/// The memory that a communicator's fused calls pack into, which streams take in turn.
struct Scratch {
    packer: Packer,
    last_use: Event,
    context: Arc<CudaContext>,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = cuda::bind(&self.context).and_then(|()| {
            let stream = PrivateStream::new()?;
            stream.get().wait(self.last_use.get())?;
            // SAFETY: the stream waits for the last use.
            unsafe { self.packer.free(stream.get()) }
        });
    }
}

/// Launches a checked call with enough small buffers, on a stream that is bound and not capturing.
pub(super) fn run(
    comm: &Comm,
    collective: Collective,
    signature: &Signature,
    operands: &mut [Operand<'_>],
    location: &'static Location<'static>,
) -> Result<()> {
    let (state, stream, name) = (
        &comm.target.state,
        comm.target.stream(),
        signature.kind.name(),
    );
    let failed = |error| state.origin(name).cuda(error);
    // The lock also keeps the rounds of another thread's call from coming between these.
    let Fusion(slot) = Features::get(state);
    let mut slot = with_deadline(state, name, comm.target.has_deadline, || try_lock(slot))?;
    let scratch = match &mut *slot {
        Some(scratch) => scratch,
        empty => empty.insert(Scratch {
            last_use: Event::new().map_err(failed)?,
            packer: Packer::new(&state.context, stream).map_err(failed)?,
            context: Arc::clone(&state.context),
        }),
    };
    stream.wait(scratch.last_use.get()).map_err(failed)?;

    // Large buffers go with the first round, and the last few small ones with the last.
    let is_small = |operand: &Operand<'_>| plan::is_small(operand.bytes());
    if !operands.is_sorted_by_key(is_small) {
        operands.sort_by_key(is_small);
    }
    let large = operands.partition_point(|operand| !is_small(operand));
    let rounds = plan::rounds(operands[large..].iter().map(Operand::bytes));
    let outcome = rounds.iter().enumerate().try_for_each(|(index, plan)| {
        let packed = large + plan.buffers.start..large + plan.buffers.end;
        let start = if index == 0 { 0 } else { packed.start };
        let end = if index + 1 == rounds.len() {
            operands.len()
        } else {
            packed.end
        };
        let round = Round {
            collective,
            rank: state.rank,
            packer: &scratch.packer,
            packed: packed.start - start..packed.end - start,
            bytes: plan.bytes,
        };
        let launched = enqueue(&mut [Entry {
            plan: collective.plan(1 + end - start - packed.len()),
            ..Entry::new(
                &comm.target,
                signature,
                &mut operands[start..end],
                &round,
                location,
            )
        }]);
        // The peers may have part of the result, so this rank cannot just try again.
        launched.map_err(|error| {
            if index == 0 {
                error
            } else {
                abort(state, error)
            }
        })
    });
    if (cuda::bind(&state.context).and_then(|()| scratch.last_use.get().record(stream))).is_err() {
        // Nothing tells when it is free again, so the next call gets new memory.
        std::mem::forget(slot.take());
    }
    outcome
}

/// One launch of a packed call.
struct Round<'r> {
    collective: Collective,
    rank: usize,
    packer: &'r Packer,
    /// Which of the launch's buffers are packed, and into how many bytes.
    packed: Range<usize>,
    bytes: usize,
}

impl Round<'_> {
    fn copy(&self, direction: Direction, all: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        // SAFETY: the buffers are acquired, the stream has the scratch memory, and a round fits it.
        unsafe { (self.packer).copy(direction, &all[self.packed.clone()], stream) }
    }
}

impl Enqueue for Round<'_> {
    fn packed(&self) -> Range<usize> {
        self.packed.clone()
    }

    fn before(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        if self.collective.reads_on(self.rank) {
            self.copy(Direction::Pack, buffers, stream)?;
        }
        Ok(())
    }

    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        let scratch = Span {
            address: self.packer.scratch(),
            bytes: self.bytes,
        };
        let unpacked =
            (args.buffers[..self.packed.start].iter()).chain(&args.buffers[self.packed.end..]);
        // SAFETY: each is an output of the call, or the scratch memory, which the stream has.
        unsafe { (self.collective).enqueue_each(args, unpacked.chain([&scratch])) }
    }

    fn after(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        if self.collective.writes_on(self.rank) {
            self.copy(Direction::Unpack, buffers, stream)?;
        }
        Ok(())
    }
}
