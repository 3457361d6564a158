//! The ordered all-reduce, in which NCCL's messages move the data and a kernel of ours adds it in rank order.

use super::local::LocalKernels;
use crate::ffi::cuda::{DriverResult, Span};
use crate::ffi::memory::copy;
use crate::ffi::nccl::Status;
use crate::operations::AllGather;
use crate::operations::call::Plan;
use crate::operations::launch_args::LaunchArgs;
use crate::operations::own_kernels::{OwnSum, divisor};
use crate::types::error::Result;
use crate::types::paths::VECTOR_BYTES;

/// A buffer is taken in chunks of this size, with scratch memory for two.
pub(super) const CHUNK_BYTES: usize = 16 << 20;

pub(super) fn plan(sum: OwnSum, ranks: usize, plan: Plan) -> Plan {
    Plan {
        is_compound: true,
        is_ordered: true,
        sends_messages: true,
        rounds: last_round(sum) + 1,
        scratch_bytes: 2 * ranks * part_bytes(sum, 0, ranks),
        ..plan
    }
}

pub(super) fn last_round(sum: OwnSum) -> usize {
    2 * sum.bytes.div_ceil(CHUNK_BYTES)
}

fn chunk_bytes(sum: OwnSum, chunk: usize) -> usize {
    (sum.bytes - chunk * CHUNK_BYTES).min(CHUNK_BYTES)
}

/// Each rank's share of a chunk. The last ones may end in junk, which is never copied out.
fn part_bytes(sum: OwnSum, chunk: usize, ranks: usize) -> usize {
    (chunk_bytes(sum, chunk).div_ceil(ranks)).next_multiple_of(VECTOR_BYTES)
}

/// Each chunk takes two rounds: its parts go to their owners, whose sums then go to all. NCCL sees
/// only the scratch memory, so the buffers' kinds do not matter.
///
/// # Safety
/// The call has its [`plan`] and a second communicator, and the input and output in `args` hold the sum's bytes.
pub(super) unsafe fn enqueue(
    sum: OwnSum,
    kernels: &LocalKernels,
    args: &LaunchArgs,
) -> Result<Status> {
    let divisor = divisor(sum.op, args.size);
    let failed = |error| args.caller.origin.cuda(error);
    let (chunk, ours, stream) = (args.round / 2, args.scratch.address, args.stream_ref());
    let received = ours + args.scratch.bytes as u64 / 2;
    let copy_chunk = |chunk, address, from| -> DriverResult<()> {
        let bytes = chunk_bytes(sum, chunk);
        // SAFETY: the chunk lies in its buffer, and fits half of the scratch memory.
        unsafe { copy(Span { address, bytes }, from, stream) }
    };
    let start = |chunk| (chunk * CHUNK_BYTES) as u64;
    if args.round.is_multiple_of(2) && chunk > 0 {
        copy_chunk(chunk - 1, args.output + start(chunk - 1), ours).map_err(failed)?;
    }
    if args.round == last_round(sum) {
        return Ok(Status::Done);
    }

    let bytes = part_bytes(sum, chunk, args.size);
    let count = bytes / args.data_type.size();
    if args.round.is_multiple_of(2) {
        copy_chunk(chunk, ours, args.input + start(chunk)).map_err(failed)?;
        // SAFETY: each half of the scratch memory has a part for each rank.
        return unsafe {
            (args.apart_at(ours, received)).exchange(args.parts(count), args.parts(count))
        };
    }
    let address = ours + (args.rank * bytes) as u64;
    let (own, parts) = (Span { address, bytes }, (received, args.size));
    // SAFETY: each half of the scratch memory has a part for each rank, of whole vectors.
    unsafe {
        (kernels.sum(args.data_type, parts, divisor, own, stream)).map_err(failed)?;
        AllGather::enqueue(&args.at(address, ours), 0, count)
    }
}
