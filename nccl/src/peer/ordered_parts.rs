//! The ordered reduce and reduce-scatter, which add as [the ordered all-reduce](super::ordered) does.

use super::local::LocalKernels;
use super::ordered::CHUNK_BYTES;
use crate::ffi::cuda::Span;
use crate::ffi::memory::copy;
use crate::ffi::nccl::Status;
use crate::operations::call::Plan;
use crate::operations::launch_args::{LaunchArgs, Part};
use crate::types::error::Result;
use crate::types::paths::VECTOR_BYTES;

/// `bytes` are those of the longest part, and not 0. A round takes one *slice* of each part.
pub(super) fn plan(bytes: usize, ranks: usize, plan: Plan) -> Plan {
    let slice = bytes
        .min(CHUNK_BYTES.div_ceil(ranks))
        .next_multiple_of(VECTOR_BYTES);
    Plan {
        is_compound: true,
        is_ordered: true,
        sends_messages: true,
        rounds: 1 + bytes.div_ceil(slice),
        scratch_bytes: 2 * ranks * slice,
        ..plan
    }
}

/// Adds up the slices that came in the last round, and sends the next to their owners. As in the
/// all-reduce, NCCL sees only the scratch memory.
///
/// # Safety
/// The call has its [`plan`] and a second communicator. The parts make up the input, with at most one for each rank, and this rank
/// may write as much as its part at `own`.
pub(super) unsafe fn enqueue(
    kernels: &LocalKernels,
    (parts, own): (&[Part], u64),
    divisor: usize,
    args: &LaunchArgs,
) -> Result<Status> {
    let (size, round, stream) = (args.data_type.size(), args.round, args.stream_ref());
    let own_part = parts.iter().find(|(rank, _)| *rank == args.rank);
    let failed = |error| args.caller.origin.cuda(error);
    let (ours, slice) = (args.scratch.address, args.scratch.bytes / 2 / args.size);
    let received = ours + (args.size * slice) as u64;
    let bytes_of = |(_, part): &Part, round: usize| {
        (part.len() * size).saturating_sub(round * slice).min(slice)
    };
    // Messages are whole vectors. What follows a slice is junk, which is never copied out.
    let padded = |bytes: usize| bytes.next_multiple_of(VECTOR_BYTES);
    let own_bytes = |round| own_part.map_or(0, |part| bytes_of(part, round));

    if let Some(last) = round.checked_sub(1).filter(|&last| own_bytes(last) > 0) {
        let (address, bytes) = (own + (last * slice) as u64, own_bytes(last));
        let sums = Span {
            address: ours,
            bytes: padded(bytes),
        };
        // SAFETY: each half of the scratch memory has a slice for each rank, and this one lies in the output.
        unsafe {
            (kernels.sum(args.data_type, (received, args.size), divisor, sums, stream))
                .and_then(|()| copy(Span { address, bytes }, ours, stream))
        }
        .map_err(failed)?;
    }
    let mut sent = Vec::new();
    for part @ (rank, range) in parts.iter().filter(|part| bytes_of(part, round) > 0) {
        let (start, bytes) = (rank * slice, bytes_of(part, round));
        let (address, from) = (
            ours + start as u64,
            args.input(range.start) as u64 + (round * slice) as u64,
        );
        // SAFETY: the slice lies in the input, and the scratch memory has room for each rank's.
        unsafe { copy(Span { address, bytes }, from, stream) }.map_err(failed)?;
        sent.push((*rank, start / size..(start + padded(bytes)) / size));
    }
    let terms = (args.parts(padded(own_bytes(round)) / size)).filter(|(_, term)| !term.is_empty());
    // SAFETY: each half of the scratch memory has a slice for each rank.
    unsafe { args.apart_at(ours, received).exchange(sent, terms) }
}
