//! A failure on one communicator of a 2 × 2 mesh, as the others see it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nccl::ReduceOp::{Max, Sum};
use nccl::launch::FileRendezvous;
use nccl::{Comm, Error, Mesh};
use nccl_harness::fixture::{Team, assert_says};
use nccl_harness::{Result, Suite};

use crate::worlds::{
    self, DEADLINE, assert_all, be_stopped, builder, cause, connect, fails_soon, ones, pause,
    scenarios,
};

pub fn register(suite: &mut Suite) {
    let scenarios = scenarios![
        a_stuck_axis_names_the_first_failure,
        a_rank_that_gives_up_names_it_too,
        a_rank_that_returns_early_is_named,
        a_rank_that_panics_is_named,
        a_mismatch_reaches_the_other_axis,
        a_second_failure_of_one_name_spoils_too,
        a_server_goes_on_decoding,
        captured_ranks_close_one_by_one,
        a_new_communicator_is_the_recovery,
        a_stopped_rank_passes_no_garbage_on,
    ];
    worlds::register(suite, "axes", (4, 2), scenarios);
    let (revoke, revoked) = (
        nccl::Version::new(2, 28, 7),
        scenarios![a_late_rank_launches_into_garbage],
    );
    worlds::register_from(revoke, suite, "revoked", (4, 2), revoked);
}

/// `tp` is ranks 0 and 1, or 2 and 3.
fn mesh(team: &Team) -> Result<(Comm, Mesh)> {
    let world = team.new_comm(builder())?;
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    mesh.axes().try_for_each(|(_, comm)| connect(team, comm))?;
    Ok((world, mesh))
}

#[track_caller]
fn assert_follows_tp(error: &Error, first_rank: usize) {
    let Error::Spoiled {
        communicator,
        world_rank,
        ..
    } = cause(error)
    else {
        panic!("{error}");
    };
    assert_eq!((&**communicator, *world_rank), ("\"tp\"", first_rank));
}

