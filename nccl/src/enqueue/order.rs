//! Giving a launch its place among its communicators' calls.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::feature::entry::{Entry, StreamBatch};
use crate::state::comm_state::HandleGuard;
use crate::supervise::locking::lock_handle;
use crate::supervise::room::await_room;
use crate::types::error::Result;

/// Waits for room in the streams, locks the handles, and notes the calls in the histories.
#[inline(always)]
pub(super) fn order<'e>(
    entries: &[Entry<'e, '_>],
    batches: &[StreamBatch<'e>],
    locks: &mut SmallVec<[HandleGuard<'e>; 1]>,
) -> Result<()> {
    for batch in batches.iter().filter(|batch| !batch.is_capturing) {
        await_room(batch.target, batch.name)?;
    }
    for batch in batches {
        if !locks.last().is_some_and(|lock| lock.guards(batch.state())) {
            match batch.state().try_lock_handle() {
                Some(lock) => locks.push(lock),
                None => locks.push(lock_handle(
                    batch.state(),
                    batch.name,
                    batch.target.has_deadline,
                )?),
            }
        }
        batch.state().require_ready(batch.name)?;
        if batch.target.has_deadline && !batch.is_capturing {
            batch.state().progress.end_others_idling();
        }
    }
    for entry in entries {
        let state = &entry.target.state;
        let is_logged = |batch: &StreamBatch<'_>| {
            batch.sequence.get().is_some() && Arc::ptr_eq(batch.state(), state)
        };
        let joins_group = batches.iter().any(is_logged);
        let log = || (state.history).push(entry.signature, entry.location, joins_group);
        let sequence = entry.sequence.unwrap_or_else(log);
        if let Some(batch) = batches.iter().find(|batch| batch.holds(entry.target)) {
            batch.sequence.set(batch.sequence.get().or(Some(sequence)));
            if batch.is_capturing && !entry.signature.is_collective() {
                state.history.stop_counting_messages();
            }
        }
    }
    Ok(())
}

/// Takes the calls out of the histories again. The handles are still locked.
#[cold]
pub(super) fn forget_refused(entries: &[Entry<'_, '_>]) {
    let logged = entries.iter().filter(|entry| entry.sequence.is_none());
    (logged.rev()).for_each(|entry| entry.target.state.history.pop(entry.signature));
}
