//! Our sums in groups, in graphs and on several streams.

use std::time::Duration;

use nccl::AllReducePath::{self, OneShot, Ordered, Pipelined, TwoShot};
use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaSlice;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{AllReduce, AllReduceAddRmsNorm, Comm, Graph, RecvFrom, SendTo};
use nccl_harness::fixture::{Fixture, builder, terms_of, without_tracking};
use nccl_harness::{Result, Suite};

use crate::numbers::{assert_bits, ordered_sum, read, sums, values};
use crate::worlds::{PEER_PATHS, case, together};

pub const LEN: usize = 1003;

pub fn register(suite: &mut Suite) {
    for path in [OneShot, TwoShot, Pipelined, Ordered] {
        case(suite, path, "in_a_group", in_a_group).on("p2,p3,t4");
        case(suite, path, "in_one_ranks_group", in_one_ranks_group).on("p2,t4");
        case(suite, path, "in_a_graph", in_a_graph).on("p2,t4");
        case(suite, path, "on_two_streams", on_two_streams).on("p2,t2");
        case(suite, path, "in_checking_mode", in_checking_mode).on("t2");
    }
    for path in PEER_PATHS {
        case(
            suite,
            path,
            "grouped_with_another_communicator",
            grouped_with_another,
        )
        .on("p2");
        case(suite, path, "in_a_capture", in_a_capture).on("p2,t2");
    }
}

pub fn terms(fixture: &Fixture) -> Result<CudaSlice<f32>> {
    fixture.upload(&values(fixture.rank(), LEN))
}

/// What [`terms`] holds after so many sums in place.
pub fn summed(fixture: &Fixture, times: usize) -> Vec<f32> {
    let again = |sums: Vec<f32>, _| ordered_sum(fixture.size(), 1, |_| sums.clone());
    (1..times).fold(sums(fixture, LEN), again)
}

/// Rank 0's kernels are then still waiting when it launches the next.
fn let_rank_0_lead(fixture: &Fixture) {
    if fixture.rank() > 0 {
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Beside messages.
fn in_a_group(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, (next, previous)) = (&*fixture.comm, fixture.neighbours());
    let side = comm.on(&fixture.side);
    let [mut first, mut second, mut x, mut residual, weight] =
        [(); 5].map(|()| terms(fixture).unwrap());
    let (sent, mut received) = (fixture.terms(7)?, fixture.untouched(7)?);
    together(fixture, path, || {
        nccl::group(|group| {
            // The ranks need not agree on where in the group a message stands.
            let mut send = Some(SendTo::new(&sent, next));
            if let Some(send) = send.take_if(|_| comm.rank() == 0) {
                group.add(comm, send)?;
            }
            group.add(comm, AllReduce::in_place(&mut first, Sum))?;
            group.add(&side, AllReduce::in_place(&mut second, Sum))?;
            group.add(comm, RecvFrom::new(&mut received, previous))?;
            group.add(
                comm,
                AllReduceAddRmsNorm::new(&mut x, &mut residual, &weight, 1e-5),
            )?;
            send.map_or(Ok(()), |send| group.add(comm, send))
        })?;
        side.synchronize()
    })?;
    assert_bits(fixture, &first, &summed(fixture, 1))?;
    assert_bits(fixture, &second, &summed(fixture, 1))?;
    fixture.assert_holds(&received, &terms_of(previous, 7))?;

    let (mut lone_x, mut lone_residual) = (terms(fixture)?, terms(fixture)?);
    together(fixture, path, || {
        comm.all_reduce_add_rms_norm(&mut lone_x, &mut lone_residual, &weight, 1e-5)
    })?;
    assert_bits(fixture, &x, &read(fixture, &lone_x)?)?;
    assert_bits(fixture, &residual, &read(fixture, &lone_residual)?)
}

/// The others make the same collectives one by one. NCCL adds the integers.
fn in_one_ranks_group(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, mut x, mut y) = (&*fixture.comm, terms(fixture)?, terms(fixture)?);
    let (mut first, mut last) = (fixture.terms(7)?, fixture.terms(7)?);
    fixture.together(comm, || {
        let calls = [
            AllReduce::in_place(&mut first, Sum),
            AllReduce::in_place(&mut x, Sum),
            AllReduce::in_place(&mut y, Sum),
            AllReduce::in_place(&mut last, Sum),
        ];
        match comm.rank() {
            0 => nccl::group(|group| calls.into_iter().try_for_each(|call| group.add(comm, call))),
            _ => calls.into_iter().try_for_each(|call| comm.run(call)),
        }
    })?;
    [x, y]
        .iter()
        .try_for_each(|it| assert_bits(fixture, it, &summed(fixture, 1)))?;
    [first, last]
        .iter()
        .try_for_each(|it| fixture.assert_holds(it, &fixture.sums(7)))
}

