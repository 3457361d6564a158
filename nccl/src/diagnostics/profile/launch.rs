//! What is noted of one launch.

use std::panic::Location;
use std::time::Instant;

use crate::ffi::cuda::{DriverResult, Event, SharedEvent, StreamId};
use crate::operations::signature::{Kind, Signature};
use crate::types::buffer::Operand;

/// The calls of one communicator that were launched together on one stream.
pub(super) struct Calls {
    pub(super) first: Signature,
    pub(super) location: &'static Location<'static>,
    pub(super) count: usize,
    pub(super) bytes: u64,
    pub(super) bus_bytes: u64,
    /// How many of them end only once every rank has begun.
    pub(super) barriers: u64,
}

impl Calls {
    /// None so far.
    pub(super) fn starting_with(first: &Signature, location: &'static Location<'static>) -> Self {
        Self {
            first: *first,
            location,
            count: 0,
            bytes: 0,
            bus_bytes: 0,
            barriers: 0,
        }
    }

    /// Counts bytes as nccl-tests does.
    pub(super) fn add(&mut self, call: &Signature, buffers: &[Operand<'_>], ranks: usize) {
        use Kind::*;
        let sizes = || buffers.iter().map(Operand::bytes);
        let longest = sizes().max().unwrap_or(0);
        let counted = call.count.zip(call.data_type);
        let counted = counted.map(|(count, data_type)| count * data_type.size());
        // A long fused call is several launches, each with some of the buffers.
        let is_fused = matches!(call.kind, AllReduceFused | BroadcastFused);
        let counted = if is_fused {
            Some(sizes().sum())
        } else {
            counted
        };
        let to_others = |bytes: usize| bytes / ranks * (ranks - 1);
        let (bytes, in_parts) = (
            counted.unwrap_or(longest),
            counted.map_or(longest, |part| part * ranks),
        );
        let (bytes, bus_bytes, is_barrier) = match call.kind {
            AllReduce | AllReduceAddRmsNorm | AllReduceFused | AllReduceScalar
            | AllReduceScalars => (bytes, 2 * to_others(bytes), bytes > 0),
            AllGather | AllToAll | ReduceScatter => (in_parts, to_others(in_parts), in_parts > 0),
            Gather | Scatter | AllGatherUneven | AllToAllUneven | ReduceScatterUneven => {
                (in_parts, to_others(in_parts), false)
            }
            Broadcast | BroadcastFused | Reduce | Send | Recv | SendRecv | PutSignal => {
                (bytes, bytes, false)
            }
            kind => (0, 0, kind == Barrier),
        };
        self.count += 1;
        self.bytes += bytes as u64;
        self.bus_bytes += bus_bytes as u64;
        self.barriers += u64::from(is_barrier);
    }
}

/// The timed events on either side of a launch.
pub(super) struct Events {
    pub begin: SharedEvent,
    /// It is also the launch's marker, which saves a record.
    pub end: SharedEvent,
}

impl Events {
    pub(super) fn several(count: usize) -> DriverResult<impl Iterator<Item = Self>> {
        let mut events = SharedEvent::several(2 * count, Event::timed)?;
        Ok(std::iter::from_fn(move || {
            let (begin, end) = (events.next()?, events.next()?);
            Some(Self { begin, end })
        }))
    }
}

/// A launch with an event on either side.
pub(super) struct Timed {
    pub events: Events,
    pub enqueued: Instant,
    pub calls: Calls,
    pub stream: StreamId,
    pub marker: u64,
    /// The number of its last barrier, or 0.
    pub barrier: u64,
    pub untimed_before: u32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::element::DataType;

    #[test]
    fn several_scalars_count_as_an_all_reduce() {
        let counted = |kind| {
            let call = Signature {
                count: Some(8),
                data_type: Some(DataType::F32),
                ..Signature::of(kind)
            };
            let mut calls = Calls::starting_with(&call, Location::caller());
            calls.add(&call, &[], 4);
            (calls.bytes, calls.bus_bytes, calls.barriers)
        };
        assert_eq!(counted(Kind::AllReduceScalars), (32, 48, 1));
        assert_eq!(counted(Kind::AllReduceScalar), (32, 48, 1));
    }
}
