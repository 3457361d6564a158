//! A thread is blocked inside a launch, where no abort can release it.
//!
//! These scenarios leave that thread behind, so they have a series of their own.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::cudarc::driver::{CudaSlice, result};
use nccl::{Comm, Error, Watchdog};
use nccl_harness::Result;

use crate::member::{
    LONG_DEADLINE, Member, await_slow_aborts, cancels_slowly, cause, is_a_timeout, pause,
};
use crate::series::note;

/// Rank 0's two threads each make a packed call. One blocks while it connects to the absent peers,
/// and the other waits for the scratch memory.
pub fn an_abort_releases_a_second_fused_call(member: &mut Member) -> Result {
    let comm = member.join_unconnected(Comm::builder().watchdog(Watchdog::Off))?;
    if member.rank() == 0 {
        let (sender, results) = mpsc::channel();
        let alloc = || {
            (0..32)
                .map(|_| member.stream.alloc_zeros::<u32>(5))
                .collect()
        };
        let lists: [std::result::Result<Vec<_>, _>; 2] = [alloc(), alloc()];
        for list in lists {
            let (comm, sender, mut list) = (comm.on(&member.stream), sender.clone(), list?);
            thread::spawn(move || sender.send(comm.all_reduce_fused(&mut list, Sum)));
        }
        let early = results.recv_timeout(Duration::from_millis(500)).ok();
        let start = Instant::now();
        comm.abort_handle().abort();
        if let Some(early) = early {
            // An NCCL before 2.22 connects in init, so there the launch does not block.
            assert!(nccl::version()? < nccl::Version::new(2, 22, 3), "{early:?}");
            early?;
        } else {
            let result = results.recv_timeout(LONG_DEADLINE / 3);
            let error = member.error_since(start, result.map_err(|_| "both calls stay blocked")?);
            assert!(
                matches!(cause(&error), Error::Aborted { by: 0, .. }),
                "{error}"
            );
        }
    }
    member.barrier();
    Ok(())
}

type FirstCall = fn(&Comm, &mut CudaSlice<u32>) -> nccl::Result<()>;

/// Each call that waits for its result, and whether it is made in checking mode.
const WAITING_CALLS: [(&str, bool, FirstCall); 5] = [
    ("barrier", false, |comm, _| comm.barrier()),
    ("broadcast_bytes", false, |comm, _| {
        comm.broadcast_bytes(&[], comm.size() - 1).map(drop)
    }),
    ("all_gather_bytes", false, |comm, _| {
        comm.all_gather_bytes(&[1]).map(drop)
    }),
    ("all_reduce_scalar", false, |comm, _| {
        comm.all_reduce_scalar(1, Sum).map(drop)
    }),
    ("a checked all_reduce", true, |comm, buffer| {
        comm.all_reduce_in_place(buffer, Sum)
    }),
];

/// Only rank 0 makes them, each on a new communicator. They run at once to save time, unless
/// their aborts would overlap for seconds and hold each other up.
pub fn a_first_call_that_waits_times_out(member: &mut Member) -> Result {
    let mut calls = Vec::new();
    for (name, check, call) in WAITING_CALLS {
        let buffer = member.stream.alloc_zeros::<u32>(8)?;
        let comm = member.join_unconnected(Comm::builder().check(check))?;
        calls.push((name, call, comm, buffer));
    }
    if member.rank() == 0 {
        let at_once = if cancels_slowly() { 1 } else { calls.len() };
        for calls in calls.chunks_mut(at_once) {
            let start = Instant::now();
            let results = each_on_a_thread(calls.iter_mut(), |(name, call, comm, buffer)| {
                comm.set_timeout(Duration::from_millis(500));
                (*name, call(comm, buffer))
            });
            for (name, result) in results {
                let error = member.error_since(start, result);
                assert!(
                    matches!(cause(&error), Error::Timeout { .. }),
                    "{name}: {error}"
                );
            }
            await_slow_aborts();
        }
        // The watchdog would act a second after the error, at the latest.
        pause(2000);
        let start = Instant::now();
        each_on_a_thread(calls.drain(..), drop);
        member.in_time("dropped", start);
    }
    member.barrier();
    // The peers come after all, so rank 0's abandoned launches go on. The emulator ends a process
    // in which one of them uses what has been freed since.
    if member.world.is_emulated() {
        each_on_a_thread(calls.drain(..), |(_, call, comm, mut buffer)| {
            comm.set_timeout(Duration::from_millis(500));
            assert!(
                call(&comm, &mut buffer)
                    .and_then(|()| comm.barrier())
                    .is_err()
            );
        });
        member.barrier();
    }
    Ok(())
}

fn each_on_a_thread<I: Send, T: Send>(
    items: impl Iterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.map(|item| scope.spawn(|| work(item))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

pub fn a_wait_times_out_behind_a_full_queue(member: &mut Member) -> Result {
    wait_behind_a_full_queue(member, Watchdog::Exit)
}

pub fn a_wait_times_out_behind_a_full_queue_without_the_watchdog(member: &mut Member) -> Result {
    wait_behind_a_full_queue(member, Watchdog::Off)
}

/// Launches of the program's own, which take room in the queue that this crate does not count.
fn own_launches(member: &Member) -> Result<impl Fn() -> bool + Send + use<>> {
    let (side, stream) = (member.side_stream()?, member.stream.clone());
    let word = side.alloc_zeros::<u32>(1)?.leak();
    side.synchronize()?;
    side.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the word is never freed.
    unsafe { result::memset_d8_async(word, 0, 4, side.cu_stream()) }?;
    let graph = side
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    let graph = ManuallyDrop::new(graph.ok_or("no graph")?).cu_graph_exec() as usize;
    // SAFETY: the graph is never destroyed.
    Ok(move || unsafe { result::graph::launch(graph as _, stream.cu_stream()) }.is_ok())
}

/// The last rank is absent. Rank 0 begins its wait before its queue is full, and rank 1 afterwards.
/// Both processes then end, since their kernels can never be cancelled.
fn wait_behind_a_full_queue(member: &mut Member, watchdog: Watchdog) -> Result {
    let comm = member.join_with(Comm::builder().watchdog(watchdog))?;
    if member.is_last() {
        member.barrier();
        return Ok(());
    }
    let waits_first = member.rank() == 0;
    // Another size could choose an algorithm that is not connected yet, and block at once.
    let mut buffer = member.stream.alloc_zeros::<u32>(member.output.len())?;
    let launched = Arc::new(AtomicUsize::new(0));
    let (handle, counter) = (comm.on(&member.stream), launched.clone());
    let launch_own = own_launches(member)?;
    comm.all_reduce_in_place(&mut buffer, Sum)?;
    thread::spawn(move || {
        pause(if waits_first { 300 } else { 0 });
        while handle.all_reduce_in_place(&mut buffer, Sum).is_ok() && launch_own() {
            counter.fetch_add(1, Ordering::Relaxed);
        }
    });
    let count = || launched.load(Ordering::Relaxed);
    if !waits_first {
        let mut seen = 0;
        while seen == 0 || seen != count() {
            seen = count();
            pause(200);
        }
    }
    let error = member.fails(|_| comm.synchronize());
    assert!(is_a_timeout(&error), "{error}");
    member.measured(format!("had launched {}", 1 + count()));
    if watchdog == Watchdog::Exit {
        member.world.note(note::STUCK);
    }
    // An earlier death would give the other rank an error from NCCL in place of its timeout.
    member.barrier();
    member.die()
}