/// Nobody waits on `tp`, so nothing is cancelled.
fn a_stuck_axis_names_the_first_failure(team: &Team) -> Result {
    let ((_world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let start = Instant::now();
    if team.rank() == 1 {
        mesh["tp"].abort_handle().abort();
    } else {
        mesh["tp"].all_reduce_in_place(&mut x, Sum)?;
    }
    if team.rank().is_multiple_of(2) {
        let summed = mesh["dp"].all_reduce_in_place(&mut x, Sum);
        let error = fails_soon(team, start, summed.and_then(|()| mesh["dp"].synchronize()));
        assert_follows_tp(&error, 1);
        assert_says(error, &["the program asked for it"]);
    }
    team.barrier();
    Ok(())
}

/// Rank 0 is given the error, and never makes its call on `dp`.
fn a_rank_that_gives_up_names_it_too(team: &Team) -> Result {
    let ((world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let start = Instant::now();
    match team.rank() {
        0 => {
            mesh["tp"].all_reduce_in_place(&mut x, Sum)?;
            fails_soon(team, start, mesh["tp"].synchronize());
        }
        1 => mesh["tp"].abort_handle().abort(),
        2 => {
            mesh["dp"].all_reduce_in_place(&mut x, Sum)?;
            let error = fails_soon(team, start, mesh["dp"].synchronize());
            assert_says(
                error,
                &["communicator \"tp\" failed on world rank 1: the program asked"],
            );
        }
        _ => {}
    }
    drop((mesh, world));
    Ok(())
}

/// Rank 1 lets go of `tp` last. NCCL's teardown of the others waits for ranks that wait for it there.
fn leaves_tp_last(team: &Team, reason: &str, leave: fn([Comm; 3])) -> Result {
    let ((world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let comms = [world, mesh["dp"].clone(), mesh["tp"].clone()];
    drop(mesh);
    let (start, tp) = (Instant::now(), &comms[2]);
    match team.rank() {
        0 => {
            tp.all_reduce_in_place(&mut x, Sum)?;
            assert_says(fails_soon(team, start, tp.synchronize()), &[reason]);
        }
        1 => leave(comms),
        _ => {}
    }
    team.barrier();
    Ok(())
}

fn a_rank_that_returns_early_is_named(team: &Team) -> Result {
    leaves_tp_last(team, "rank 1 aborted the communicator: it left", drop)
}

fn a_rank_that_panics_is_named(team: &Team) -> Result {
    leaves_tp_last(team, "it was dropped during a panic", |comms| {
        let unwind = move || {
            let _comms = comms;
            std::panic::resume_unwind(Box::new(()))
        };
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            unwind,
        )));
    })
}

fn a_mismatch_reaches_the_other_axis(team: &Team) -> Result {
    let ((_world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let start = Instant::now();
    mesh["tp"].all_reduce_in_place(&mut x, if team.rank() == 1 { Max } else { Sum })?;
    let summed = mesh["dp"].all_reduce_in_place(&mut x, Sum);
    let error = fails_soon(team, start, summed.and_then(|()| mesh["dp"].synchronize()));
    assert_says(
        error,
        &[
            "communicator \"tp\"",
            "the ranks made different calls",
            "rank 1: all_reduce(24 x u32, max)",
        ],
    );
    team.barrier();
    Ok(())
}

/// The second mesh is the recovery from the first one's failure, but not from its own.
fn a_second_failure_of_one_name_spoils_too(team: &Team) -> Result {
    let ((_world, first), mut x) = (mesh(team)?, ones(team)?);
    if team.rank() == 0 {
        first["tp"].all_reduce_in_place(&mut x, Sum)?;
        fails_soon(team, Instant::now(), first["tp"].synchronize());
    } else if team.rank() == 1 {
        first["tp"].abort_handle().abort();
    }
    team.barrier();
    a_stuck_axis_names_the_first_failure(team)
}

/// Rank 1 has cancelled, with everybody's consent, before rank 0 makes its call.
fn a_late_rank_launches_into_garbage(team: &Team) -> Result {
    let ((_world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let (tp, dp) = (&mesh["tp"], &mesh["dp"]);
    std::thread::scope(|scope| {
        if team.rank() == 1 {
            tp.all_reduce_in_place(&mut x, Sum)?;
            // It returns once rank 0 has ended its own too.
            scope.spawn(|| tp.revoke());
        }
        pause(700);
        if team.rank() == 0 {
            tp.all_reduce_in_place(&mut x, Sum)?;
        }
        if team.rank().is_multiple_of(2) {
            let (start, summed) = (Instant::now(), dp.all_reduce_in_place(&mut x, Sum));
            assert_follows_tp(
                &fails_soon(team, start, summed.and_then(|()| dp.synchronize())),
                1,
            );
        }
        team.barrier();
        tp.abort_handle().abort();
        Ok(())
    })
}

/// Each rank may have replays on both axes that nobody sees.
fn captured_ranks_close_one_by_one(team: &Team) -> Result {
    let ((_world, mesh), mut x) = (mesh(team)?, ones(team)?);
    for (_, comm) in mesh.axes() {
        // SAFETY: nothing is captured.
        unsafe { comm.allow_capture() }.all_reduce_in_place(&mut x, Sum)?;
    }
    team.stream.synchronize()?;
    pause(400 * team.rank() as u64);
    mesh.axes().try_for_each(|(_, comm)| comm.synchronize())?;
    assert_all(team, &x, 4)?;
    worlds::exit(team)
}

/// The abort spoils `dp` too, which nothing finds out until the new communicator's wait asks.
fn a_new_communicator_is_the_recovery(team: &Team) -> Result {
    let ((_world, mesh), mut x) = (mesh(team)?, ones(team)?);
    // SAFETY: nothing is captured.
    unsafe { mesh["dp"].allow_capture() }.all_reduce_in_place(&mut x, Sum)?;
    mesh["dp"].synchronize()?;
    team.barrier();
    if team.rank().is_multiple_of(2) {
        mesh["tp"].all_reduce_in_place(&mut x, Sum)?;
    }
    team.barrier();
    mesh["tp"].abort_handle().abort();
    let (new, mut x) = (worlds::join(team)?, ones(team)?);
    team.together(&new, || new.all_reduce_in_place(&mut x, Sum))?;
    assert_all(team, &x, 4)
}

/// Rank 3 never takes part in the update, which has a thread and a stream of its own.
fn a_server_goes_on_decoding(team: &Team) -> Result {
    let (world, mesh) = mesh(team)?;
    connect(team, &world)?;
    let update = world.on(&team.stream.context().new_stream()?);
    let (mut weights, src, mut x) = (ones(team)?, ones(team)?, ones(team)?);
    update.set_timeout(Duration::from_secs(1));
    let (has_failed, rank) = (AtomicBool::new(false), team.rank());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if rank != 3 {
                let summed = update.all_reduce_in_place(&mut weights, Sum);
                let error = summed.and_then(|()| update.synchronize()).unwrap_err();
                assert_says(error, &["timed out"]);
            }
            pause(if rank == 3 { 2500 } else { 700 });
            has_failed.store(true, Ordering::Relaxed);
        });
        let vote = || u8::from(has_failed.load(Ordering::Relaxed));
        while mesh["tp"].all_reduce_scalar(vote(), nccl::ReduceOp::Min)? == 0 {
            // So that its peer is in a wait when the update's deadline passes.
            pause(20 * (rank as u64 % 2));
            mesh["tp"].all_reduce(&src, &mut x, Sum)?;
            mesh["tp"].synchronize()?;
            assert_all(team, &x, 2)?;
        }
        Result::Ok(())
    })?;
    team.barrier();
    Ok(())
}

/// Rank 0 has queued both sums, and cannot hear of rank 1's timeout. The others then go on without it.
fn a_stopped_rank_passes_no_garbage_on(team: &Team) -> Result {
    let ((world, mesh), mut x) = (mesh(team)?, ones(team)?);
    let (tp, dp, mut y) = (&mesh["tp"], &mesh["dp"], ones(team)?);
    if team.rank() == 0 {
        tp.recv(&mut x, 1)?;
        dp.all_reduce_in_place(&mut x, Sum)?;
        be_stopped(team, 6000);
        pause(500);
        // Its receive may since have finished, on what rank 1's cancelled send left.
        assert!(dp.synchronize().is_err());
        return Ok(());
    }
    pause(300);
    [tp, dp]
        .iter()
        .for_each(|comm| comm.set_timeout(Duration::from_secs(1)));
    if team.rank() == 1 {
        tp.recv(&mut y, 0)?;
        tp.send(&x, 0)?;
        assert_says(tp.synchronize().unwrap_err(), &["no answer from rank 0"]);
    } else if team.rank() == 2 {
        dp.set_timeout(Duration::from_millis(2500));
        dp.all_reduce_in_place(&mut x, Sum)?;
        assert_says(dp.synchronize().unwrap_err(), &["no answer from rank 0"]);
    }
    let rest = world.regroup(&[1, 2, 3], &FileRendezvous::new(team.world.scratch_dir()))?;
    rest.set_timeout(DEADLINE);
    assert_eq!(rest.all_reduce_scalar(1, Sum)?, 3);
    Ok(())
}
