//! The ordered path for a small sum: every rank gathers all terms, and adds them up itself.
//!
//! That is one collective of NCCL's. So it connects no pairs of ranks.

use std::ops::Range;

use super::local::LocalKernels;
use crate::ffi::cuda::Span;
use crate::ffi::memory::copy;
use crate::ffi::nccl::Status;
use crate::operations::AllGather;
use crate::operations::call::Plan;
use crate::operations::launch_args::LaunchArgs;
use crate::types::error::Result;
use crate::types::paths::VECTOR_BYTES;

/// Of all ranks' inputs together, which each rank receives.
const MOST_BYTES: usize = 4 << 20;

/// `None` unless a sum whose input has so many `bytes` is small.
pub(super) fn plan(bytes: usize, ranks: usize, plan: Plan) -> Option<Plan> {
    fits(bytes, ranks).then(|| Plan {
        is_compound: true,
        is_ordered: true,
        rounds: 2,
        scratch_bytes: (ranks + 1) * bytes.next_multiple_of(VECTOR_BYTES),
        ..plan
    })
}

pub(super) fn fits(bytes: usize, ranks: usize) -> bool {
    bytes <= MOST_BYTES / ranks
}

/// Gathers in round 0. In round 1 it adds, and copies the bytes `wanted` of the sums `to` their place.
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
    let (terms, padded) = (args.scratch.address, bytes.next_multiple_of(VECTOR_BYTES));
    let slot = |index: usize, bytes| Span {
        address: terms + (index * padded) as u64,
        bytes,
    };
    let (count, sums) = (padded / args.data_type.size(), slot(args.size, padded));
    // SAFETY: the scratch memory has a slot for each rank, and one for the sums.
    unsafe {
        if args.round == 0 {
            copy(slot(args.rank, bytes), args.input, stream).map_err(failed)?;
            return AllGather::enqueue(&args.at(terms, terms), args.rank * count, count);
        }
        let out = Span {
            address: to,
            bytes: wanted.len(),
        };
        (kernels.sum(args.data_type, (terms, args.size), divisor, sums, stream))
            .and_then(|()| copy(out, sums.address + wanted.start as u64, stream))
    }
    .map(|()| Status::Done)
    .map_err(failed)
}
