//! Fused calls and buckets.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Barrier;

use half::bf16;
use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, DataType, Element, Error, Graph, PreMulSum, RawBuffer, ReduceOp};
use nccl_harness::fixture::{
    Fixture, assert_fails, builder, download, with_fixture, without_tracking,
};
use nccl_harness::{Result, Suite, why};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::memory::KINDS;

const GUARD: u8 = 99;

pub fn register(suite: &mut Suite) {
    suite.case("fusion::any_length_and_alignment", with_fixture(any_shape));
    suite.case(
        "fusion::ranks_need_not_track_alike",
        with_fixture(untracked),
    );
    suite
        .case("fusion::scales_however_many_buffers", with_fixture(scaled))
        .on("p1,p2,t2");
    suite
        .case(
            "fusion::more_than_the_scratch_memory_holds",
            with_fixture(many_rounds),
        )
        .on("p2,t2");
    suite
        .case(
            "fusion::two_streams_take_turns_with_the_scratch_memory",
            with_fixture(two_streams),
        )
        .on("p2,t2");
    suite
        .case(
            "fusion::two_threads_do_not_mix_their_rounds",
            with_fixture(two_threads),
        )
        .on("p2,t2");
    suite
        .case(
            "fusion::one_bad_buffer_launches_nothing",
            with_fixture(bad_input),
        )
        .on("p1,p2,t2");
    suite
        .case(
            "fusion::a_failed_launch_warns_the_neighbours",
            with_fixture(failed_launch),
        )
        .env("NCCL_EMULATOR_FAIL", "ncclBroadcast=3")
        .on("t2")
        .emulator_only(why::INJECTS);
    suite
        .case("fusion::a_dead_communicator_refuses", with_fixture(dead))
        .on("p1");
    suite
        .case("fusion::can_be_recorded", with_fixture(recorded))
        .on("p2,t2");
    suite
        .case("fusion::a_bucket_lends_its_tensors", with_fixture(bucket))
        .on("p2,t2");
}

fn any_shape(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let len = prop_oneof![1 => Just(0_usize), 20 => 1..40_usize, 6 => 1..20_000_usize, 1 => Just(140_001)];
    let mut runner = TestRunner::deterministic();
    for count in [0, 1, 31, 50, 400] {
        let shapes = prop::collection::vec((0..16_usize, len.clone()), count);
        let shapes = shapes
            .new_tree(&mut runner)
            .map_err(|why| why.to_string())?
            .current();
        check(fixture, comm, &shapes, |value| value)?;
        if count == 50 {
            check(fixture, comm, &shapes, bf16::from)?;
            check(fixture, comm, &shapes, f32::from)?;
            check(fixture, comm, &shapes, f64::from)?;
        }
    }
    Ok(())
}

fn untracked(fixture: &Fixture) -> Result {
    let tracked = &*fixture.comm;
    let untracked = without_tracking(tracked)?;
    let comm = [&untracked, tracked][fixture.rank() % 2];
    let (empty, small, large) = ((2, 0), (1, 37), (3, 17_000));
    for counts in [
        [0, 0, 0],
        [2, 0, 0],
        [0, 1, 0],
        [1, 1, 1],
        [1, 31, 2],
        [1, 32, 2],
        [0, 0, 33],
    ] {
        let shapes: Vec<_> = [empty, small, large]
            .into_iter()
            .zip(counts)
            .flat_map(|(shape, count)| std::iter::repeat_n(shape, count))
            .collect();
        check(fixture, comm, &shapes, f32::from)?;
    }
    Ok(())
}

fn scaled(fixture: &Fixture) -> Result {
    let comm = without_tracking(&fixture.comm)?;
    for count in [1, 2, 32] {
        let mut buffers = filled(&comm, 1)?;
        let (fused, others) = buffers.split_at_mut(count);
        fixture.together(&comm, || comm.all_reduce_fused(&mut *fused, PreMulSum(3)))?;
        assert_filled(&comm, fused, 3 * comm.size() as u32)?;
        assert_filled(&comm, others, 1)?;
    }
    Ok(())
}

