//! The ordered path without messages: every rank gathers all terms, and adds them up itself.
//!
//! That needs neither connections between pairs of ranks nor a second communicator, but moves more data.

use std::ops::Range;

use super::local::LocalKernels;
use super::ordered::CHUNK_BYTES;
use crate::ffi::cuda::Span;
use crate::ffi::memory::copy;
use crate::ffi::nccl::Status;
use crate::operations::AllGather;
use crate::operations::call::Plan;
use crate::operations::launch_args::LaunchArgs;
use crate::types::error::Result;
use crate::types::paths::VECTOR_BYTES;

/// Of all ranks' inputs together, which each rank receives.
const SMALL_BYTES: usize = 4 << 20;

/// Whether a sum whose input has so many `bytes` is better off here than with messages.
pub(super) fn is_small(bytes: usize, ranks: usize) -> bool {
    bytes <= SMALL_BYTES / ranks
}

/// The most of the input that one round gathers. The scratch memory is no larger than with messages.
fn slot_bytes(bytes: usize, ranks: usize) -> usize {
    (bytes.min(2 * CHUNK_BYTES / (ranks + 1))).next_multiple_of(VECTOR_BYTES)
}

pub(super) fn last_round(bytes: usize, ranks: usize) -> usize {
    bytes.div_ceil(slot_bytes(bytes, ranks))
}

/// `bytes` are the input's, and not 0.
pub(super) fn plan(bytes: usize, ranks: usize, plan: Plan) -> Plan {
    Plan {
        is_compound: true,
        is_ordered: true,
        rounds: last_round(bytes, ranks) + 1,
        scratch_bytes: (ranks + 1) * slot_bytes(bytes, ranks),
        ..plan
    }
}

/// Adds up the chunk that the last round gathered, and gathers the next. The bytes `wanted` of the sums
/// go `to` their place.
///
/// # Safety
/// The call has the [`plan`] for the input's `bytes`, in which `wanted` lies. The stream may write as much
/// at `to`.
pub(super) unsafe fn enqueue(
    kernels: &LocalKernels,
    bytes: usize,
    (wanted, to): (Range<usize>, u64),
    divisor: usize,
    args: &LaunchArgs,
) -> Result<Status> {
    let (failed, stream) = (|error| args.caller.origin.cuda(error), args.stream_ref());
    // What follows a rank's terms is junk, which is never copied out.
    let (terms, padded) = (args.scratch.address, slot_bytes(bytes, args.size));
    let slot = |index: usize, bytes| Span {
        address: terms + (index * padded) as u64,
        bytes,
    };
    let next = args.round * padded;
    let added = next.saturating_sub(padded).max(wanted.start)..next.min(wanted.end);
    if !added.is_empty() {
        let sums = slot(args.size, padded);
        let out = Span {
            address: to + (added.start - wanted.start) as u64,
            bytes: added.len(),
        };
        // SAFETY: the scratch memory has a slot for each rank, and one for the sums. `out` is wanted.
        unsafe {
            (kernels.sum(args.data_type, (terms, args.size), divisor, sums, stream))
                .and_then(|()| copy(out, sums.address + (added.start % padded) as u64, stream))
        }
        .map_err(failed)?;
    }
    if next >= bytes {
        return Ok(Status::Done);
    }
    let (own, count) = (
        slot(args.rank, padded.min(bytes - next)),
        padded / args.data_type.size(),
    );
    // SAFETY: the chunk lies in the input, and the scratch memory has a slot for each rank.
    unsafe {
        copy(own, args.input + next as u64, stream).map_err(failed)?;
        AllGather::enqueue(&args.at(terms, terms), args.rank * count, count)
    }
}
