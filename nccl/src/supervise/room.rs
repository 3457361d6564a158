//! Waiting for room in a stream's queue outside the driver, where an abort and the deadline reach.

use super::wait::Wait;
use super::{polling, registry};
use crate::state::queue::{Count, MOST_PLACES};
use crate::state::target::StreamTarget;
use crate::types::error::Result;

#[inline(always)]
pub(crate) fn await_room(target: &StreamTarget, operation: &'static str) -> Result<()> {
    match Count::of(target.state.context.ordinal(), target.stream().id()).may_be_full() {
        true => await_oldest(target, operation),
        false => Ok(()),
    }
}

/// A communicator that has nothing in the stream goes ahead, since it has no work to time.
#[cold]
fn await_oldest(target: &StreamTarget, operation: &'static str) -> Result<()> {
    let (state, stream) = (&target.state, target.stream().id());
    let mut all = registry::all();
    all.retain(|other| other.context == state.context && other.progress.queued(stream).0 > 0);
    let is_full = || {
        let places = all.iter().map(|other| other.progress.queued(stream).0);
        places.sum::<usize>() >= MOST_PLACES
    };
    if is_full() {
        // An error here surfaces in the wait.
        all.iter().for_each(|other| _ = polling::refresh(other));
    }
    while let Some(oldest) = state.progress.queued(stream).1.filter(|_| is_full()) {
        if target.has_deadline {
            state.progress.end_others_idling();
        }
        Wait::for_marker(state, oldest, operation).block()?;
    }
    Ok(())
}
