//! A rank's process ends without dropping its communicator. It is rank 0, through which the others talk.

use std::time::Instant;

use nccl::ReduceOp::Sum;
use nccl::{Comm, Error};
use nccl_harness::fixture::{Team, assert_says};
use nccl_harness::{Result, Suite};

use crate::worlds::{
    self, assert_all, be_killed, cause, exit, fails_soon, join, ones, pause, scenarios,
};

pub fn register(suite: &mut Suite) {
    let named = scenarios![
        a_killed_rank_is_named,
        an_exit_ends_an_idle_wait,
        a_forked_child_hides_no_death
    ];
    worlds::register(suite, "departures::named", (3, 1), named);
    let done = scenarios![one_that_is_done_may_exit, one_that_is_done_may_be_killed];
    worlds::register(suite, "departures::done", (3, 1), done);
    worlds::register(
        suite,
        "departures::host",
        (4, 2),
        scenarios![ranks_that_are_done_may_be_killed_together],
    );
}

fn names_rank_0(team: &Team, reason: &str, wait: impl FnOnce() -> nccl::Result<()>) -> Result {
    let error = fails_soon(team, Instant::now(), wait());
    assert!(
        matches!(cause(&error), Error::Aborted { by: 0, .. }),
        "{error}"
    );
    assert_says(error, &[reason]);
    team.barrier();
    Ok(())
}

fn sum_without_rank_0(team: &Team, comm: &Comm) -> Result {
    let mut x = ones(team)?;
    names_rank_0(team, "its process ended, or was killed", || {
        comm.all_reduce_in_place(&mut x, Sum)?;
        comm.synchronize()
    })
}

fn a_killed_rank_is_named(team: &Team) -> Result {
    let comm = join(team)?;
    if team.rank() == 0 {
        be_killed(team);
    }
    sum_without_rank_0(team, &comm)
}

fn an_exit_ends_an_idle_wait(team: &Team) -> Result {
    let comm = join(team)?;
    comm.broadcast_bytes(b"a request", 0)?;
    team.barrier();
    if team.rank() == 0 {
        exit(team);
    }
    names_rank_0(team, "its process exited with status 0", || {
        comm.without_deadline().broadcast_bytes(&[], 0).map(drop)
    })
}

fn a_forked_child_hides_no_death(team: &Team) -> Result {
    let comm = join(team)?;
    if team.rank() == 0 {
        // SAFETY: the child makes only system calls. It leaves by itself, after the others' limit.
        unsafe {
            if libc::fork() == 0 {
                libc::sleep(if team.world.is_emulated() { 25 } else { 3 });
                libc::_exit(0);
            }
        }
        be_killed(team);
    }
    let mut x = ones(team)?;
    let (start, summed) = (Instant::now(), comm.all_reduce_in_place(&mut x, Sum));
    let error = fails_soon(team, start, summed.and_then(|()| comm.synchronize()));
    assert_says(
        error,
        &["rank 0 aborted the communicator: its process ended"],
    );
    Ok(())
}

/// The others wait for the shared sum only afterwards, and then go on between themselves.
fn is_no_failure(team: &Team, end: impl FnOnce(&Comm) -> Result) -> Result {
    let (comm, mut x, mut y) = (join(team)?, ones(team)?, ones(team)?);
    comm.all_reduce_in_place(&mut x, Sum)?;
    team.stream.synchronize()?;
    team.barrier();
    if team.rank() == 0 {
        return end(&comm);
    }
    team.barrier();
    comm.synchronize()?;
    assert_all(team, &x, 3)?;
    if team.rank() == 1 {
        comm.recv(&mut y, 2)?;
        comm.synchronize()?;
        assert_all(team, &y, 3)?;
    } else {
        pause(1200);
        comm.send(&x, 1)?;
        comm.synchronize()?;
    }
    team.barrier();
    exit(team)
}

/// Rank 1 dies before it can tell anybody but rank 0, which is stopped for that moment.
fn ranks_that_are_done_may_be_killed_together(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    comm.all_reduce_in_place(&mut x, Sum)?;
    comm.synchronize()?;
    pause(500);
    let process = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).parse::<i32>();
    let processes = team.all_gather(std::process::id().to_string().into());
    if team.rank() < 2 {
        worlds::will_end(team);
    }
    team.barrier();
    if team.rank() == 2 {
        let [first, second] = [process(&processes[0])?, process(&processes[1])?];
        // SAFETY: they are this world's ranks, which wait for it below.
        unsafe {
            libc::kill(first, libc::SIGSTOP);
            libc::kill(second, libc::SIGKILL);
            libc::kill(first, libc::SIGKILL);
        }
    }
    pause(if team.rank() < 2 { 60_000 } else { 500 });
    comm.send_recv(&ones(team)?, &mut x, team.rank() ^ 1, team.rank() ^ 1)?;
    comm.synchronize()?;
    assert_all(team, &x, 1)?;
    exit(team)
}

fn one_that_is_done_may_exit(team: &Team) -> Result {
    is_no_failure(team, |_| exit(team))
}

fn one_that_is_done_may_be_killed(team: &Team) -> Result {
    is_no_failure(team, |comm| {
        comm.synchronize()?;
        be_killed(team)
    })
}
