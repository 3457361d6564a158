//! Launching: a lone call, a group, a fused call, a recorded call or a replay.
//!
//! The stages are inlined, so that for a lone call the compiler removes their loops.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::acquire::acquire;
use super::announce::{announce, announce_end};
use super::buffers::BufferGuard;
use super::check::check;
use super::connect::NewConnections;
use super::failure::Failure;
use super::issue::Issue;
use super::mark::MarkGuard;
use super::order::{forget_refused, order};
use crate::feature::entry::{Entry, StreamBatch};
use crate::feature::temporaries::Temporaries;
use crate::feature::{Checked, Joined};
use crate::types::error::Result;

/// Launches `entries` as one group. `Ok` means that their kernels are in their streams, or that the
/// next wait fails.
pub(crate) fn enqueue(entries: &mut [Entry<'_, '_>]) -> Result<()> {
    let mut batches = SmallVec::new();
    let joined = check(entries, &mut batches)?;
    let (batches, next) = (&*batches, 0);
    match (entries, batches) {
        ([], _) => Ok(()),
        (lone @ [_], [_]) if joined == Joined::NONE => stages(lone, batches, Joined::NONE),
        (entries, _) => {
            let stages = &|entries: &mut [_]| stages(entries, batches, joined);
            Checked {
                entries,
                batches,
                joined,
                next,
                stages,
            }
            .proceed()
        }
    }
}

#[inline(always)]
fn stages<'e>(
    entries: &mut [Entry<'e, '_>],
    batches: &[StreamBatch<'e>],
    joined: Joined,
) -> Result<()> {
    let mut locks = SmallVec::new();
    order(entries, batches, &mut locks)?;

    // A panic drops these from last to first, which takes the last two stages all the same.
    let mut buffers = BufferGuard::new(batches, entries[0].is_on_helper);
    let marks = MarkGuard::new(batches, joined);
    let (mut temporaries, mut spans) = (Temporaries::default(), SmallVec::new());

    // SAFETY: the entries are borrowed until the release, which follows the copies back.
    let mut issued =
        unsafe { acquire(entries, &mut buffers, &mut temporaries, &mut spans, joined) };
    let connections = NewConnections::begin(entries, batches[0].is_capturing);
    if issued.is_ok() {
        issued = announce(entries, batches).and_then(|()| connections.await_peers(&batches[0]));
    }
    if issued.is_ok() {
        issued = Issue::new(batches, &mut locks).run(entries, &spans, &mut temporaries, joined);
    }
    connections.end(issued.is_ok());
    announce_end(batches, &issued);
    drop(temporaries);

    // The markers come first, since a release can make the stream wait for another reader.
    let marked = marks.mark(!matches!(issued, Err(Failure::Refused(_))));
    let released = buffers.release();

    let Err(failure) = marked.and(released).map_err(Failure::Unordered).and(issued) else {
        return Ok(());
    };
    if let Failure::Refused(_) = failure {
        forget_refused(entries);
    }
    drop(locks);
    failure.into_result(batches)
}
