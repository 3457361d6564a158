//! Calls with no deadline, beside calls that have one.

use std::thread;
use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::launch::FileRendezvous;
use nccl::{Comm, Error, Graph, Version};
use nccl_harness::fixture::{Team, assert_fails, assert_says};
use nccl_harness::{Result, Suite};

use crate::worlds::{self, DEADLINE, assert_all, cause, join, ones, pause, scenarios};

const SHORT: Duration = Duration::from_millis(500);

pub fn register(suite: &mut Suite) {
    let scenarios = scenarios![
        a_connect_waits_behind_an_idle_call,
        a_recorder_cannot_idle,
        a_call_keeps_its_deadline_behind_another_threads,
    ];
    worlds::register(suite, "idling", (2, 1), scenarios);
    let scenarios = scenarios![
        changes_wait_for_a_late_rank,
        an_idle_resume_misses_a_rank_that_left
    ];
    worlds::register_from(
        Version::new(2, 29, 7),
        suite,
        "idling::changes",
        (3, 1),
        scenarios,
    );
}

/// Rank 0 makes `call` well after the others' deadline.
fn with_a_late_rank<T>(
    team: &Team,
    comm: &Comm,
    call: impl FnOnce() -> nccl::Result<T>,
) -> Result<T> {
    team.barrier();
    if team.rank() == 0 {
        pause(1500);
    } else {
        comm.set_timeout(SHORT);
    }
    let outcome = thread::scope(|scope| {
        // What follows the wait may be slow on a busy machine.
        scope.spawn(|| {
            pause(1200);
            comm.set_timeout(DEADLINE);
        });
        call()
    });
    Ok(outcome?)
}

fn changes_wait_for_a_late_rank(team: &Team) -> Result {
    let comm = join(team)?;
    let idle = comm.without_deadline();
    with_a_late_rank(team, &comm, || idle.suspend())?;
    with_a_late_rank(team, &comm, || idle.resume())?;
    let pair = with_a_late_rank(team, &comm, || {
        idle.split((team.rank() < 2).then_some(0), 0)
    })?;
    let invite = |id: &str| String::from_utf8_lossy(&team.all_gather(id.into())[0]).parse();
    let grown = match &pair {
        Some(pair) => pair.without_deadline().grow(3, |id| {
            pair.set_timeout(SHORT);
            drop(invite(&id.to_string()));
        }),
        None => {
            let id = invite("")?;
            pause(1500);
            worlds::builder().join_growing(team.stream.clone(), &id, 2, 3)
        }
    }?;
    pair.inspect(|pair| pair.set_timeout(DEADLINE));
    assert_eq!(grown.all_reduce_scalar(1, Sum)?, 3);

    let folder = FileRendezvous::new("unused");
    for refused in [
        idle.revoke(),
        idle.shrink(&[0]).map(drop),
        idle.regroup(&[0], &folder).map(drop),
    ] {
        assert_fails(refused, "not on `without_deadline()`");
    }
    Ok(comm.barrier()?)
}

fn an_idle_resume_misses_a_rank_that_left(team: &Team) -> Result {
    let comm = join(team)?;
    comm.suspend()?;
    team.barrier();
    if team.rank() == 0 {
        drop(comm);
    } else {
        let error = comm.without_deadline().resume().unwrap_err();
        assert_says(error, &["rank 0 aborted the communicator: it left"]);
    }
    team.barrier();
    Ok(())
}

fn a_connect_waits_behind_an_idle_call(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    with_a_late_rank(team, &comm, || {
        comm.without_deadline().all_reduce_in_place(&mut x, Sum)?;
        nccl::connect(std::slice::from_ref(&comm))
    })?;
    assert_all(team, &x, 2)
}

fn a_recorder_cannot_idle(team: &Team) -> Result {
    let comm = join(team)?;
    let mut graph = Graph::new(&comm, ones(team)?);
    let refused = graph
        .record(|recorder, mut x| recorder.without_deadline().all_reduce_in_place(&mut x, Sum));
    assert_fails(refused, "Make the graph from `comm.without_deadline()`");
    let idle = comm.without_deadline();
    let refused =
        graph.record(|recorder, mut x| recorder.with(&idle).all_reduce_in_place(&mut x, Sum));
    assert_fails(refused, "Make the graph from `comm.without_deadline()`");

    let mut graph = Graph::new(&idle, graph.into_buffers());
    graph.record(|recorder, mut x| recorder.all_reduce_in_place(&mut x, Sum))?;
    with_a_late_rank(team, &comm, || {
        graph.replay().and_then(|()| comm.synchronize())
    })?;
    assert_all(team, graph.buffers(), 2)
}

/// One of rank 1's threads waits for a request, which rank 0 never sends.
fn a_call_keeps_its_deadline_behind_another_threads(team: &Team) -> Result {
    for (idles_on_host, calls_on_host) in
        [(true, true), (true, false), (false, true), (false, false)]
    {
        let (comm, mut x, y) = (join(team)?, ones(team)?, ones(team)?);
        if team.rank() == 1 {
            comm.set_timeout(SHORT);
            let idle = comm.without_deadline();
            let error = thread::scope(|scope| {
                scope.spawn(|| match idles_on_host {
                    true => idle.recv_bytes(0).map(drop),
                    false => idle.recv(&mut x, 0).and_then(|()| idle.synchronize()),
                });
                pause(1000);
                let sent = match calls_on_host {
                    true => comm.send_bytes(b"an answer", 0),
                    false => comm.send(&y, 0).and_then(|()| comm.synchronize()),
                };
                sent.unwrap_err()
            });
            assert!(matches!(cause(&error), Error::Timeout { .. }), "{error}");
            assert_says(error, &["behind another thread's"]);
        }
        team.barrier();
    }
    Ok(())
}
