//! Launching a fused call: pack, communicate and unpack, as often as the scratch memory needs.

use std::borrow::Cow;
use std::panic::Location;

use super::plan;
use crate::Comm;
use crate::ffi::cuda::Span;
use crate::ffi::nccl::Status;
use crate::ffi::packer::{Direction, Packer};
use crate::operations::Site;
use crate::submission::direct::{MarkedBy, submit_admitted};
use crate::submission::lock;
use crate::submission::ordering::holding;
use crate::submission::scratch::Scratch;
use crate::values::buffer::Operand;
use crate::values::error::{Error, Result};
use crate::values::signature::Signature;

/// A call whose buffers are checked, on a lane that is admitted.
pub(super) struct Fusion<'c> {
    pub comm: &'c Comm,
    pub signature: Signature,
    pub packs: bool,
    pub unpacks: bool,
    /// Each use of `enqueue` makes several NCCL calls.
    pub compound: bool,
    pub location: &'static Location<'static>,
}

impl Fusion<'_> {
    /// `enqueue` is given a site and a count for each call that NCCL is to make.
    #[inline(always)]
    pub(super) fn run(
        &self,
        buffers: &mut [Operand<'_>],
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<()> {
        holding(
            &self.comm.lane,
            self.signature.name,
            buffers,
            #[inline(always)]
            |spans| {
                if spans.len() < plan::FEWEST_PACKED {
                    self.communicate(spans, MarkedBy::Launch, &enqueue)
                        .map(drop)
                } else {
                    self.run_many(spans, &enqueue)
                }
            },
        )
    }

    #[inline(never)]
    fn run_many(
        &self,
        spans: &[Span],
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<()> {
        let lane = &self.comm.lane;
        let is_small = |span: &Span| plan::is_small(span.bytes);
        let count = spans.iter().filter(|span| is_small(span)).count();
        if count < plan::FEWEST_PACKED {
            return self
                .communicate(spans, MarkedBy::Launch, &enqueue)
                .map(drop);
        }
        let (small, mut pieces): (Cow<'_, [Span]>, Vec<_>) = if count == spans.len() {
            (spans.into(), Vec::new())
        } else {
            let (small, large): (Vec<_>, _) = spans.iter().copied().partition(is_small);
            (small.into(), large)
        };
        let rounds = plan::rounds(small.iter().map(|span| span.bytes));
        pieces.extend(&small[rounds.last().map_or(0, |round| round.buffers.end)..]);
        let mut scratch = lock(&self.comm.owner.scratch);
        let packer = Scratch::acquire(&mut scratch, lane).map_err(|error| self.failed(error))?;
        let _marking = lane.shared.progress.marking();
        for (index, round) in rounds.iter().enumerate() {
            pieces.push(Span {
                address: packer.scratch(),
                bytes: round.bytes,
            });
            let outcome = self.round(packer, &small[round.buffers.clone()], &pieces, &enqueue);
            let marked = lane.place_marker(*outcome.as_ref().unwrap_or(&0));
            match outcome.and(marked.map_err(|error| self.failed(error))) {
                // The direct buffers went with the first round.
                Ok(()) => pieces.clear(),
                Err(error) if index == 0 && !matches!(error, Error::Cuda { .. }) => {
                    return Err(error);
                }
                // The peers may have part of the result, so this rank cannot just try again.
                Err(error) => return Err(lane.shared.kill(error)),
            }
        }
        Ok(())
    }

    /// Returns the call's sequence number.
    fn round(
        &self,
        packer: &Packer,
        packed: &[Span],
        pieces: &[Span],
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<u64> {
        let copy = |direction| {
            // SAFETY: the buffers are held, the scratch memory is acquired, and a round fits it.
            unsafe { packer.copy(direction, packed, self.comm.lane.visible()) }
                .map_err(|error| self.failed(error))
        };
        if self.packs {
            copy(Direction::Pack)?;
        }
        let sequence = self.communicate(pieces, MarkedBy::Caller, enqueue)?;
        if self.unpacks {
            copy(Direction::Unpack)?;
        }
        Ok(sequence)
    }

    #[inline(always)]
    fn communicate(
        &self,
        pieces: &[Span],
        marked_by: MarkedBy,
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<u64> {
        let lane = &self.comm.lane;
        let call = lane.shared.rules().call(
            self.signature,
            None,
            None,
            #[inline(always)]
            |at: &Site| {
                let (shift, mut status) = (at.data_type.size().ilog2(), Status::Done);
                for &Span { address, bytes } in pieces.iter().filter(|piece| piece.bytes > 0) {
                    let at = Site {
                        input: address,
                        output: address,
                        ..*at
                    };
                    status = enqueue(&at, bytes >> shift)?;
                }
                Ok(status)
            },
        )?;
        let call = call.compound(self.compound || pieces.len() > 1);
        submit_admitted(lane, call, self.location, false, marked_by)
    }

    fn failed(&self, error: cudarc::driver::DriverError) -> Error {
        self.comm
            .lane
            .shared
            .origin(self.signature.name)
            .cuda(error)
    }
}
