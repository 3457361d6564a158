//! A call is ordered with its buffers' other uses, on whatever streams those are.
//!
//! Each case holds one stream back, so that a missing wait gives a wrong answer every time.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, result};
use nccl::{AllReduce, Comm};
use nccl_harness::fixture::{Fixture, UNTOUCHED, assert_same, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

const WAITS_FOR_THE_DEVICE: &str =
    "it allocates or uses the default stream, which deadlocks threads that share a GPU";

pub fn register(suite: &mut Suite) {
    case(suite, on_a_side_stream).gpu_layouts("p2,p3,t2,t4", why::SLOW);
    case(suite, on_the_per_thread_stream).gpu_layouts("p2,t2", why::SLOW);
    case(suite, on_the_default_stream)
        .not_as_threads_on_a_gpu(WAITS_FOR_THE_DEVICE)
        .gpu_layouts("p2", why::SLOW);
    case(suite, where_cudarc_tracks_nothing)
        .not_as_threads_on_a_gpu(WAITS_FOR_THE_DEVICE)
        .gpu_layouts("p2", why::SLOW);
    case(suite, a_buffer_dropped_behind_its_group)
        .not_as_threads_on_a_gpu(WAITS_FOR_THE_DEVICE)
        .gpu_layouts("p2", why::SLOW);
    case(suite, an_earlier_reader_is_not_forgotten)
        .emulator_only(why::EMULATOR_JUDGES)
        .on("p2");
    case(suite, two_writers_in_one_group_are_both_remembered)
        .emulator_only(why::EMULATOR_JUDGES)
        .on("p2");
}

/// As long as in `Fixture::assert_usable`, which so makes the connections that a launch would wait for.
const LEN: usize = 33;
const DELAY: Duration = Duration::from_millis(15);

/// Keeps `stream` busy for a while.
fn keep_busy(stream: &CudaStream) -> Result {
    extern "C" fn sleep(_: *mut c_void) {
        std::thread::sleep(DELAY);
    }
    stream.context().bind_to_thread()?;
    // SAFETY: the stream is alive, and the function ignores its argument and calls no CUDA.
    Ok(unsafe {
        result::stream::launch_host_function(stream.cu_stream(), sleep, std::ptr::null_mut())
    }?)
}

/// Rank 0 does `work` well before the others, so its kernel waits while its other streams could run.
fn rank_0_first(fixture: &Fixture, work: impl FnOnce() -> Result) -> Result {
    if fixture.rank() != 0 {
        fixture.barrier();
        return work();
    }
    work()?;
    std::thread::sleep(2 * DELAY);
    fixture.barrier();
    Ok(())
}

/// Buffers of the stream `own`: this rank's terms, then untouched ones.
fn buffers<const N: usize>(
    fixture: &Fixture,
    own: &Arc<CudaStream>,
) -> Result<[CudaSlice<i32>; N]> {
    fixture.between_barriers(|| {
        let mut buffers = vec![own.clone_htod(&terms_of(fixture.rank(), LEN))?];
        for _ in 1..N {
            buffers.push(own.clone_htod(&[UNTOUCHED; LEN])?);
        }
        own.synchronize()?;
        Ok(buffers.try_into().expect("there are N"))
    })
}

#[track_caller]
fn assert_ends_as(
    fixture: &Fixture,
    comm: &Comm,
    buffer: &CudaSlice<i32>,
    expected: &[i32],
) -> Result {
    comm.synchronize()?;
    assert_same(
        &fixture.between_barriers(|| Ok(buffer.stream().clone_dtoh(buffer)?))?,
        expected,
    );
    Ok(())
}

/// `own` writes the input just before the call, and just after it reads the output and clears the input.
pub fn assert_ordered(fixture: &Fixture, comm: &Comm, own: &Arc<CudaStream>) -> Result {
    fixture.assert_usable(comm)?;
    let [terms, mut src, mut dst, mut seen] = buffers(fixture, own)?;
    rank_0_first(fixture, || {
        keep_busy(own)?;
        own.memcpy_dtod(&terms, &mut src)?;
        comm.all_reduce(&src, &mut dst, Sum)?;
        own.memcpy_dtod(&dst, &mut seen)?;
        Ok(own.memset_zeros(&mut src)?)
    })?;
    assert_ends_as(fixture, comm, &seen, &fixture.sums(LEN))
}

pub fn on_a_side_stream(fixture: &Fixture) -> Result {
    assert_ordered(fixture, &fixture.comm.on(&fixture.side), &fixture.stream)?;
    assert_ordered(fixture, &fixture.comm, &fixture.side)
}

pub fn on_the_per_thread_stream(fixture: &Fixture) -> Result {
    let per_thread = fixture.stream.context().per_thread_stream();
    assert_ordered(fixture, &fixture.comm.on(&per_thread), &per_thread)?;
    assert_ordered(fixture, &fixture.comm.on(&per_thread), &fixture.stream)
}

fn on_the_default_stream(fixture: &Fixture) -> Result {
    let default = fixture.stream.context().default_stream();
    assert_ordered(fixture, &fixture.comm.on(&default), &default)?;
    assert_ordered(fixture, &fixture.comm.on(&default), &fixture.stream)
}

/// A second `CudaContext` value for the same GPU has no stream of its own, so records no events.
fn where_cudarc_tracks_nothing(fixture: &Fixture) -> Result {
    let second = CudaContext::new(fixture.world.device())?;
    assert_ordered(fixture, &fixture.comm, &second.default_stream())?;
    assert_ordered(
        fixture,
        &fixture.comm.on(&second.default_stream()),
        &fixture.stream,
    )?;
    assert_ordered(
        fixture,
        &fixture.comm.on(&second.per_thread_stream()),
        &second.default_stream(),
    )
}

pub fn a_buffer_dropped_behind_its_group(fixture: &Fixture) -> Result {
    let comm = fixture.comm.on(&fixture.side);
    fixture.assert_usable(&comm)?;
    let [src, mut unwanted, mut dst] = buffers(fixture, &fixture.stream)?;
    let mut successors = Vec::new();
    rank_0_first(fixture, || {
        nccl::group(|g| {
            g.add(&comm, AllReduce::new(&src, &mut unwanted, Sum))?;
            g.add(&comm, AllReduce::new(&src, &mut dst, Sum))
        })?;
        drop((src, unwanted));
        // A GPU's pool hands the same memory out again.
        for _ in 0..2 {
            successors.push(fixture.stream.alloc_zeros::<i32>(LEN)?);
        }
        Ok(())
    })?;
    fixture.assert_holds(&dst, &fixture.sums(LEN))?;
    successors
        .iter()
        .try_for_each(|buffer| fixture.assert_holds(buffer, &[0; LEN]))
}

/// cudarc remembers one reader of a buffer, and the call takes that place.
fn an_earlier_reader_is_not_forgotten(fixture: &Fixture) -> Result {
    let slow = fixture.stream.context().new_stream()?;
    let [mut src, mut dst, mut seen] = buffers(fixture, &fixture.stream)?;
    fixture.assert_usable(&fixture.comm)?;
    keep_busy(&slow)?;
    slow.memcpy_dtod(&src, &mut seen)?;
    fixture
        .comm
        .on(&fixture.side)
        .all_reduce(&src, &mut dst, Sum)?;
    fixture.stream.memset_zeros(&mut src)?;
    fixture.assert_holds(&seen, &terms_of(fixture.rank(), LEN))
}

/// A buffer's parts share one event, which each call records in turn.
fn two_writers_in_one_group_are_both_remembered(fixture: &Fixture) -> Result {
    let slow = fixture.comm.on(&fixture.stream.context().new_stream()?);
    let other = fixture.join(builder())?.on(&fixture.side);
    let (src, mut dst) = (fixture.terms(LEN)?, fixture.untouched(2 * LEN)?);
    let (second_src, mut seen) = (fixture.terms(LEN)?, fixture.untouched(2 * LEN)?);
    keep_busy(slow.stream())?;
    let (first, second) = dst.split_at_mut(LEN);
    nccl::group(|g| {
        g.add(&slow, AllReduce::new(&src, first, Sum))?;
        g.add(&other, AllReduce::new(&second_src, second, Sum))
    })?;
    fixture.stream.memcpy_dtod(&dst, &mut seen)?;
    fixture.assert_holds(&seen, &fixture.sums(LEN).repeat(2))
}
