//! Getting the memory that NCCL is to be given.
#![allow(unsafe_code)]

use super::buffers::BufferGuard;
use super::check::bind;
use super::failure::Failure;
use super::storage::{List, Storage};
use crate::feature::Features;
use crate::feature::entry::Entry;
use crate::feature::temporaries::Temporaries;
use crate::ffi::cuda::{DriverResult, Span};
use crate::operations::call::Staging;

/// Makes the streams wait for the buffers' earlier uses, and queues what must run before NCCL's
/// kernels. Adds each entry's memory to `spans`.
///
/// # Safety
/// The entries stay borrowed until `guard` is released, which comes after `temporaries` has copied back.
#[inline(always)]
pub(super) unsafe fn acquire<'e>(
    entries: &mut [Entry<'e, '_>],
    guard: &mut BufferGuard<'_, 'e, impl Storage>,
    temporaries: &mut Temporaries<'e>,
    spans: &mut impl List<Span>,
    has_features: bool,
) -> Result<(), Failure> {
    for entry in entries {
        // SAFETY: the contract is the same.
        unsafe { acquire_one(entry, guard, temporaries, spans, has_features) }
            .map_err(|error| Failure::Refused(entry.origin().cuda(error).into()))?;
    }
    Ok(())
}

/// # Safety
/// As [`acquire`].
#[inline(always)]
unsafe fn acquire_one<'e>(
    entry: &mut Entry<'e, '_>,
    guard: &mut BufferGuard<'_, 'e, impl Storage>,
    temporaries: &mut Temporaries<'e>,
    spans: &mut impl List<Span>,
    has_features: bool,
) -> DriverResult<()> {
    let (target, start) = (entry.target, spans.len());
    bind(guard.batches, target)?;
    for operand in &mut *entry.operands {
        // SAFETY: the caller keeps it borrowed.
        spans.push(unsafe { guard.acquire(operand, target) }?);
    }
    if has_features {
        if entry.plan.staging == Staging::AllToAllInPlace {
            spans.push(spans[start]);
        }
        let batch = guard.batches.iter().find(|batch| batch.holds(target));
        let batch = batch.expect("every entry is in a batch");
        for feature in Features::of(&target.state) {
            // SAFETY: these are the entry's buffers, which have just been acquired.
            unsafe { feature.stage(entry, batch, &mut spans[start..], temporaries) }?;
        }
    }
    if entry.plan.scratch_bytes > 0 {
        spans.push(temporaries.allocate(target, entry.plan.scratch_bytes)?);
    }
    entry.enqueue.before(&spans[start..], target.stream())
}