/// Only one of the first communicator's two streams has the other's call. Rank 1 makes that one first.
fn grouped_with_another(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, other) = (&*fixture.comm, fixture.join(builder())?);
    let (side, other_side) = (comm.on(&fixture.side), other.on(&fixture.side));
    fixture.together(comm, || {
        other.all_reduce_in_place(&mut fixture.stream.alloc_zeros::<i32>(1)?, Sum)
    })?;
    for is_side_first in [false, true] {
        let (input, mut x) = (terms(fixture)?, fixture.upload(&[0.0; LEN])?);
        let (mut y, mut z) = (terms(fixture)?, fixture.terms(7)?);
        fixture.together(comm, || {
            let_rank_0_lead(fixture);
            // The copy waits behind NCCL's sum, and only its stream puts it before the sum.
            comm.all_reduce_in_place(&mut fixture.stream.alloc_zeros::<i32>(1)?, Sum)?;
            fixture.stream.memcpy_dtod(&input, &mut x)?;
            let mut last = Some(AllReduce::in_place(&mut z, Sum));
            last.take_if(|_| comm.rank() == 1)
                .map_or(Ok(()), |call| other_side.run(call))?;
            let mut sums = [(comm, &mut x), (&side, &mut y)];
            sums.rotate_left(is_side_first.into());
            nccl::group(|group| {
                for (handle, buffer) in sums {
                    group.add(handle, AllReduce::in_place(buffer, Sum))?;
                }
                last.map_or(Ok(()), |call| group.add(&other_side, call))
            })?;
            side.synchronize().and_then(|()| other_side.synchronize())
        })?;
        assert_bits(fixture, &x, &summed(fixture, 1))?;
        assert_bits(fixture, &y, &summed(fixture, 1))?;
        fixture.assert_holds(&z, &fixture.sums(7))?;
    }
    drop(other_side);
    fixture.close(other)
}

/// An odd number of calls, so that replays start in either half of the inbox.
fn in_a_graph(fixture: &Fixture, path: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    let mut graph = Graph::new(comm, terms(fixture)?);
    together(fixture, path, || {
        graph.record(|recorder, mut x| {
            (0..3).try_for_each(|_| recorder.all_reduce_in_place(&mut x, Sum))
        })
    })?;
    let (side, mut eager) = (comm.on(&fixture.side), terms(fixture)?);
    together(fixture, path, || {
        let_rank_0_lead(fixture);
        graph.replay()?;
        graph.replay()?;
        side.all_reduce_in_place(&mut eager, Sum)?;
        graph.replay()?;
        side.synchronize()
    })?;
    assert_bits(fixture, graph.buffers(), &summed(fixture, 9))?;
    assert_bits(fixture, &eager, &summed(fixture, 1))?;
    fixture
        .between_barriers(|| Ok(graph.into_buffers()))
        .map(drop)
}

/// The buffers differ, so only the inbox orders the calls.
fn on_two_streams(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, side) = (&*fixture.comm, fixture.comm.on(&fixture.side));
    let (mut x, mut y) = (terms(fixture)?, terms(fixture)?);
    together(fixture, path, || {
        let_rank_0_lead(fixture);
        for _ in 0..3 {
            comm.all_reduce_in_place(&mut x, Sum)?;
            side.all_reduce_in_place(&mut y, Sum)?;
        }
        side.synchronize()
    })?;
    assert_bits(fixture, &x, &summed(fixture, 3))?;
    assert_bits(fixture, &y, &summed(fixture, 3))
}

fn in_checking_mode(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, mut x) = (fixture.join(builder().check(true))?, terms(fixture)?);
    assert_eq!(comm.all_reduce_paths(), fixture.comm.all_reduce_paths());
    fixture.together(&comm, || comm.all_reduce_in_place(&mut x, Sum))?;
    assert_bits(fixture, &x, &summed(fixture, 1))?;
    let outcome = comm.all_reduce_in_place(&mut x.slice_mut(comm.rank()..), Sum);
    assert!(matches!(outcome, Err(nccl::Error::Mismatch { .. })));
    fixture.barrier();
    Ok(())
}

/// A framework's graph, whose replays the library does not see, between calls on another stream.
fn in_a_capture(fixture: &Fixture, path: AllReducePath) -> Result {
    let owner = fixture.join(builder())?;
    let untracked: Comm = without_tracking(&owner)?;
    let stream = untracked.stream();
    let mut x = fixture.between_barriers(|| {
        let x = stream.clone_htod(&values::<f32>(fixture.rank(), LEN))?;
        Ok(stream.synchronize().map(|()| x)?)
    })?;
    let mut eager = terms(fixture)?;
    // SAFETY: the graph is awaited and dropped before the buffer and the communicator.
    let capturing = unsafe { untracked.allow_capture() };
    let graph = fixture.between_barriers(|| {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        (0..3).try_for_each(|_| capturing.all_reduce_in_place(&mut x, Sum))?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
        Ok(graph.upload().map(|()| graph)?)
    })?;
    let_rank_0_lead(fixture);
    for _ in 0..2 {
        owner.all_reduce_in_place(&mut eager, Sum)?;
        graph.launch()?;
    }
    together(fixture, path, || {
        owner.all_reduce_in_place(&mut eager, Sum)?;
        untracked.synchronize().and_then(|()| owner.synchronize())
    })?;
    assert_bits(fixture, &x, &summed(fixture, 6))?;
    assert_bits(fixture, &eager, &summed(fixture, 3))?;
    drop((graph, capturing, untracked));
    fixture.close(owner)
}
