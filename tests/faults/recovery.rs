//! Going on with other members.

use std::time::{Duration, Instant};

use nccl::launch::FileRendezvous;
use nccl_harness::Result;

use crate::seat::Seat;

/// Recovery is timed from the last survivor's error to the first right sum.
fn assert_recovered(seat: &Seat, detected: Instant) {
    let took = detected.elapsed();
    seat.measured(format!("recovered {took:.2?} after detection"));
    assert!(took < Duration::from_secs(2) || seat.world.is_emulated());
}

pub fn regroup_without_rank_0(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if seat.rank == 0 {
        seat.die();
    }
    seat.fails(|seat| seat.step(&comm));
    let answers = seat.all_gather(vec![1]);
    let detected = Instant::now();
    let members = Vec::from_iter((0..seat.size).filter(|&rank| !answers[rank].is_empty()));
    let comm = comm.regroup(&members, &FileRendezvous::new(seat.world.scratch_dir()))?;
    seat.step(&comm)?;
    assert_recovered(seat, detected);
    assert_eq!((comm.rank(), comm.size()), (seat.rank - 1, seat.size - 1));
    seat.close(comm)
}
