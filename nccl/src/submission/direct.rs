//! The usual call: alone and eager.
//!
//! It takes the steps of [`launch`](super::launch) in a straight line and keeps nothing in lists,
//! so that the compiler can fold them into each operation. That halves the host time.

use std::panic::Location;

use super::conclusion::{await_alone, conclude_alone};
use super::lane::Lane;
use super::launch::{Entry, in_group};
use super::ordering::Hold;
use super::submit_one;
use crate::ffi::cuda::DriverResult;
use crate::ffi::nccl::Status;
use crate::operations::{Call, Enqueue};
use crate::values::error::Result;

/// Who places the marker behind a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MarkedBy {
    Launch,
    /// The caller has more to put on the stream first.
    Caller,
}

#[inline(always)]
pub(crate) fn submit_call<'a, E: Enqueue + 'a>(
    lane: &Lane,
    call: Call<'a, E>,
    location: &'static Location<'static>,
) -> Result<()> {
    let capturing = lane.admit(call.signature.name)?;
    submit_admitted(lane, call, location, capturing, MarkedBy::Launch).map(drop)
}

/// Returns the call's sequence number.
#[inline(always)]
pub(crate) fn submit_admitted<'a, E: Enqueue + 'a>(
    lane: &Lane,
    call: Call<'a, E>,
    location: &'static Location<'static>,
    capturing: bool,
    marked_by: MarkedBy,
) -> Result<u64> {
    let (shared, stream, is_empty) = (&lane.shared, lane.visible(), call.is_empty());
    // Taken apart, since a struct whose address is ever needed stays out of registers as a whole.
    let Call {
        signature,
        mut input,
        mut output,
        compound,
        copies_output,
        enqueue,
    } = call;
    if capturing
        || shared.settings.check
        || stream.is_per_thread()
        || copies_output
        || is_empty
        || signature.involves(shared.rank)
    {
        let call = Call {
            signature,
            input,
            output,
            compound,
            copies_output,
            enqueue,
        };
        return submit_unusual(lane, call, location, capturing, marked_by);
    }

    let (name, sequence) = (signature.name, shared.history.push(signature, location));
    let gate = shared.gate(name)?;
    shared.usable(name)?;
    let mut site = shared.site(&gate, name, signature.data_type, stream)?;
    let (mut homes, mut holds) = ([None, None], [None, None]);
    let failed = |error| shared.origin(name).cuda(error);
    Hold::acquire_both(
        &mut input,
        &mut output,
        &mut homes,
        lane,
        &mut holds,
        &mut site,
    )
    .map_err(failed)?;

    shared.progress.enter_launch(sequence);
    let launched = if compound {
        in_group(
            site.caller,
            #[inline(always)]
            || enqueue(&site).map(drop),
            || await_alone(lane, name, &gate),
        )
    } else {
        enqueue(&site)
    };
    let to_mark = (marked_by == MarkedBy::Launch).then_some(sequence);
    if let Ok(Status::Done) = launched {
        let released = release(lane, &holds, to_mark);
        shared.progress.leave_launch();
        drop(gate);
        released.map_err(|error| shared.kill(failed(error)))?;
    } else {
        conclude_alone(lane, name, gate, launched, compound, move || {
            release(lane, &holds, to_mark)
        })?;
    }
    Ok(sequence)
}

#[inline(always)]
fn release(lane: &Lane, holds: &[Option<Hold<'_>>; 2], to_mark: Option<u64>) -> DriverResult<()> {
    Hold::release_both(holds, lane, false)?;
    match to_mark {
        Some(sequence) => lane.mark_call(sequence),
        None => Ok(()),
    }
}

#[cold]
#[inline(never)]
fn submit_unusual<'a, E: Enqueue + 'a>(
    lane: &Lane,
    mut call: Call<'a, E>,
    location: &'static Location<'static>,
    capturing: bool,
    marked_by: MarkedBy,
) -> Result<u64> {
    let mut entry = Entry::new(lane, &mut call, location);
    (entry.is_admitted, entry.continues) = (!capturing, marked_by == MarkedBy::Caller);
    submit_one(&mut entry).map(|()| entry.sequence)
}
