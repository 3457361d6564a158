//! Launching a fused call: pack, communicate and unpack, as often as the scratch memory needs.

use std::borrow::Cow;
use std::panic::Location;

use super::plan;
use crate::Comm;
use crate::ffi::cuda::Span;
use crate::ffi::nccl::Status;
use crate::ffi::packer::{Direction, Packer};
use crate::operations::Site;
use crate::submission::launch::Entry;
use crate::submission::ordering::holding;
use crate::submission::scratch::Scratch;
use crate::submission::{lock, submit_one};
use crate::values::buffer::Operand;
use crate::values::error::{Error, Result};
use crate::values::signature::Signature;

/// A call whose buffers are checked, on a lane that is admitted.
pub(super) struct Fusion<'c> {
    pub comm: &'c Comm,
    pub signature: Signature,
    pub packs: bool,
    pub unpacks: bool,
    pub location: &'static Location<'static>,
}

impl Fusion<'_> {
    /// `enqueue` is given a site and a count for each call that NCCL is to make.
    pub(super) fn run(
        &self,
        mut buffers: Vec<Operand<'_>>,
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<()> {
        let lane = &self.comm.lane;
        holding(lane, self.signature.name, &mut buffers, |spans| {
            let is_small = |span: &Span| plan::is_small(span.bytes);
            let count = spans.iter().filter(|span| is_small(span)).count();
            if count < plan::FEWEST_PACKED {
                return self.communicate(spans, false, &enqueue).map(drop);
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
            let packer =
                Scratch::acquire(&mut scratch, lane).map_err(|error| self.failed(error))?;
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
        })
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
        let sequence = self.communicate(pieces, true, enqueue)?;
        if self.unpacks {
            copy(Direction::Unpack)?;
        }
        Ok(sequence)
    }

    fn communicate(
        &self,
        pieces: &[Span],
        continues: bool,
        enqueue: impl Fn(&Site, usize) -> Result<Status>,
    ) -> Result<u64> {
        let lane = &self.comm.lane;
        let each = |at: &Site| {
            let shift = at.data_type.size().ilog2();
            for &Span { address, bytes } in pieces.iter().filter(|piece| piece.bytes > 0) {
                enqueue(
                    &Site {
                        input: address,
                        output: address,
                        ..*at
                    },
                    bytes >> shift,
                )?;
            }
            Ok(Status::Done)
        };
        let mut call = lane
            .shared
            .rules()
            .call(self.signature, None, None, each)?
            .compound(true);
        let mut entry = Entry::new(lane, &mut call, self.location);
        (entry.is_admitted, entry.continues) = (true, continues);
        submit_one(&mut entry).map(|()| entry.sequence)
    }

    fn failed(&self, error: cudarc::driver::DriverError) -> Error {
        self.comm
            .lane
            .shared
            .origin(self.signature.name)
            .cuda(error)
    }
}
