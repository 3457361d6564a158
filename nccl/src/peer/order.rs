//! Running the kernels that share a communicator's inbox one after another, on whatever streams.
//!
//! Launches that stay on one stream need nothing. One that changes stream follows the markers of
//! the earlier ones. A framework's replays have no markers, so its graphs and all later launches
//! wait for one event and record it again.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::sync::Arc;

use super::side_streams::SideStreams;
use crate::feature::entry::{Entry, Launch};
use crate::ffi::cuda::{DriverResult, Event, PrivateStream, StreamId, StreamRef, beside_captures};
use crate::ffi::graph::{CapturePoint, Node};
use crate::operations::launch_args::LaunchArgs;
use crate::operations::signature::Kind;

/// Used only while the handle is locked.
#[derive(Default)]
pub(super) struct Order {
    /// That of the last kernel in the launch that is being made.
    within: Option<StreamRef<'static>>,
    side: SideStreams,
    /// That of the last kernel, until a framework captures one.
    stream: Option<StreamId>,
    /// Follows the last kernel, once a framework has captured one and may replay it unseen.
    last_kernel: Option<Event>,
    /// A framework's captures, by their ids.
    captures: HashMap<u64, Captured>,
}

struct Captured {
    /// Follows the capture's last kernel, for its other streams to wait for.
    end: Event,
    /// The node that last records [`Order::last_kernel`].
    record: Option<Node>,
}

/// Our own graphs are one sequence, and their replays are launches.
fn uses_inbox(entry: &Entry<'_, '_>) -> bool {
    (entry.plan.has_peer_kernel || entry.signature.kind == Kind::Replay)
        && entry.target.recording.is_none()
}

impl Order {
    pub(super) fn before(&mut self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        self.within = None;
        self.follow_earlier(launch)?;
        self.side.fork(launch)
    }

    pub(super) fn join(&mut self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        self.side.join(launch)
    }

    /// Makes the batch's stream follow the kernels of earlier launches.
    fn follow_earlier(&mut self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        if !launch.calls().any(|(entry, _)| uses_inbox(entry)) {
            return Ok(());
        }
        let (progress, stream) = (&launch.batch.state().progress, launch.batch.target.stream());
        let last_kernel = match (&mut self.last_kernel, launch.batch.is_capturing) {
            (None, false) if self.stream == Some(stream.id()) => return Ok(()),
            (None, false) => return progress.follow_launches(stream),
            (Some(event), false) => return stream.wait(event.get()),
            (Some(event), true) => event,
            (empty, true) => empty.insert(beside_captures(|| {
                let (event, side) = (Event::new()?, PrivateStream::new()?);
                progress.follow_launches(side.get())?;
                event.get().record(side.get()).map(|()| event)
            })?),
        };
        let point = CapturePoint::of(stream)?;
        match self.captures.entry(point.id) {
            Slot::Occupied(known) if known.get().record.is_some() => {
                stream.wait(known.get().end.get())
            }
            slot => {
                let (end, record) = (Event::new()?, None);
                slot.or_insert(Captured { end, record });
                // SAFETY: the communicator owns the event, and `allow_capture` has it outlive the graph.
                unsafe { point.wait_at_launch(last_kernel.get()) }
            }
        }
    }

    /// The stream for a kernel, which follows the one before it in its own launch.
    pub(super) fn stream_for<'s>(
        &'s mut self,
        args: &'s LaunchArgs,
    ) -> DriverResult<StreamRef<'s>> {
        if let Some(side) = self.side.current() {
            return Ok(side);
        }
        // SAFETY: the launch holds the stream, and the next forgets it in `before`.
        let stream = unsafe { StreamRef::from_raw(args.stream.cast()) };
        (self.within.replace(stream))
            .map_or(Ok(()), |earlier| stream.follow(earlier, args.fence))?;
        Ok(stream)
    }

    /// Takes note of the launch's last kernel, if it is this batch's.
    pub(super) fn after(&mut self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        let (batch, stream) = (launch.batch, launch.batch.target.stream());
        let is_own = |entry: &&Entry<'_, '_>| Arc::ptr_eq(&entry.target.state, batch.state());
        let last = (launch.entries.iter().filter(is_own)).rfind(|entry| uses_inbox(entry));
        if !last.is_some_and(|last| batch.holds(last.target)) {
            return Ok(());
        }
        let Some(last_kernel) = &self.last_kernel else {
            self.stream = Some(stream.id());
            return Ok(());
        };
        if !batch.is_capturing {
            return last_kernel.get().record(stream);
        }
        let point = CapturePoint::of(stream)?;
        let captured = self.captures.get_mut(&point.id).expect("`before` added it");
        captured.end.get().record(stream)?;
        // SAFETY: as for the wait, and the node was made in the capture of this id.
        captured.record =
            Some(unsafe { point.record_at_launch(last_kernel.get(), captured.record) }?);
        Ok(())
    }
}
