//! Making NCCL's connections ahead of the calls that need them.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::atomic::Ordering;

use super::exchange::Exchange;
use crate::enqueue::check::check_eager_target;
use crate::ffi::device;
use crate::operations::signature::Kind;
use crate::operations::{AllGather, AllReduce, AllToAllUneven, Broadcast, Reduce, ReduceScatter};
use crate::scratch::stream_memory::Temporary;
use crate::state::target::StreamTarget;
use crate::supervise::management::{Step, on_helper};
use crate::supervise::wait::Wait;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath;
use crate::types::raw_buffer::RawBuffer;
use crate::types::reduction::ReduceOp::{Min, Sum};
use crate::workarounds::variables::Variables;

/// NCCL chooses an algorithm by size, and connects each when it first chooses it. The last to take
/// over are those of the largest GPUs, so the largest call is a share of the GPU's memory.
const SHARE_OF_MEMORY: usize = 2048;
const MOST_BYTES: usize = 32 << 20;

/// Every algorithm sums these, and none of our own kernels does.
const DATA_TYPE: DataType = DataType::I32;

/// An ordered sum of so many bytes sends messages between all pairs.
const ORDERED_BYTES: usize = 4 << 20;

/// Up to this size every pair of ranks is connected. Each pair takes GPU memory.
const MOST_RANKS_FOR_ALL_PAIRS: usize = 16;

/// Connects the collectives, and messages with `peers`, which are ranks. With no list it connects no
/// messages, and with one all pairs of a small communicator. Collective.
pub(crate) fn connect(
    target: &StreamTarget,
    peers: Option<Vec<usize>>,
    location: &'static Location<'static>,
) -> Result<()> {
    let name = Kind::Connect.name();
    check_eager_target(target, name)?;
    // Its own deadline begins after the earlier calls, which may have none.
    if target.has_deadline {
        target.state.progress.end_others_idling();
    }
    Wait::for_calls(&target.state, name).block()?;
    let mut own = StreamTarget {
        may_capture: false,
        recording: None,
        ..target.clone()
    };
    on_helper(&[&target.state], Step::of(target, name), move || {
        make_calls(
            Exchange::for_trials(&mut own, Kind::Connect, location)?,
            peers,
        )
    })
}

/// Whether `NCCL_ALGO` surely leaves the ring, without which NCCL refuses other collectives than
/// all-reduce. A first list with no collective's name before it is for all of them, and `^` inverts it.
/// Without such a list, NCCL 2.32 gives the collectives that are not named no algorithm.
pub(crate) fn has_ring(variables: &Variables) -> bool {
    let lists = variables.get("NCCL_ALGO");
    let for_all = lists.split(';').next().filter(|list| !list.contains(':'));
    for_all.is_some_and(|list| list.is_empty() || list.contains("RING") != list.starts_with('^'))
}

fn make_calls(mut trial: Exchange<'_>, peers: Option<Vec<usize>>) -> Result<()> {
    let (has_pairs, peers) = (peers.is_some(), peers.unwrap_or_default());
    let (state, stream) = (&trial.target.state, trial.target.stream());
    let (rank, size) = (state.rank, state.size);
    let len_of = |bytes: usize| bytes.div_ceil(DATA_TYPE.size()).next_multiple_of(size);
    let total = device::total_memory(state.context.cu_device()).map_err(trial.failed())?;
    let own_bytes = (total / SHARE_OF_MEMORY).min(MOST_BYTES);
    let has_ordered_sum = state.has_second() && size <= MOST_RANKS_FOR_ALL_PAIRS;
    let ordered_len = if has_ordered_sum {
        len_of(ORDERED_BYTES)
    } else {
        0
    };
    let len = len_of(own_bytes).max(2 * size).max(ordered_len);
    let memory = Temporary::new(len * DATA_TYPE.size(), stream);
    // After a failure it is not freed, since the peers' kernels may still write to it.
    let memory = ManuallyDrop::new(memory.map_err(trial.failed())?);
    let buffer = |start: usize, len: usize| {
        let address = memory.address() + (start * DATA_TYPE.size()) as u64;
        // SAFETY: each range below lies in the memory, which only the trial's stream uses.
        unsafe { RawBuffer::new(address, len, DATA_TYPE) }
    };

    // Only an all-reduce runs on any algorithm.
    let has_ring = has_ring(&state.params.variables);
    let mut least = [own_bytes as u64, has_ring.into(), peers.is_empty().into()];
    trial.all_reduce(&mut least, Min)?;
    let [bytes, has_ring, has_no_lists] = least.map(|value| value as usize);
    let lists = (has_no_lists == 0)
        .then(|| trial.gather(&peers))
        .transpose()?;
    // Connecting beside a running kernel could wait for it, so each call is awaited.
    let awaited = |launched: Result<()>| launched.and_then(|()| trial.synchronize());
    for len in [1, bytes / 32, bytes].map(len_of) {
        awaited(trial.run(AllReduce::in_place(&mut buffer(0, len), Sum)))?;
        if has_ring == 0 {
            continue;
        }
        let mut all = buffer(0, len);
        let mut all_gather = AllGather::in_place(&mut all);
        all_gather.path = Some(AllReducePath::Nccl);
        awaited(trial.run(all_gather))?;
        awaited(trial.run(ReduceScatter::in_place(&mut buffer(0, len), Sum)))?;
        awaited(trial.run(Broadcast::in_place(&mut buffer(0, len), 0)))?;
        awaited(trial.run(Reduce::in_place(&mut buffer(0, len), Sum, 0)))?;
    }

    if has_ordered_sum && has_ring == 1 {
        // SAFETY: as for the others, whose elements are as large.
        let mut floats = unsafe { RawBuffer::new(memory.address(), ordered_len, DataType::F32) };
        awaited(trial.run(AllReduce::in_place(&mut floats, Sum)))?;
        state.has_connected_second.store(true, Ordering::Relaxed);
    }

    // A message of any size connects all the channels between its two ranks.
    let names = |from: usize, to| {
        lists
            .as_ref()
            .is_some_and(|lists| lists[from].contains(&to))
    };
    let has_all_pairs = has_pairs && size <= MOST_RANKS_FOR_ALL_PAIRS;
    let is_peer = |other| has_all_pairs || names(rank, other) || names(other, rank);
    let counts = Vec::from_iter((0..size).map(|other| usize::from(is_peer(other))));
    let len = counts.iter().sum();
    let (src, mut dst) = (buffer(0, len), buffer(len, len));
    awaited(trial.run(AllToAllUneven::new(&src, &mut dst, &counts, &counts)))?;
    drop(ManuallyDrop::into_inner(memory));
    Ok(())
}
