//! Telling the other ranks of a launch, before NCCL is given it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::failure::Failure;
use crate::control::{Call, Calls, LaneId, Launching, Place};
use crate::feature::Features;
use crate::feature::entry::{CountsAs, Entry, StreamBatch};
use crate::operations::signature::{Kind, Peers, Signature};
use crate::state::comm_state::CommState;
use crate::supervise::abort::mark_cancelled;
use crate::supervise::diagnosis;
use crate::types::digest::mix;
use crate::types::error::Error;

/// Each communicator's part in a launch. However the launch ends, its peers hear of that.
#[derive(Default)]
pub(super) struct Announcement<'e>(SmallVec<[(&'e CommState, Launching); 1]>);

impl<'e> Announcement<'e> {
    /// The handles are locked. It fails if another rank has already made a different call.
    #[inline(always)]
    pub(super) fn make(
        &mut self,
        entries: &[Entry<'e, '_>],
        batches: &[StreamBatch<'e>],
    ) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for batch in batches {
            let state = batch.state();
            if self
                .0
                .last()
                .is_some_and(|(last, _)| std::ptr::eq(*last, &**state))
            {
                continue;
            }
            let is_on_host = matches!(
                entries[0].counts_as,
                CountsAs::HostRound | CountsAs::Comparison
            );
            let is_mixed = batch.is_replay && batches.len() > 1;
            let launching = state.channel.announce(
                !is_on_host && !batch.is_capturing,
                is_mixed,
                #[inline(always)]
                |calls: &mut Calls<'_>| {
                    for entry in entries
                        .iter()
                        .filter(|it| Arc::ptr_eq(&it.target.state, state))
                    {
                        let is_unseen = batch.is_capturing && entry.target.recording.is_none();
                        calls_of(
                            entry,
                            #[inline(always)]
                            |lane, call| {
                                if is_unseen && lane != LaneId::Collectives {
                                    calls.stop_counting(lane);
                                }
                                calls.add(lane, call, !batch.is_capturing)
                            },
                        );
                    }
                },
            );
            state.progress.set_ticket(launching.ticket);
            if launching.differs {
                outcome = Err(differs(batch));
            }
            self.0.push((state, launching));
        }
        outcome
    }

    #[inline(always)]
    pub(super) fn end(&mut self, outcome: &Result<(), Failure>) {
        while let Some((state, launching)) = self.0.pop() {
            // When NCCL cannot connect, it cancels the communicator's earlier kernels unasked.
            if let Err(Failure::Fatal(error)) = outcome
                && let Error::Nccl { .. } = **error
            {
                mark_cancelled(state, error);
            }
            let is_refused = matches!(outcome, Err(Failure::Refused(_)));
            (state.channel).launched(&launching, outcome.is_ok(), is_refused);
        }
    }
}

#[cold]
fn differs(batch: &StreamBatch<'_>) -> Failure {
    let failure = batch.state().channel.failure().expect("it is what differs");
    Failure::Differs(diagnosis::of_failure(batch.state(), batch.name, failure).into())
}

impl Drop for Announcement<'_> {
    /// Only a panic leaves any.
    #[inline(always)]
    fn drop(&mut self) {
        (self.0.iter()).for_each(|(state, it)| state.channel.launched(it, false, false));
    }
}

/// Gives `add` what other ranks must match: a collective, or each end of a message.
#[inline(always)]
pub(crate) fn calls_of(entry: &Entry<'_, '_>, mut add: impl FnMut(LaneId, Call)) {
    let signature = entry.signature;
    let mut call = Call::new(signature, entry.location, entry.target.label.clone());
    match entry.counts_as {
        CountsAs::Recorded(calls) => {
            return calls.iter().for_each(|(lane, it)| add(*lane, it.clone()));
        }
        CountsAs::Comparison => {
            (call.signature, call.label) = (Signature::of(Kind::Comparison), None);
            return add(LaneId::Collectives, call);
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
                Call {
                    elements: Some(sent),
                    ..call.clone()
                },
            );
            add(
                LaneId::From(peer),
                Call {
                    elements: Some(received),
                    ..call.clone()
                },
            );
        }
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
    add(LaneId::Collectives, call)
}

fn messages_of(
    entry: &Entry<'_, '_>,
    call: &Call,
    has_registered: bool,
    add: &mut impl FnMut(LaneId, Call),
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
            Call {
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
        if let (Place::Window(_, offset), true) = (place, is_private) {
            *offset = None;
        }
    }
}
