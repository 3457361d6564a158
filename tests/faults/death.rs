//! A rank's process is killed or stopped.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use nccl::{Comm, Error, UniqueId};
use nccl_harness::Result;

use crate::member::{DEADLINE, Member, park_forever, pause};
use crate::series::note;

fn work(member: &mut Member, comm: &Comm) -> nccl::Result<Infallible> {
    loop {
        member.mixed_step(comm)?;
    }
}

/// A communicator that has made every connection that [`work`] needs.
fn join(member: &mut Member) -> Result<Comm> {
    let comm = member.join_unconnected(Comm::builder())?;
    member.mixed_step(&comm)?;
    member.shorten_deadline(&comm);
    Ok(comm)
}

fn survive(member: &mut Member, comm: &Comm, fault: Instant) -> Result {
    let result = work(member, comm);
    member.error_since(fault, result);
    assert!(matches!(member.launch(comm), Err(Error::Dead { .. })));
    Ok(())
}

pub fn between_calls(member: &mut Member) -> Result {
    let comm = join(member)?;
    if member.is_last() {
        member.die();
    }
    let fault = Instant::now();
    member.barrier();
    survive(member, &comm, fault)
}

/// Its kernel is running, since rank 0 holds the call up until it is dead.
pub fn mid_call(member: &mut Member) -> Result {
    let comm = join(member)?;
    let delay = Duration::from_millis(200);
    let fault = Instant::now() + delay;
    if member.is_last() {
        member.die_in(delay);
        member.step(&comm)?;
        return Err("a call finished without rank 0".into());
    }
    if member.rank() == 0 {
        pause(500);
    }
    survive(member, &comm, fault)
}

pub fn stopped(member: &mut Member) -> Result {
    let comm = join(member)?;
    if member.is_last() {
        member.world.note(note::STOP_ME);
        park_forever();
    }
    member.barrier();
    survive(member, &comm, Instant::now())
}

/// It has checked in, and rank 1 holds init up until it is dead. That leaves threads behind, so it
/// comes last in a series.
pub fn in_init(member: &mut Member) -> Result {
    let id = member.share_id(UniqueId::new)?;
    let builder = Comm::builder().timeout(DEADLINE);
    if member.is_last() {
        member.die_in(Duration::from_millis(300));
        member.init(&builder, &id)?;
        return Err("init finished without rank 1".into());
    }
    if member.rank() == 1 {
        member.barrier();
    }
    let start = Instant::now();
    let error = std::thread::scope(|scope| {
        let (stream, rank, size) = (member.stream.clone(), member.rank(), member.size());
        let joining = scope.spawn(move || builder.init(stream, &id, rank, size));
        if member.rank() != 1 {
            member.barrier();
        }
        joining.join().unwrap()
    });
    member.error_since(start, error);
    Ok(())
}

/// Picks a rank to die within `milliseconds`. Gives the moment to all but that rank.
fn kill_a_random_rank(member: &mut Member, milliseconds: u64) -> Option<Instant> {
    let victim = member.random(member.size() as u64) as usize;
    let delay = Duration::from_micros(member.random(milliseconds * 1000));
    if member.rank() == victim {
        member.measured(format!("killed at {delay:.1?}"));
        member.die_in(delay);
    }
    (member.rank() != victim).then(|| Instant::now() + delay)
}

pub fn at_a_random_moment(member: &mut Member) -> Result {
    let comm = join(member)?;
    match kill_a_random_rank(member, 200) {
        Some(fault) => survive(member, &comm, fault),
        None => Err(work(member, &comm).unwrap_err().into()),
    }
}

/// In init or in a first call, where a survivor can be blocked until the watchdog ends it.
pub fn at_a_random_moment_of_start_up(member: &mut Member) -> Result {
    let id = member.share_id(UniqueId::new)?;
    let fault = kill_a_random_rank(member, if member.world.is_emulated() { 10 } else { 500 });
    let joined = member.init(&Comm::builder().timeout(DEADLINE), &id);
    let result = joined.as_ref().map_err(Error::clone).and_then(|comm| {
        member.world.note(note::STUCK);
        work(member, comm)
    });
    let Some(fault) = fault else { park_forever() };
    member.error_since(fault, result);
    // It waits for the abort once more, which a call that is still connecting holds up.
    let start = Instant::now();
    drop(joined);
    member.in_time("dropped", start);
    Ok(())
}
