//! Telling the other ranks of a launch, before NCCL is given it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::failure::Failure;
use super::rounds::with_company;
use crate::control::{Call, Calls, LaneId, Place};
use crate::feature::Features;
use crate::feature::entry::{CountsAs, Entry, StreamBatch};
use crate::operations::signature::{Kind, Peers, Signature};
use crate::supervise::abort::mark_cancelled;
use crate::supervise::diagnosis;
use crate::types::digest::mix;
use crate::types::error::Error;

/// Announces each communicator's part, in its first batch. The handles are locked. It fails if another
/// rank has already made a different call.
#[inline(always)]
pub(super) fn announce(
    entries: &[Entry<'_, '_>],
    batches: &[StreamBatch<'_>],
) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for (index, batch) in batches.iter().enumerate() {
        let is_first = index == 0 || !Arc::ptr_eq(batches[index - 1].state(), batch.state());
        if is_first && announce_one(entries, batch, batch.is_replay && batches.len() > 1) {
            outcome = Err(differs(batch));
        }
    }
    if batches.len() > 1 {
        // NCCL may launch a group's communicators in any order, so each can be held up by the others.
        let launched = batches.iter().filter(|batch| !batch.is_capturing);
        launched.for_each(|batch| batch.state().channel.follow_all());
    }
    outcome
}

/// Returns whether the calls differ. Inlined, it would crowd the other stages out of their registers.
#[inline(never)]
fn announce_one(entries: &[Entry<'_, '_>], batch: &StreamBatch<'_>, is_mixed: bool) -> bool {
    let (state, is_counted) = (batch.state(), !batch.is_capturing);
    let is_on_host = matches!(
        entries[0].counts_as,
        CountsAs::HostRound | CountsAs::Comparison
    );
    let launching = state.channel.announce(
        is_counted && !is_on_host,
        is_mixed,
        #[inline(always)]
        |calls: &mut Calls<'_>| {
            let is_unseen = !is_counted && batch.target.recording.is_none();
            calls_of_all(
                (entries.iter()).filter(|it| Arc::ptr_eq(&it.target.state, state)),
                #[inline(always)]
                |lane, call| {
                    if is_unseen && matches!(lane, LaneId::To(_) | LaneId::From(_)) {
                        calls.stop_counting(lane);
                    }
                    calls.add(lane, call, is_counted)
                },
            );
        },
    );
    state.progress.launch.set_ticket(launching.ticket);
    batch.launching.set(Some(launching));
    launching.differs
}

#[cold]
fn differs(batch: &StreamBatch<'_>) -> Failure {
    let failure = batch.state().channel.failure().expect("it is what differs");
    Failure::Differs(diagnosis::of_failure(batch.state(), batch.name, failure).into())
}

/// Tells the channels what NCCL made of the launch. After a panic nobody does, so waits only take
/// the longer way.
#[inline(always)]
pub(super) fn announce_end(batches: &[StreamBatch<'_>], outcome: &Result<(), Failure>) {
    for batch in batches {
        let Some(launching) = batch.launching.take() else {
            continue;
        };
        // When NCCL cannot connect, it cancels the communicator's earlier kernels unasked.
        if let Err(Failure::Fatal(error)) = outcome
            && let Error::Nccl { .. } = **error
        {
            mark_cancelled(batch.state(), error);
        }
        // In a capture, NCCL chooses by memory that is not compared.
        let is_known = outcome.is_ok() && !batch.is_capturing;
        let is_refused = matches!(outcome, Err(Failure::Refused(_)));
        (batch.state().channel).launched(launching, is_known, is_refused);
    }
}

/// As [`calls_of`], for one communicator's entries in a launch.
#[inline(always)]
pub(crate) fn calls_of_all<'l, 'e: 'l, 'a: 'e>(
    entries: impl Iterator<Item = &'l Entry<'e, 'a>> + Clone,
    mut add: impl FnMut(LaneId, &Call),
) {
    for (entry, company) in with_company(entries) {
        calls_of(entry, company, &mut add);
    }
}

/// Gives `add` what other ranks must match: a collective, or each end of a message.
#[inline(always)]
pub(crate) fn calls_of(entry: &Entry<'_, '_>, company: u32, mut add: impl FnMut(LaneId, &Call)) {
    let call = Call {
        company,
        ..call_of(entry)
    };
    let is_plain = matches!(entry.counts_as, CountsAs::Itself)
        && !entry.signature.has_messages()
        && !entry.target.state.has_registered.load(Ordering::Relaxed)
        && entry.operands.iter().all(|buffer| buffer.layout == 0);
    match is_plain {
        true => add(LaneId::Collectives, &call),
        false => any_calls_of(entry, call, &mut add),
    }
}

