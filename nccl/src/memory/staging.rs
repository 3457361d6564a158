//! Keeping from NCCL the buffers that it gets wrong. Such a buffer is *staged*: NCCL is given plain,
//! aligned, temporary memory in its place.

use super::listing::is_nccl_memory;
use super::regions::Regions;
use crate::feature::entry::Entry;
use crate::feature::temporaries::{Copies, Temporaries};
use crate::ffi::cuda::{DriverResult, Span};
use crate::ffi::memory::{can_be_shared, copy};
use crate::operations::call::Staging;
use crate::operations::signature::Kind;
use crate::state::target::StreamTarget;
use crate::types::buffer::Operand;
use crate::types::error::Result;
use crate::workarounds::Fault;

/// NCCL ignores the registration of a message that is small enough for its LL protocol.
fn is_large(target: &StreamTarget, bytes: usize) -> bool {
    let is_tuned = target
        .state
        .workarounds
        .has(Fault::MixedKindsInSmallMessages);
    bytes > if is_tuned { 0 } else { 16 << 10 }
}

/// Whether a message goes straight from or to `buffer`.
pub(crate) fn is_zero_copy(target: &StreamTarget, buffer: &Operand<'_>) -> bool {
    target.is_zero_copy && is_large(target, buffer.bytes()) && is_nccl_memory(buffer.address())
}

/// Refuses a buffer that would not match the registered one at the other end.
#[cold]
pub(super) fn check_zero_copy(entry: &Entry<'_, '_>, regions: &Regions) -> Result<()> {
    let is_plain = |operand: &Operand<'_>| {
        let (address, bytes) = (operand.address(), operand.bytes());
        is_large(entry.target, bytes) && !regions.holds(Span { address, bytes })
    };
    // Without any registered memory, as on an old NCCL, the peers have none either.
    if matches!(entry.plan.staging, Staging::Message | Staging::Parts)
        && !regions.is_empty()
        && entry.operands.iter().any(is_plain)
    {
        return Err(entry.origin().invalid(
            "a `zero_copy` handle needs registered or window memory of this communicator at both \
             ends. Allocate the buffer with `Comm::alloc`, or use the ordinary handle on both ranks",
        ));
    }
    Ok(())
}

/// How many of `entry`'s first buffers go to NCCL's all-reduce, all-gather or reduce-scatter, and
/// how many to each such call. A call's first is its source.
pub(super) fn summed_or_gathered(entry: &Entry<'_, '_>) -> (usize, usize) {
    match entry.signature.kind {
        _ if entry.plan.has_peer_kernel || entry.plan.scratch_bytes > 0 => (0, 1),
        Kind::AllReduce | Kind::AllGather | Kind::ReduceScatter => (entry.operands.len(), 2),
        Kind::AllReduceFused => (entry.operands.len(), 1),
        Kind::AllReduceAddRmsNorm => (1, 1),
        _ => (0, 1),
    }
}

/// Replaces those of `buffers` that NCCL must not be given.
///
/// # Safety
/// As [`Feature::stage`](crate::feature::Feature::stage).
pub(super) unsafe fn stage<'e>(
    entry: &Entry<'e, '_>,
    is_capturing: bool,
    regions: &Regions,
    buffers: &mut [Span],
    temporaries: &mut Temporaries<'e>,
) -> DriverResult<()> {
    let (target, plan, workarounds) = (entry.target, entry.plan, entry.target.state.workarounds);
    let mut replace = |buffer: &mut Span, copies| {
        // SAFETY: it is one of the entry's, and only an output is copied to.
        *buffer = unsafe { temporaries.replace(target, *buffer, copies, (0, buffer.bytes)) }?;
        Ok(())
    };
    // An output is copied back whole, so what the call leaves alone must be there too.
    let copies = |index| match plan.staging {
        Staging::AllToAllInPlace => [Copies::In, Copies::Out][index],
        _ if index == 0 && plan.has_input => Copies::In,
        Staging::AllToAll { has_gaps: true } => Copies::Both,
        Staging::Message | Staging::Parts => Copies::Out,
        _ if plan.has_input => Copies::Out,
        _ => Copies::Both,
    };

    if workarounds.has(Fault::MisalignedLl128) || workarounds.has(Fault::MisalignedWindows) {
        let (len, per_call) = summed_or_gathered(entry);
        for call in buffers[..len].chunks_mut(per_call) {
            let misaligned = misaligned(entry, regions, call);
            (call.iter_mut().enumerate().take(misaligned))
                .try_for_each(|(index, buffer)| replace(buffer, copies(index)))?;
        }
    }

    // Each rank decides from its own pointers whether data goes straight between the buffers, and
    // takes it that its peer decided alike. So what the ranks cannot know of each other is made plain.
    let is_own = |buffer: &Span| regions.holds(*buffer);
    let registers_all = is_capturing && workarounds.has(Fault::CaptureRegisters);
    let may_be_registered =
        |address| is_nccl_memory(address) || registers_all && can_be_shared(address);
    let is_unchecked =
        plan.is_compound || is_capturing || workarounds.has(Fault::MixedKindsInParts);
    let may_be_mixed = workarounds.has(Fault::MixedKinds)
        && match (plan.staging, &mut *buffers) {
            (Staging::Message, _) => !target.is_zero_copy,
            (Staging::Parts, _) => !target.is_zero_copy && is_unchecked,
            (Staging::AllToAllInPlace, _) => is_unchecked,
            (Staging::AllToAll { .. }, all) => is_unchecked && !all.iter().all(is_own),
            (Staging::Broadcast(offset), [src, dst])
                if may_be_registered(dst.address) && !is_own(src) =>
            {
                // In place, the root passes the same kind of memory as the other ranks.
                let from = std::mem::replace(&mut src.address, dst.address + offset as u64);
                // SAFETY: both buffers are acquired, and the input fits there in the output.
                return unsafe { copy(*src, from, target.stream()) };
            }
            _ => false,
        };
    for (index, buffer) in buffers.iter_mut().enumerate() {
        if index == 0 && plan.staging == Staging::AllToAllInPlace
            || may_be_mixed && is_large(target, buffer.bytes) && may_be_registered(buffer.address)
        {
            replace(buffer, copies(index))?;
        }
    }
    Ok(())
}

/// How many of one NCCL call's buffers to stage, from its source on. What all ranks must decide alike
/// depends only on the count and on offsets in windows.
fn misaligned(entry: &Entry<'_, '_>, regions: &Regions, call: &[Span]) -> usize {
    let has_parts = matches!(entry.signature.kind, Kind::AllGather | Kind::ReduceScatter);
    let state = &entry.target.state;
    if state.workarounds.has(Fault::MisalignedLl128) {
        return usize::from(!has_parts && !call[0].address.is_multiple_of(16));
    }
    let windows = || {
        call.iter()
            .filter(|buffer| regions.is_window(buffer.address))
    };
    let longest = call.iter().map(|buffer| buffer.bytes).max().unwrap_or(0);
    if has_parts && !(longest / state.size).is_multiple_of(4)
        || windows().any(|buffer| !buffer.address.is_multiple_of(4))
    {
        return windows().next().map_or(0, |_| call.len());
    }
    usize::from(!call[0].address.is_multiple_of(4) && windows().next().is_some())
}
