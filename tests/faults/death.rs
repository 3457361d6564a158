//! A rank's process is killed or stopped.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use nccl::{Comm, Error, UniqueId};
use nccl_harness::Result;

use crate::seat::{DEADLINE, Seat, pause, wait_for_the_end};
use crate::series::note;

fn work(seat: &mut Seat, comm: &Comm) -> nccl::Result<Infallible> {
    loop {
        seat.mixed_step(comm)?;
    }
}

/// A communicator that has made every connection that [`work`] needs.
fn join(seat: &mut Seat) -> Result<Comm> {
    let comm = seat.join_unconnected(Comm::builder())?;
    seat.mixed_step(&comm)?;
    seat.shorten_deadline(&comm);
    Ok(comm)
}

fn survive(seat: &mut Seat, comm: &Comm, fault: Instant) -> Result {
    let result = work(seat, comm);
    seat.error_since(fault, result);
    assert!(matches!(seat.launch(comm), Err(Error::Dead { .. })));
    Ok(())
}

pub fn between_calls(seat: &mut Seat) -> Result {
    let comm = join(seat)?;
    if seat.is_last() {
        seat.die();
    }
    let fault = Instant::now();
    seat.barrier();
    survive(seat, &comm, fault)
}

/// Its kernel is running, since rank 0 holds the call up until it is dead.
pub fn mid_call(seat: &mut Seat) -> Result {
    let comm = join(seat)?;
    let delay = Duration::from_millis(200);
    let fault = Instant::now() + delay;
    if seat.is_last() {
        seat.die_in(delay);
        seat.step(&comm)?;
        return Err("a call finished without rank 0".into());
    }
    if seat.rank == 0 {
        pause(500);
    }
    survive(seat, &comm, fault)
}

pub fn stopped(seat: &mut Seat) -> Result {
    let comm = join(seat)?;
    if seat.is_last() {
        seat.world.note(note::STOP_ME);
        wait_for_the_end();
    }
    seat.barrier();
    survive(seat, &comm, Instant::now())
}

/// It has checked in, and rank 1 holds init up until it is dead. That leaves threads behind, so it
/// comes last in a series.
pub fn in_init(seat: &mut Seat) -> Result {
    let id = seat.share_id(UniqueId::new)?;
    let builder = Comm::builder().timeout(DEADLINE);
    if seat.is_last() {
        seat.die_in(Duration::from_millis(300));
        seat.init(&builder, &id)?;
        return Err("init finished without rank 1".into());
    }
    if seat.rank == 1 {
        seat.barrier();
    }
    let start = Instant::now();
    let error = std::thread::scope(|scope| {
        let (stream, rank, size) = (seat.stream.clone(), seat.rank, seat.size);
        let joining = scope.spawn(move || builder.init(stream, &id, rank, size));
        if seat.rank != 1 {
            seat.barrier();
        }
        joining.join().unwrap()
    });
    seat.error_since(start, error);
    Ok(())
}

/// Picks a rank to die within `milliseconds`. Gives the moment to all but that rank.
fn draw_lots(seat: &mut Seat, milliseconds: u64) -> Option<Instant> {
    let victim = seat.random(seat.size as u64) as usize;
    let delay = Duration::from_micros(seat.random(milliseconds * 1000));
    if seat.rank == victim {
        seat.measured(format!("killed at {delay:.1?}"));
        seat.die_in(delay);
    }
    (seat.rank != victim).then(|| Instant::now() + delay)
}

pub fn at_a_random_moment(seat: &mut Seat) -> Result {
    let comm = join(seat)?;
    match draw_lots(seat, 200) {
        Some(fault) => survive(seat, &comm, fault),
        None => Err(work(seat, &comm).unwrap_err().into()),
    }
}

/// In init or in a first call, where a survivor can be blocked until the watchdog ends it.
pub fn at_a_random_moment_of_start_up(seat: &mut Seat) -> Result {
    let id = seat.share_id(UniqueId::new)?;
    let fault = draw_lots(seat, if seat.world.is_emulated() { 10 } else { 500 });
    let result = seat
        .init(&Comm::builder().timeout(DEADLINE), &id)
        .and_then(|comm| {
            seat.world.note(note::STUCK);
            work(seat, &comm)
        });
    match fault {
        Some(fault) => drop(seat.error_since(fault, result)),
        None => wait_for_the_end(),
    }
    Ok(())
}
