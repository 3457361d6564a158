//! Two threads on each rank make identical calls that take several launches. The ranks match
//! whichever thread goes first, unless one call's launches come between another's.

use std::sync::Barrier;
use std::thread;

use nccl::ReduceOp::{Max, Sum};
use nccl::cudarc::driver::CudaSlice;
use nccl::{AllReduce, Comm};
use nccl_harness::fixture::{Fixture, assert_same, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

/// As 32 parts, enough for a fused call to pack.
const LEN: usize = 64;

pub fn register(suite: &mut Suite) {
    case(suite, in_checking_mode)
        .on("p2,p3,t2,t4")
        .not_as_threads_on_a_gpu(why::PAGEABLE)
        .gpu_layouts("p2", why::SLOW);
    case(suite, host_collectives)
        .on("p2,p3,t2,t4")
        .not_as_threads_on_a_gpu(why::PAGEABLE)
        .gpu_layouts("p2", why::SLOW);
}

/// Repeats `call` on two threads, and returns the buffer that each thread gave it.
fn on_two_threads(
    fixture: &Fixture,
    comm: &Comm,
    call: impl Fn(&mut CudaSlice<i32>) -> nccl::Result<()> + Sync,
) -> Result<[CudaSlice<i32>; 2]> {
    let repeats = if fixture.world.is_emulated() { 30 } else { 5 };
    let (mut buffers, start) = ([fixture.terms(LEN)?, fixture.terms(LEN)?], Barrier::new(2));
    fixture.together(comm, || {
        thread::scope(|scope| {
            let threads = buffers.each_mut().map(|buffer| {
                scope.spawn(|| {
                    start.wait();
                    (0..repeats).try_for_each(|_| call(buffer))
                })
            });
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })
    })?;
    Ok(buffers)
}

fn in_checking_mode(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let src = fixture.terms(LEN)?;
    let (sums, maxima) = (fixture.sums(LEN), terms_of(fixture.size() - 1, LEN));
    for buffer in on_two_threads(fixture, &comm, |dst| comm.all_reduce(&src, dst, Sum))? {
        fixture.assert_holds(&buffer, &sums)?;
    }
    let group = |dst: &mut CudaSlice<i32>| {
        let (first, second) = dst.split_at_mut(LEN / 2);
        nccl::group(|g| {
            g.add(&comm, AllReduce::new(src.slice(..LEN / 2), first, Sum))?;
            g.add(&comm, AllReduce::new(src.slice(LEN / 2..), second, Sum))
        })
    };
    for buffer in on_two_threads(fixture, &comm, group)? {
        fixture.assert_holds(&buffer, &sums)?;
    }
    let fused = |buffer: &mut CudaSlice<i32>| {
        comm.all_reduce_fused(buffer.as_view_mut().chunks_exact_mut(LEN / 32), Max)
    };
    for buffer in on_two_threads(fixture, &comm, fused)? {
        fixture.assert_holds(&buffer, &maxima)?;
    }
    host_collectives_on(fixture, &comm)?;
    fixture.close(comm)
}

fn host_collectives(fixture: &Fixture) -> Result {
    host_collectives_on(fixture, &fixture.comm)
}

fn host_collectives_on(fixture: &Fixture, comm: &Comm) -> Result {
    let (rank, size) = (comm.rank(), comm.size());
    // Too long for the first round.
    let message = |rank: usize| Vec::from_iter((0..1000).map(|index| (index + rank) as u8));
    on_two_threads(fixture, comm, |_| comm.barrier())?;
    on_two_threads(fixture, comm, |_| {
        let sum = comm.all_reduce_scalar(rank as u64, Sum)?;
        assert_eq!(sum, (0..size as u64).sum::<u64>());
        Ok(())
    })?;
    on_two_threads(fixture, comm, |_| {
        assert_same(&comm.broadcast_bytes(&message(rank), 1)?, &message(1));
        Ok(())
    })?;
    on_two_threads(fixture, comm, |_| {
        let gathered = comm.all_gather_bytes(&message(rank))?;
        assert_same(&gathered, &Vec::from_iter((0..size).map(message)));
        Ok(())
    })?;
    Ok(())
}
