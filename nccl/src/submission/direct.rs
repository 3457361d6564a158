//! The usual call: alone, eager, and one call to NCCL.
//!
//! It takes the steps of [`launch`](super::launch) in a straight line and keeps nothing in lists,
//! so that the compiler can fold them into each operation. That halves the host time.

use std::panic::Location;

use super::conclusion::conclude_alone;
use super::lane::Lane;
use super::launch::Entry;
use super::ordering::Hold;
use super::submit_one;
use crate::ffi::nccl::Status;
use crate::operations::{Call, Enqueue};
use crate::values::error::Result;

#[inline(always)]
pub(crate) fn submit_call<'a, E: Enqueue + 'a>(
    lane: &Lane,
    mut call: Call<'a, E>,
    location: &'static Location<'static>,
) -> Result<()> {
    let (shared, name, stream) = (&lane.shared, call.signature.name, lane.visible());
    let capturing = lane.admit(name)?;
    if capturing
        || shared.settings.check
        || stream.is_per_thread()
        || call.compound
        || call.copies_output
        || call.is_empty()
        || call.signature.involves(shared.rank)
    {
        return submit_unusual(lane, call, location, capturing);
    }

    let sequence = shared.history.push(call.signature, location);
    let gate = shared.gate(name)?;
    shared.usable(name)?;
    let mut site = shared.site(&gate, name, call.signature.data_type, stream)?;
    let (mut homes, mut holds) = ([None, None], [None, None]);
    let failed = |error| shared.origin(name).cuda(error);
    Hold::acquire_both(
        &mut call.input,
        &mut call.output,
        &mut homes,
        lane,
        &mut holds,
        &mut site,
    )
    .map_err(failed)?;

    shared.progress.enter_launch(sequence);
    let release = move || {
        Hold::release_both(&holds, lane, false)?;
        lane.mark_call(sequence)
    };
    match (call.enqueue)(&site) {
        Ok(Status::Done) => {
            let released = release();
            shared.progress.leave_launch();
            drop(gate);
            released.map_err(|error| shared.kill(failed(error)))
        }
        unusual => conclude_alone(lane, name, gate, unusual, release),
    }
}

/// Takes the call by value, since lending it would keep it out of registers on the usual path.
#[inline(never)]
fn submit_unusual<'a, E: Enqueue + 'a>(
    lane: &Lane,
    mut call: Call<'a, E>,
    location: &'static Location<'static>,
    capturing: bool,
) -> Result<()> {
    let mut entry = Entry::new(lane, &mut call, location);
    entry.is_admitted = !capturing;
    submit_one(&mut entry)
}
