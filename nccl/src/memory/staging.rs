//! Keeping from NCCL the buffers that it gets wrong. Such a buffer is *staged*: NCCL is given plain,
//! aligned, temporary memory in its place.

use super::regions::Regions;
use crate::feature::entry::Entry;
use crate::feature::temporaries::{Buffers, Copies};
use crate::ffi::cuda::{DriverResult, Span};
use crate::ffi::memory::can_be_shared;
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

/// Whether `buffer` is large enough to go direct, and if so whether it is registered.
pub(super) fn is_direct(
    target: &StreamTarget,
    regions: &Regions,
    buffer: &Operand<'_>,
) -> Option<bool> {
    let (address, bytes) = (buffer.address(), buffer.bytes());
    is_large(target, bytes).then(|| regions.holds(Span { address, bytes }))
}

/// Refuses a buffer that would not match the registered one at the other end.
#[cold]
pub(super) fn check_zero_copy(entry: &Entry<'_, '_>, regions: &Regions) -> Result<()> {
    let is_plain = |buffer| is_direct(entry.target, regions, buffer) == Some(false);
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

/// Replaces those of the call's buffers that NCCL must not be given.
pub(super) fn stage(call: &mut Buffers<'_, '_, '_>, regions: &Regions) -> DriverResult<()> {
    let (entry, target) = (call.entry, call.entry.target);
    let (plan, workarounds) = (entry.plan, target.state.workarounds);
    // An output is copied back whole, so what the call leaves alone must be there too.
    let copies = |index| match plan.staging {
        Staging::AllToAllInPlace => [Copies::In, Copies::Out][index],
        _ if index == 0 && plan.has_input => Copies::In,
        Staging::AllToAll { has_gaps: true } => Copies::Both,
        Staging::Message | Staging::Parts => Copies::Out,
        _ if plan.has_input => Copies::Out,
        _ => Copies::Both,
    };

    if call.is_capturing && may_start_early(entry, regions, call.spans()) {
        return (0..call.spans().len()).try_for_each(|index| call.replace(index, copies(index)));
    }

    if workarounds.has(Fault::MisalignedLl128) || workarounds.has(Fault::MisalignedWindows) {
        let (len, per_call) = summed_or_gathered(entry);
        let packed = entry.enqueue.packed();
        for first in (0..len)
            .step_by(per_call)
            .filter(|first| !packed.contains(first))
        {
            let spans = &call.spans()[first..len.min(first + per_call)];
            for index in first..first + misaligned(entry, regions, spans) {
                call.replace(index, copies(index))?;
            }
        }
    }

    // Each rank decides from its own pointers whether data goes straight between the buffers, and
    // takes it that its peer decided alike. So what the ranks cannot know of each other is made plain.
    let is_own = |buffer: &Span| regions.holds(*buffer);
    let registers_all = call.is_capturing && workarounds.has(Fault::CaptureRegisters);
    let may_be_registered =
        |buffer: &Span| is_own(buffer) || registers_all && can_be_shared(buffer.address);
    let is_unchecked =
        plan.is_compound || call.is_capturing || workarounds.has(Fault::MixedKindsInParts);
    let may_be_mixed = workarounds.has(Fault::MixedKinds)
        && match (plan.staging, call.spans()) {
            (Staging::Message, _) => true,
            (Staging::Parts | Staging::AllToAllInPlace, _) => is_unchecked,
            (Staging::AllToAll { .. }, all) => is_unchecked && !all.iter().all(is_own),
            // In place, the root passes the same kind of memory as the other ranks.
            (Staging::Broadcast(offset), [src, dst]) if may_be_registered(dst) && !is_own(src) => {
                return call.move_input(offset);
            }
            _ => false,
        };
    let skips_copies = target.is_zero_copy
        && match plan.staging {
            // A message is compared only after its launch, so checking mode keeps it harmless.
            Staging::Message => !target.state.params.settings.check,
            staging => staging == Staging::Parts,
        };
    for index in 0..call.spans().len() {
        let buffer = call.spans()[index];
        if skips_copies && is_own(&buffer) {
            continue;
        }
        if index == 0 && plan.staging == Staging::AllToAllInPlace
            || may_be_mixed && is_large(target, buffer.bytes) && may_be_registered(&buffer)
        {
            call.replace(index, copies(index))?;
        }
    }
    Ok(())
}

/// Whether copy engines may run the call. All ranks find the same, as their outputs are alike.
fn may_start_early(entry: &Entry<'_, '_>, regions: &Regions, call: &[Span]) -> bool {
    let (state, kind) = (&entry.target.state, entry.signature.kind);
    let is_chosen = |output: &Span| match kind {
        Kind::AllGather if output.bytes / state.size > 8 << 20 => {
            state.workarounds.has(Fault::LargeGathersStartEarly)
        }
        Kind::AllGather | Kind::AllToAll | Kind::Gather | Kind::Scatter => {
            state.workarounds.has(Fault::CopyEnginesStartEarly)
        }
        _ => false,
    };
    !entry.plan.is_compound
        && !entry.plan.has_peer_kernel
        && (call.last()).is_some_and(|output| {
            output.bytes > 0 && is_chosen(output) && regions.is_window(output.address)
        })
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
