//! Dropping and closing.

use std::time::{Duration, Instant};

use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{Barrier, Error};
use nccl_harness::Result;

use crate::seat::{Seat, assert_says, pause};

/// The last rank is late, so the others drop with their kernels still running.
pub fn straight_after_a_launch(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if seat.is_last() {
        pause(200);
    }
    let start = Instant::now();
    seat.launch(&comm)?;
    drop(comm);
    seat.in_time("dropped", start);
    seat.assert_sum_of(seat.size);
    Ok(())
}

/// NCCL's destroy waits for the ranks on its host, so in C this is a deadlock.
pub fn in_different_orders(seat: &mut Seat) -> Result {
    let mut comms = vec![seat.join()?, seat.join()?];
    comms.rotate_left(seat.rank % 2);
    let start = Instant::now();
    drop(comms);
    seat.in_time("both dropped", start);
    seat.barrier();
    let later = seat.join()?;
    seat.close(later)
}

/// Rank 0 drops with a call that can never finish, and rank 1 closes with one.
pub fn with_a_peer_gone(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if seat.is_last() {
        seat.die();
    }
    seat.barrier();
    let start = Instant::now();
    let launched = seat.launch(&comm);
    if seat.rank == 0 {
        drop(comm);
        seat.in_time("dropped", start);
    } else {
        seat.error_since(start, launched.and(comm.close()));
    }
    seat.stream.synchronize()?;
    Ok(())
}

pub fn close_under_a_live_graph(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    seat.stream
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the graph is never launched, and NCCL keeps the communicator until it is gone.
    unsafe { comm.allow_capture() }.run(Barrier::new())?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = seat.stream.end_capture(flags)?;
    seat.barrier();

    comm.set_timeout(Duration::from_millis(500));
    let error = seat.fails(|_| comm.close());
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert_says(error, &["CUDA graph", "in the background"]);
    drop(graph);
    Ok(())
}
