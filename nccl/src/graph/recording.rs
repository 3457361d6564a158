//! What lets safe code launch into a capture: every buffer is one that the graph owns.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::control::{Call, LaneId};
use crate::enqueue::announce::calls_of_all;
use crate::feature::Features;
use crate::feature::entry::{Entry, Launch};
use crate::ffi::cuda::PrivateStream;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::types::buffer::{Memory, Operand};
use crate::types::error::{Origin, Result};

static OPEN: Mutex<Vec<Arc<Recording>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(super) struct Recording {
    /// Only this crate can capture it, and does so once.
    pub stream: Arc<PrivateStream>,
    /// Of its replays.
    has_deadline: bool,
    /// Disjoint and in order.
    owned: Vec<Range<u64>>,
    /// With the addresses of their communicators.
    calls: Mutex<Vec<(usize, LaneId, Call)>>,
}

/// Runs `record`. Meanwhile, calls that are not recorded may not use the `owned` memory.
pub(super) fn with_recording<T>(
    stream: PrivateStream,
    mut owned: Vec<Range<u64>>,
    has_deadline: bool,
    record: impl FnOnce(&Arc<Recording>) -> T,
) -> T {
    struct Open(Arc<Recording>);
    impl Drop for Open {
        fn drop(&mut self) {
            lock(&OPEN).retain(|other| !Arc::ptr_eq(other, &self.0));
        }
    }
    owned.retain(|span| !span.is_empty());
    owned.sort_by_key(|span| span.start);
    let (stream, calls) = (Arc::new(stream), Mutex::default());
    let open = Open(Arc::new(Recording {
        stream,
        has_deadline,
        owned,
        calls,
    }));
    lock(&OPEN).push(Arc::clone(&open.0));
    let _joined = Features::join_all_launches();
    record(&open.0)
}

fn recording_of(entry: &Entry<'_, '_>) -> Option<Arc<Recording>> {
    let stream = entry.target.recording.as_ref()?;
    (lock(&OPEN)
        .iter()
        .find(|open| Arc::ptr_eq(&open.stream, stream)))
    .cloned()
}

/// A recorded call takes only its graph's buffers, and no other call takes those.
pub(super) fn check_buffers(entries: &[Entry<'_, '_>]) -> Result<()> {
    for entry in entries.iter().filter(|_| Features::have_joined_all()) {
        let is_recorded =
            |span: Range<u64>| !span.is_empty() && lock(&OPEN).iter().any(|open| open.owns(&span));
        if let Some(recording) = recording_of(entry) {
            if recording.has_deadline && !entry.target.has_deadline {
                return Err(entry.origin().invalid(
                    "one recorded call cannot go without a deadline, since a replay has one for all. \
                     Make the graph from `comm.without_deadline()`",
                ));
            }
            (entry.operands.iter())
                .try_for_each(|buffer| recording.address(entry.origin(), buffer).map(drop))?;
        } else if entry.operands.iter().map(span_of).any(is_recorded) {
            return Err(entry.origin().invalid(
                "its buffer is in a graph that is being recorded, but the call would run once and be \
                 left out of every replay. Make it on the recorder, or on `recorder.with(&comm)`",
            ));
        }
    }
    Ok(())
}

pub(super) fn note(launch: &Launch<'_, '_, '_>) {
    let entries = (launch.entries.iter()).filter(|entry| launch.batch.holds(entry.target));
    if let Some(recording) = entries.clone().next().and_then(recording_of) {
        let address = Arc::as_ptr(launch.batch.state()).addr();
        calls_of_all(entries, |lane, call| {
            lock(&recording.calls).push((address, lane, call.clone()))
        });
    }
}

impl Recording {
    /// What each replay is to the other ranks of `state`.
    pub(super) fn calls_on(&self, state: &CommState) -> Vec<(LaneId, Call)> {
        let (address, mut calls) = (std::ptr::from_ref(state).addr(), lock(&self.calls));
        let own = calls.extract_if(.., |(other, ..)| *other == address);
        own.map(|(_, lane, call)| (lane, call)).collect()
    }

    fn owns(&self, span: &Range<u64>) -> bool {
        let before = (self.owned).partition_point(|owned| owned.start <= span.start);
        (self.owned[..before].last()).is_some_and(|owned| span.end <= owned.end)
    }

    /// The address of a buffer that the graph owns, or whose raw form vouches for it.
    pub(super) fn address(&self, origin: Origin, operand: &Operand<'_>) -> Result<u64> {
        let span = span_of(operand);
        if self.owns(&span) || span.is_empty() || matches!(operand.memory, Memory::Raw(_)) {
            return Ok(span.start);
        }
        Err(origin.invalid(
            "a recorded call takes only the buffers that its graph owns, since a replay could \
             outlive any other. Move this one into `Graph::new`",
        ))
    }
}

pub(super) fn span_of(operand: &Operand<'_>) -> Range<u64> {
    let start = operand.address();
    start..start.saturating_add(operand.len.saturating_mul(operand.data_type.size()) as u64)
}
