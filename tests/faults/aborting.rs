//! A program aborts on purpose.

use std::thread;
use std::time::{Duration, Instant};

use nccl::Error;
use nccl_harness::Result;

use crate::seat::{AMPLE, Seat, cause, pause};

/// The last rank never calls. Rank 0's cancelled kernel can feed the others garbage on which
/// theirs finish, and their deadline is far off, so only its notice gives them their error.
pub fn reaches_the_neighbours_at_once(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    comm.set_timeout(AMPLE);
    if !seat.is_last() {
        seat.launch(&comm)?;
    }
    seat.barrier();
    if seat.rank == 0 {
        let handle = comm.abort_handle();
        thread::spawn(move || {
            pause(100);
            handle.abort();
        });
    }
    if !seat.is_last() {
        let error = seat.fails(|_| comm.synchronize());
        assert!(
            matches!(cause(&error), Error::Aborted { by: 0, .. }),
            "{error}"
        );
    }
    seat.barrier();
    assert!(seat.step(&comm).is_err());
    Ok(())
}

/// On every rank two threads abort twice, while the rank's own makes calls or, in every other
/// round, is dropping the communicator.
pub fn races_with_calls_and_drop(seat: &mut Seat) -> Result {
    let (rounds, microseconds) = if seat.world.is_emulated() {
        (30, 3_000)
    } else {
        (4, 50_000)
    };
    let mut longest = Duration::ZERO;
    for round in 0..rounds {
        let comm = seat.join()?;
        let delays = Vec::from_iter((0..2 * seat.size).map(|_| seat.random(microseconds)));
        let start = Instant::now();
        let aborters = [0, 1].map(|index| {
            let (handle, delay) = (comm.abort_handle(), delays[2 * seat.rank + index]);
            thread::spawn(move || {
                thread::sleep(Duration::from_micros(delay));
                handle.abort();
                handle.abort();
            })
        });
        if round % 2 == 0 {
            while seat.step(&comm).is_ok() {}
            assert!(comm.status().is_err());
        } else {
            let _ = seat.launch(&comm);
        }
        drop(comm);
        for aborter in aborters {
            aborter.join().expect("abort panicked");
        }
        seat.stream.synchronize()?;
        longest = longest.max(start.elapsed());
        seat.barrier();
    }
    seat.in_time(
        &format!("the longest of {rounds} rounds ended"),
        Instant::now() - longest,
    );
    Ok(())
}