fn many_rounds(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    // One full round and a second, then a full round with too few left for another.
    check(fixture, comm, &[(1, 8191); 300], f64::from)?;
    check(fixture, comm, &[(1, 8191); 260], f64::from)
}

/// Fuses views at `(offset, len)` of separate buffers, which have guards on both sides.
fn check<T: Element + PartialEq + Debug>(
    fixture: &Fixture,
    comm: &Comm,
    shapes: &[(usize, usize)],
    make: fn(u8) -> T,
) -> Result {
    let inside =
        |index: usize| -> Range<usize> { shapes[index].0..shapes[index].0 + shapes[index].1 };
    let contents = |index: usize, value: &dyn Fn(usize) -> usize| -> Vec<T> {
        let range = inside(index);
        let element = |i| {
            if range.contains(&i) {
                value((i + index) % 13) as u8
            } else {
                GUARD
            }
        };
        (0..range.end + 16).map(|i| make(element(i))).collect()
    };
    let (me, size) = (comm.rank(), comm.size());
    for broadcasts in [false, true] {
        let upload = |index| {
            comm.stream()
                .clone_htod(&contents(index, &|base| base + me))
        };
        let mut buffers = (0..shapes.len())
            .map(upload)
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let views = buffers
            .iter_mut()
            .enumerate()
            .map(|(index, buffer)| buffer.slice_mut(inside(index)));
        fixture.together(comm, || {
            if broadcasts {
                comm.broadcast_fused(views, size - 1)
            } else {
                comm.all_reduce_fused(views, ReduceOp::Sum)
            }
        })?;
        let result = |base| {
            if broadcasts {
                base + size - 1
            } else {
                base * size + size * (size - 1) / 2
            }
        };
        for (index, buffer) in buffers.iter().enumerate() {
            let (actual, expected) = (download(comm, buffer)?, contents(index, &result));
            let wrong = actual
                .iter()
                .zip(&expected)
                .position(|(actual, expected)| actual != expected);
            assert_eq!(
                wrong,
                None,
                "{} buffer {index} of {}, at {:?}; broadcast: {broadcasts}",
                T::DATA_TYPE,
                shapes.len(),
                inside(index)
            );
        }
    }
    Ok(())
}

fn filled(comm: &Comm, value: u32) -> Result<Vec<CudaSlice<u32>>> {
    (0..32)
        .map(|_| Ok(comm.stream().clone_htod(&[value; 5])?))
        .collect()
}

fn assert_filled(comm: &Comm, buffers: &[CudaSlice<u32>], value: u32) -> Result {
    for buffer in buffers {
        assert_eq!(download(comm, buffer)?, [value; 5]);
    }
    Ok(())
}

fn two_streams(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let side = comm.on(&comm.stream().context().new_stream()?);
    let (mut ones, mut sevens) = (filled(comm, 1)?, filled(comm, 7)?);
    fixture.together(comm, || {
        (0..5).try_for_each(|_| {
            comm.all_reduce_fused(&mut ones, ReduceOp::Sum)?;
            side.all_reduce_fused(&mut sevens, ReduceOp::Sum)
        })
    })?;
    assert_filled(comm, &ones, 32)?;
    assert_filled(comm, &sevens, 7 * 32)
}

