//! Getting the memory that NCCL is to be given.
#![allow(unsafe_code)]

use super::buffers::{BufferGuard, PerBuffer};
use super::check::bind;
use super::failure::Failure;
use crate::feature::Joined;
use crate::feature::entry::Entry;
use crate::feature::temporaries::{Buffers, Temporaries};
use crate::ffi::cuda::Span;
use crate::operations::call::Staging;

/// Makes the streams wait for the buffers' earlier uses, and queues what must run before NCCL's
/// kernels. Adds each call's memory to `spans`.
///
/// # Safety
/// The entries stay borrowed until `guard` is released, which comes after `temporaries` has copied back.
#[inline(always)]
pub(super) unsafe fn acquire<'e>(
    entries: &mut [Entry<'e, '_>],
    guard: &mut BufferGuard<'_, 'e>,
    temporaries: &mut Temporaries<'e>,
    spans: &mut PerBuffer<Span>,
    joined: Joined,
) -> Result<(), Failure> {
    for entry in entries {
        let origin = entry.origin();
        let failed = |error| Failure::Refused(origin.cuda(error).into());
        let (target, start) = (entry.target, spans.len());
        bind(guard.batches, target).map_err(failed)?;
        for operand in &mut *entry.operands {
            // SAFETY: the caller keeps it borrowed.
            spans.push(unsafe { guard.acquire(operand, target) }.map_err(failed)?);
        }
        if joined != Joined::NONE {
            if entry.plan.staging == Staging::AllToAllInPlace {
                spans.push(spans[start]);
            }
            let (is_capturing, spans) = (guard.batches[0].is_capturing, &mut spans[start..]);
            // SAFETY: these are the entry's buffers, which have just been acquired.
            let mut call = unsafe { Buffers::new(entry, is_capturing, spans, temporaries) };
            for feature in joined.of(&target.state) {
                feature.stage(&mut call).map_err(failed)?;
            }
        }
        if entry.plan.scratch_bytes > 0 {
            spans.push(
                temporaries
                    .allocate(target, entry.plan.scratch_bytes)
                    .map_err(failed)?,
            );
        }
        entry
            .enqueue
            .before(&spans[start..], target.stream())
            .map_err(failed)?;
    }
    Ok(())
}
