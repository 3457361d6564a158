//! Running our kernels beside the rest of their group.
//!
//! NCCL launches a group's messages and collectives together, so a peer may make them one by one, in
//! either order. In one stream, our kernel and a message would each be in the way of the other.

use std::sync::Arc;

use crate::feature::entry::{Entry, Launch};
use crate::ffi::cuda::{DriverResult, PrivateStream, StreamRef, beside_captures};
use crate::ffi::graph::CapturePoint;

/// Used only while the handle is locked.
#[derive(Default)]
pub(super) struct SideStreams {
    /// One that has joined a capture stays in it until that ends, so there may be several.
    all: Vec<PrivateStream>,
    /// That of the launch that is being made.
    current: Option<usize>,
}

/// It is the same for all of a communicator's batches, so the side stream follows each of their streams.
fn is_needed(launch: &Launch<'_, '_, '_>) -> bool {
    let state = launch.batch.state();
    let is_own = |entry: &Entry<'_, '_>| Arc::ptr_eq(&entry.target.state, state);
    let shares_a_stream = |other: &Entry<'_, '_>| {
        (launch.entries.iter())
            .any(|entry| is_own(entry) && entry.target.stream() == other.target.stream())
    };
    // The communicator's own collectives keep their order, in rounds.
    let is_in_the_way = |entry: &Entry<'_, '_>| {
        entry.target.state.context == state.context
            && (entry.signature.has_messages() || !is_own(entry) && shares_a_stream(entry))
    };
    launch.entries.len() > 1
        && (launch.entries.iter()).any(|entry| is_own(entry) && entry.plan.has_peer_kernel)
        && (launch.entries.iter()).any(is_in_the_way)
}

fn capture_of(stream: StreamRef<'_>) -> DriverResult<Option<u64>> {
    let id = || CapturePoint::of(stream).map(|point| point.id);
    stream.is_capturing()?.then(id).transpose()
}

impl SideStreams {
    /// Makes a side stream follow the batch's, if the launch needs one.
    pub(super) fn fork(&mut self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        self.current = None;
        if !is_needed(launch) {
            return Ok(());
        }
        let stream = launch.batch.target.stream();
        let find =
            |capture| (self.all.iter()).position(|side| capture_of(side.get()) == Ok(capture));
        let index = find(capture_of(stream)?).or_else(|| find(None));
        if index.is_none() {
            self.all.push(beside_captures(PrivateStream::new)?);
        }
        let index = *self.current.insert(index.unwrap_or(self.all.len() - 1));
        self.all[index]
            .get()
            .follow(stream, &launch.batch.state().fence)
    }

    pub(super) fn current(&self) -> Option<StreamRef<'_>> {
        self.current.map(|index| self.all[index].get())
    }

    /// Makes the batch's stream follow the side stream, if there is one.
    pub(super) fn join(&self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        let (stream, fence) = (launch.batch.target.stream(), &launch.batch.state().fence);
        self.current()
            .map_or(Ok(()), |side| stream.follow(side, fence))
    }
}