#[inline(always)]
fn call_of(entry: &Entry<'_, '_>) -> Call {
    Call::new(entry.signature, entry.location, entry.target.label.clone())
}

#[inline(never)]
fn any_calls_of(entry: &Entry<'_, '_>, mut call: Call, mut add: &mut dyn FnMut(LaneId, &Call)) {
    let signature = entry.signature;
    match entry.counts_as {
        CountsAs::Recorded(calls) => {
            return calls.iter().for_each(|(lane, it)| add(*lane, it));
        }
        CountsAs::Comparison => {
            (call.signature, call.label) = (Signature::of(Kind::Comparison), None);
            return add(LaneId::Collectives, &call);
        }
        CountsAs::Itself | CountsAs::HostRound => {}
    }
    let has_registered = entry.target.state.has_registered.load(Ordering::Relaxed);
    if !signature.is_collective() {
        return messages_of(entry, &call, has_registered, &mut add);
    }
    if signature.kind == Kind::AllToAllUneven {
        for (peer, &(sent, received)) in entry.enqueue.transfers().iter().enumerate() {
            add(
                LaneId::To(peer),
                &Call {
                    elements: Some(sent),
                    ..call.clone()
                },
            );
            add(
                LaneId::From(peer),
                &Call {
                    elements: Some(received),
                    ..call.clone()
                },
            );
        }
    }
    if signature.is_made_of_messages()
        && signature.kind != Kind::AllToAllUneven
        && !signature.is_empty()
    {
        add(LaneId::Crossing, &call);
    }
    let common = &entry.operands[common(entry)];
    if let [first, .., last] | [first @ last] = common {
        call.layout = if last.layout != 0 {
            last.layout
        } else {
            first.layout
        };
    }
    if has_registered {
        add_places(entry, &mut call);
    }
    add(LaneId::Collectives, &call)
}

fn messages_of(
    entry: &Entry<'_, '_>,
    call: &Call,
    has_registered: bool,
    add: &mut impl FnMut(LaneId, &Call),
) {
    let (signature, last) = (entry.signature, entry.operands.len().saturating_sub(1));
    let ends = [
        signature
            .sends()
            .map(|(to, bytes)| (LaneId::To(to), bytes, 0)),
        signature
            .receives()
            .map(|(from, bytes)| (LaneId::From(from), bytes, last)),
    ];
    for (lane, bytes, buffer) in ends.into_iter().flatten() {
        let place = if has_registered {
            place(entry, buffer)
        } else {
            Place::Plain
        };
        let elements = signature
            .data_type
            .map(|data_type| bytes / data_type.size());
        add(
            lane,
            &Call {
                elements,
                places: [place; 2],
                ..call.clone()
            },
        );
    }
}

/// Which of a collective's buffers all ranks have. Only the root has both.
#[inline(always)]
fn common(entry: &Entry<'_, '_>) -> std::ops::Range<usize> {
    let len = entry.operands.len();
    match (entry.signature.peers, entry.signature.kind) {
        (_, Kind::BroadcastFused) => 0..len,
        (_, Kind::Broadcast | Kind::Scatter) => len.saturating_sub(1)..len,
        (Peers::Root(_), _) | (_, Kind::AllReduceAddRmsNorm) => 0..len.min(1),
        _ => 0..len,
    }
}

fn place(entry: &Entry<'_, '_>, buffer: usize) -> Place {
    let mut features = Features::of(&entry.target.state).iter();
    (features.find_map(|feature| feature.place(entry, &entry.operands[buffer]))).unwrap_or_default()
}

fn add_places(entry: &Entry<'_, '_>, call: &mut Call) {
    let packed = entry.enqueue.packed();
    let mut buffers = common(entry).filter(|buffer| !packed.contains(buffer));
    let Some(first) = buffers.next().map(|buffer| place(entry, buffer)) else {
        return;
    };
    call.places = [
        first,
        buffers
            .next_back()
            .map_or(first, |buffer| place(entry, buffer)),
    ];
    for (buffer, place) in buffers.map(|buffer| (buffer as u64, place(entry, buffer))) {
        if place != Place::Plain {
            call.signature.lengths ^= (mix(mix(0, buffer), place.digest()) >> 32) as u32;
        }
    }
    // Window kernels and copy engines find a peer's buffer at this rank's offset, but some they never use.
    let are_private = match entry.signature.kind {
        Kind::AllGather | Kind::AllGatherUneven => [true, false],
        Kind::ReduceScatter | Kind::ReduceScatterUneven => [false, true],
        Kind::AllToAllUneven | Kind::Broadcast | Kind::Gather | Kind::Reduce => [true; 2],
        _ => [false; 2],
    };
    for (place, is_private) in call.places.iter_mut().zip(are_private) {
        if let (Place::Window(number, _), true) = (*place, is_private) {
            *place = Place::InWindow(number);
        }
    }
}
