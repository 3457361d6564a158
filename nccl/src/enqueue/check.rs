//! The refusals that depend on a launch's streams, or on its calls together.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use nccl_sys::Version;
use smallvec::SmallVec;

use crate::feature::Joined;
use crate::feature::entry::{Entry, StreamBatch};
use crate::ffi::cuda::{self, DriverResult};
use crate::operations::signature::Kind;
use crate::state::target::StreamTarget;
use crate::supervise::abort::abort_if_dead;
use crate::types::error::{Error, Origin, Result};

/// Checks that a call may be made, binds the context, and tells whether it would be captured.
#[inline(always)]
pub(crate) fn check_target(target: &StreamTarget, operation: &'static str) -> Result<bool> {
    let state = &target.state;
    abort_if_dead(state, state.require_ready(operation))?;
    let is_capturing = target.is_capturing(operation)?;
    match &target.recording {
        None if is_capturing && !target.may_capture => Err(Error::Capturing {
            origin: state.origin(operation),
            involves_host: false,
        }),
        Some(recording) if !is_capturing || target.stream() != recording.get() => {
            Err(state.origin(operation).invalid(
                "a recorder takes calls only on its own stream, and only inside `Graph::record`. \
                 Use the communicator itself",
            ))
        }
        _ => Ok(is_capturing),
    }
}

/// As [`check_target`], for a call that cannot be captured.
pub(crate) fn check_eager_target(target: &StreamTarget, operation: &'static str) -> Result<()> {
    abort_if_dead(&target.state, target.state.require_ready(operation))?;
    target.refuse_capture(operation)
}

/// Checks `entries`, and lists their batches in the order in which to lock them. Tells which
/// features have a part in the launch.
#[inline(always)]
pub(super) fn check<'e>(
    entries: &[Entry<'e, '_>],
    batches: &mut SmallVec<[StreamBatch<'e>; 1]>,
) -> Result<Joined> {
    let (mut previous, mut has_message_to_self, mut joined) = (None, false, Joined::NONE);
    for entry in entries {
        let (target, name) = (entry.target, entry.name());
        if previous.replace(std::ptr::from_ref(target)) != Some(target) {
            let is_capturing = check_target(target, name)?;
            if !batches.iter().any(|batch| batch.holds(target)) {
                batches.push(StreamBatch {
                    target,
                    is_capturing,
                    is_replay: entry.signature.kind == Kind::Replay,
                    name,
                    sequence: Cell::new(None),
                    launching: Cell::new(None),
                });
            }
        }
        joined.add(entry);
        let is_own = |end: Option<_>| end.is_some_and(|(peer, _)| peer == target.state.rank);
        has_message_to_self |= is_own(entry.signature.sends()) | is_own(entry.signature.receives());
    }
    if has_message_to_self {
        pair_messages_to_self(entries)?;
    }
    if batches.len() > 1 {
        // One order for all threads, so that two groups cannot deadlock.
        batches.sort_by_key(|batch| {
            let state = batch.state();
            (Arc::as_ptr(&state.params.resources), Arc::as_ptr(state))
        });
        // A replay is one launch of the driver's, and no group of NCCL's.
        if !batches[0].is_replay {
            refuse_mixtures(batches)?;
        }
    }
    Ok(joined)
}

/// Makes `target`'s context current. That of a lone batch still is, from its check.
#[inline(always)]
pub(super) fn bind(batches: &[StreamBatch<'_>], target: &StreamTarget) -> DriverResult<()> {
    match batches {
        [_] => Ok(()),
        _ => cuda::bind(&target.state.context),
    }
}

fn refuse_mixtures(batches: &[StreamBatch<'_>]) -> Result<()> {
    for (one, other) in batches.iter().zip(&batches[1..]) {
        let (state, other_state) = (one.state(), other.state());
        if Arc::ptr_eq(state, other_state) {
            let feature = "a group with several streams for one communicator";
            (state.caller("group")).require_version(feature, Version::new(2, 13, 4))?;
        }
        let mixture =
            if state.params.settings.nonblocking != other_state.params.settings.nonblocking {
                "blocking and nonblocking communicators"
            } else if one.is_capturing != other.is_capturing {
                "capturing streams and others"
            } else {
                continue;
            };
        let problem = format!("it mixes {mixture}. Give each kind a group of its own");
        return Err(Origin::new("group").invalid(problem));
    }
    Ok(())
}

/// A message to self is the one mismatch that a rank can see alone.
fn pair_messages_to_self(entries: &[Entry<'_, '_>]) -> Result<()> {
    let mut sizes: HashMap<_, (Origin, Vec<usize>, Vec<usize>)> = HashMap::new();
    for entry in entries {
        let (state, signature) = (&entry.target.state, entry.signature);
        let (origin, sent, received) =
            (sizes.entry(Arc::as_ptr(state))).or_insert((entry.origin(), Vec::new(), Vec::new()));
        // NCCL queues such a collective's messages with the user's, and pairs them in order.
        if signature.is_made_of_messages() && sent.len() != received.len() {
            return Err(entry.origin().invalid(
                "it stands between a send to self and its receive, which NCCL would pair with its \
                 parts. Add both before it, or both after",
            ));
        }
        if sent.is_empty() && received.is_empty() {
            *origin = entry.origin();
        }
        let own = |(peer, bytes)| (peer == state.rank).then_some(bytes);
        sent.extend(signature.sends().and_then(own));
        received.extend(signature.receives().and_then(own));
    }
    match (sizes.into_values()).find(|(_, sent, received)| sent != received) {
        None => Ok(()),
        Some((origin, sent, received)) => Err(origin.invalid(format!(
            "this rank sends itself messages of {sent:?} bytes but receives {received:?}. Put each \
             send to self in one group with its receive"
        ))),
    }
}