/// The calls are identical, so the ranks match whichever thread goes first, unless one call's rounds
/// come between another's.
fn two_threads(fixture: &Fixture) -> Result {
    const LEN: usize = 8191;
    const CALLS: u32 = 3;
    let comm: &Comm = &fixture.comm;
    let values = Vec::from_iter(0..300 * LEN as u64);
    let mut buffers = [fixture.upload(&values)?, fixture.upload(&values)?];
    let fuse = |buffer: &mut CudaSlice<u64>, op: ReduceOp| {
        comm.all_reduce_fused(buffer.as_view_mut().chunks_exact_mut(LEN), op)
    };
    // This loads the kernel and connects, and changes no value.
    fixture.together(comm, || fuse(&mut buffers[0], ReduceOp::Max))?;
    let start = Barrier::new(2);
    // One call per thread at a time, so that both buffers hold the same values whichever pair up.
    for _ in 0..CALLS {
        fixture.together(comm, || {
            std::thread::scope(|scope| {
                let threads = buffers.each_mut().map(|buffer| {
                    scope.spawn(|| {
                        start.wait();
                        fuse(buffer, ReduceOp::Sum)
                    })
                });
                threads
                    .into_iter()
                    .try_for_each(|thread| thread.join().unwrap())
            })
        })?;
    }
    let factor = (comm.size() as u64).pow(CALLS);
    let sums = Vec::from_iter(values.iter().map(|value| value * factor));
    buffers
        .iter()
        .try_for_each(|buffer| fixture.assert_holds(buffer, &sums))
}

fn bad_input(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let mut buffers = filled(comm, comm.rank() as u32)?;
    for comm in [comm, &without_tracking(comm)?] {
        let mut buffers = filled(comm, 0)?;
        for count in [0, 1, 32] {
            assert_fails(
                comm.broadcast_fused(&mut buffers[..count], 9),
                "broadcast_fused on rank",
            );
        }
    }
    // SAFETY: the call is refused, so the addresses are never used.
    let mut mixed = unsafe {
        [
            RawBuffer::new(256, 4, DataType::F32),
            RawBuffer::new(512, 4, DataType::I32),
        ]
    };
    assert_fails(
        comm.all_reduce_fused(&mut mixed, ReduceOp::Sum),
        "is of type i32",
    );
    fixture.together(comm, || comm.broadcast_fused(&mut buffers, 0))?;
    assert_filled(comm, &buffers, 0)
}

/// The abort comes before the call's marker, and must not take the rank for an idle one.
fn failed_launch(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder())?;
    let mut buffers = filled(&comm, 1)?;
    if comm.rank() == 0 {
        assert_fails(comm.broadcast_fused(&mut buffers, 0), "code 3");
    }
    fixture.barrier();
    assert_fails(comm.synchronize(), "code 3");
    Ok(())
}

fn dead(fixture: &Fixture) -> Result {
    let own = fixture.new_comm(builder())?;
    let comm = without_tracking(&own)?;
    let mut buffers = filled(&comm, 1)?;
    own.abort_handle().abort();
    for count in [1, 2, 32] {
        let outcome = comm.all_reduce_fused(&mut buffers[..count], PreMulSum(3));
        assert!(matches!(outcome, Err(Error::Dead { .. })), "{outcome:?}");
    }
    assert_filled(&comm, &buffers, 1)
}

fn recorded(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let mut graph = Graph::new(comm, filled(comm, 3)?);
    fixture.together(comm, || {
        graph.record(|recorder, views| recorder.all_reduce_fused(views, ReduceOp::Sum))
    })?;
    fixture.together(comm, || graph.replay())?;
    assert_filled(comm, graph.buffers(), 6)
}

fn bucket(fixture: &Fixture) -> Result {
    const LENS: [usize; 4] = [3, 0, 1000, 1];
    let comm: &Comm = &fixture.comm;
    assert_fails(
        comm.alloc_bucket::<u8>(&[usize::MAX / 2, 1], KINDS[0]),
        "overflow",
    );
    for kind in KINDS {
        fixture.barrier();
        let mut bucket = comm.alloc_bucket::<f32>(&LENS, kind)?;
        assert_eq!(bucket.ranges(), [0..3, 4..4, 4..1004, 1004..1005]);
        for mut tensor in bucket.tensors_mut() {
            comm.stream()
                .memcpy_htod(&vec![tensor.len() as f32; tensor.len()], &mut tensor)?;
        }
        fixture.together(comm, || {
            comm.all_reduce_in_place(&mut bucket, ReduceOp::Sum)
        })?;
        for (tensor, len) in bucket.tensors().iter().zip(LENS) {
            assert_eq!(download(comm, tensor)?, vec![2.0 * len as f32; len]);
        }
    }
    Ok(())
}
