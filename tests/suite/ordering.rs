//! A call is ordered with its buffers' other uses, on whatever streams those are.
//!
//! Each case holds one stream back, so that a missing wait gives a wrong answer every time.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, result};
use nccl::{AllReduce, Comm};
use nccl_harness::{Result, Suite};

use crate::rig::{Rig, UNTOUCHED, assert_same, builder, case, on_a_gpu_only, terms_of};

pub fn register(suite: &mut Suite) {
    case(suite, on_a_side_stream).only(on_a_gpu_only("p2,p3,t2,t4"));
    case(suite, on_the_per_thread_stream).only(on_a_gpu_only("p2,t2"));
    // Threads that share a GPU also share its default stream, and cannot allocate at any time.
    case(suite, on_the_default_stream).only(on_a_gpu_only("p2"));
    case(suite, where_cudarc_tracks_nothing).only(on_a_gpu_only("p2"));
    case(suite, a_buffer_dropped_behind_its_group).only(on_a_gpu_only("p2"));
    case(suite, an_earlier_reader_is_not_forgotten)
        .emulator_only()
        .on("p2");
    case(suite, two_writers_in_one_group_are_both_remembered)
        .emulator_only()
        .on("p2");
}

/// As long as in `Rig::assert_usable`, which so makes the connections that a launch would wait for.
const LEN: usize = 33;
const DELAY: Duration = Duration::from_millis(15);

/// Keeps `stream` busy for a while.
fn hold_back(stream: &CudaStream) -> Result {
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
fn rank_0_first(rig: &Rig, work: impl FnOnce() -> Result) -> Result {
    if rig.rank() != 0 {
        rig.peers.barrier();
        return work();
    }
    work()?;
    std::thread::sleep(2 * DELAY);
    rig.peers.barrier();
    Ok(())
}

/// Buffers of the stream `own`: this rank's terms, then untouched ones.
fn buffers<const N: usize>(rig: &Rig, own: &Arc<CudaStream>) -> Result<[CudaSlice<i32>; N]> {
    rig.quietly(|| {
        let mut buffers = vec![own.clone_htod(&terms_of(rig.rank(), LEN))?];
        for _ in 1..N {
            buffers.push(own.clone_htod(&[UNTOUCHED; LEN])?);
        }
        own.synchronize()?;
        Ok(buffers.try_into().expect("there are N"))
    })
}

#[track_caller]
fn assert_ends_as(rig: &Rig, comm: &Comm, buffer: &CudaSlice<i32>, expected: &[i32]) -> Result {
    comm.synchronize()?;
    assert_same(
        &rig.quietly(|| Ok(buffer.stream().clone_dtoh(buffer)?))?,
        expected,
    );
    Ok(())
}

/// `own` writes the input just before the call, and just after it reads the output and clears the input.
pub fn assert_ordered(rig: &Rig, comm: &Comm, own: &Arc<CudaStream>) -> Result {
    rig.assert_usable(comm)?;
    let [terms, mut src, mut dst, mut seen] = buffers(rig, own)?;
    rank_0_first(rig, || {
        hold_back(own)?;
        own.memcpy_dtod(&terms, &mut src)?;
        comm.all_reduce(&src, &mut dst, Sum)?;
        own.memcpy_dtod(&dst, &mut seen)?;
        Ok(own.memset_zeros(&mut src)?)
    })?;
    assert_ends_as(rig, comm, &seen, &rig.sums(LEN))
}

pub fn on_a_side_stream(rig: &Rig) -> Result {
    assert_ordered(rig, &rig.comm.on(&rig.side), &rig.stream)?;
    assert_ordered(rig, &rig.comm, &rig.side)
}

pub fn on_the_per_thread_stream(rig: &Rig) -> Result {
    let per_thread = rig.stream.context().per_thread_stream();
    assert_ordered(rig, &rig.comm.on(&per_thread), &per_thread)?;
    assert_ordered(rig, &rig.comm.on(&per_thread), &rig.stream)
}

fn on_the_default_stream(rig: &Rig) -> Result {
    let default = rig.stream.context().default_stream();
    assert_ordered(rig, &rig.comm.on(&default), &default)?;
    assert_ordered(rig, &rig.comm.on(&default), &rig.stream)
}

/// A second `CudaContext` value for the same GPU has no stream of its own, so records no events.
fn where_cudarc_tracks_nothing(rig: &Rig) -> Result {
    let second = CudaContext::new(rig.peers.device())?;
    assert_ordered(rig, &rig.comm, &second.default_stream())?;
    assert_ordered(rig, &rig.comm.on(&second.default_stream()), &rig.stream)?;
    assert_ordered(
        rig,
        &rig.comm.on(&second.per_thread_stream()),
        &second.default_stream(),
    )
}

pub fn a_buffer_dropped_behind_its_group(rig: &Rig) -> Result {
    let comm = rig.comm.on(&rig.side);
    rig.assert_usable(&comm)?;
    let [src, mut unwanted, mut dst] = buffers(rig, &rig.stream)?;
    let mut successors = Vec::new();
    rank_0_first(rig, || {
        nccl::group(|g| {
            g.add(&comm, AllReduce::new(&src, &mut unwanted, Sum))?;
            g.add(&comm, AllReduce::new(&src, &mut dst, Sum))
        })?;
        drop((src, unwanted));
        // A GPU's pool hands the same memory out again.
        for _ in 0..2 {
            successors.push(rig.stream.alloc_zeros::<i32>(LEN)?);
        }
        Ok(())
    })?;
    rig.assert_holds(&dst, &rig.sums(LEN))?;
    successors
        .iter()
        .try_for_each(|buffer| rig.assert_holds(buffer, &[0; LEN]))
}

/// cudarc remembers one reader of a buffer, and the call takes that place.
fn an_earlier_reader_is_not_forgotten(rig: &Rig) -> Result {
    let slow = rig.stream.context().new_stream()?;
    let [mut src, mut dst, mut seen] = buffers(rig, &rig.stream)?;
    rig.assert_usable(&rig.comm)?;
    hold_back(&slow)?;
    slow.memcpy_dtod(&src, &mut seen)?;
    rig.comm.on(&rig.side).all_reduce(&src, &mut dst, Sum)?;
    rig.stream.memset_zeros(&mut src)?;
    rig.assert_holds(&seen, &terms_of(rig.rank(), LEN))
}

/// A buffer's parts share one event, which each call records in turn.
fn two_writers_in_one_group_are_both_remembered(rig: &Rig) -> Result {
    let slow = rig.comm.on(&rig.stream.context().new_stream()?);
    let other = rig.join(builder())?.on(&rig.side);
    let (src, mut dst) = (rig.terms(LEN)?, rig.untouched(2 * LEN)?);
    let (second_src, mut seen) = (rig.terms(LEN)?, rig.untouched(2 * LEN)?);
    hold_back(slow.stream())?;
    let (first, second) = dst.split_at_mut(LEN);
    nccl::group(|g| {
        g.add(&slow, AllReduce::new(&src, first, Sum))?;
        g.add(&other, AllReduce::new(&second_src, second, Sum))
    })?;
    rig.stream.memcpy_dtod(&dst, &mut seen)?;
    rig.assert_holds(&seen, &rig.sums(LEN).repeat(2))
}
