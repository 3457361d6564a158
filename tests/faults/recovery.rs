//! Going on with other members.

use std::time::{Duration, Instant};

use nccl::launch::FileRendezvous;
use nccl::{Comm, CommBuilder, Error, UniqueId};
use nccl_harness::Result;

use crate::seat::{AMPLE, Seat, assert_says, cause, pause};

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

/// Whether the loaded NCCL has `function`. If not, `call` must say so and do no harm.
fn supports<T>(function: &str, call: impl FnOnce() -> nccl::Result<T>) -> Result<bool> {
    let has = nccl::sys::load()?.api().has(function);
    if !has {
        let error = call().err().ok_or("an NCCL that lacks it did it")?;
        assert!(matches!(error, Error::Unsupported { .. }), "{error}");
        assert_says(error, &[function]);
    }
    Ok(has)
}

#[track_caller]
fn assert_refused<T>(result: nccl::Result<T>, why: &str) {
    assert_says(result.err().expect("it was not refused"), &[why]);
}

/// A blocking one, and where time is cheap a nonblocking one too.
fn builders(seat: &Seat) -> Vec<CommBuilder> {
    let kinds = if seat.world.is_emulated() { 2 } else { 1 };
    let builder = |kind| Comm::builder().blocking(kind == 0);
    (0..kinds).map(builder).collect()
}

/// Rank 1 leaves and then comes back as the last, and the first communicator outlives both.
pub fn shrink_and_grow(seat: &mut Seat) -> Result {
    for builder in builders(seat) {
        let builder = builder.timeout(AMPLE);
        let comm = seat.join_unconnected(builder.clone())?;
        if supports("ncclCommShrink", || comm.shrink(&[1]))? {
            assert_refused(comm.shrink(&[]), "`excluded` is empty");
            assert_refused(comm.shrink(&[1, 1]), "rank 1 twice");
            assert_refused(comm.shrink(&[1, 9]), "must be below");
            assert_refused(comm.revoke_and_shrink(&[seat.rank]), "holds this rank");
            seat.step(&comm)?;
            seat.barrier();
            let smaller = (seat.rank != 1).then(|| comm.shrink(&[1])).transpose()?;
            seat.barrier();
            if let Some(smaller) = &smaller {
                assert_eq!(smaller.rank(), seat.rank.saturating_sub(1));
                assert_eq!(smaller.size(), seat.size - 1);
                seat.step(smaller)?;
            }
            seat.barrier();
            grow_back(seat, smaller.as_ref(), &builder)?;
        }
        seat.barrier();
        seat.step(&comm)?;
        seat.close(comm)?;
    }
    Ok(())
}

fn grow_back(seat: &mut Seat, smaller: Option<&Comm>, builder: &CommBuilder) -> Result {
    let (stream, size) = (seat.stream.clone(), seat.size);
    let join = |id: &UniqueId, rank| builder.join_growing(stream.clone(), id, rank, size);
    let unused = UniqueId::from_bytes([0; 128]);
    let attempt = || smaller.map_or_else(|| join(&unused, 1), |comm| comm.grow(size, |_| ()));
    if !supports("ncclCommGrow", attempt)? {
        return Ok(());
    }
    let larger = match smaller {
        Some(comm) => {
            let uninvited = |size| comm.grow(size, |_| panic!("a refused grow invited"));
            assert_refused(uninvited(size - 1), "must be above");
            assert_refused(uninvited(size + comm.rank()), "rank 1: grow to");
            comm.grow(size, |id| drop(seat.share_id(|| Ok(id.clone()))))?
        }
        None => {
            assert_refused(join(&unused, 0), "start at the old size");
            join(&seat.share_id(|| unreachable!())?, size - 1)?
        }
    };
    let expected = smaller.map_or(size - 1, Comm::rank);
    assert_eq!((larger.rank(), larger.size()), (expected, size));
    seat.barrier();
    seat.step(&larger)?;
    seat.close(larger)
}

/// The last rank never makes the call that the others revoke.
pub fn revoke_then_shrink(seat: &mut Seat) -> Result {
    for builder in builders(seat) {
        let comm = seat.join_with(builder)?;
        comm.set_timeout(AMPLE);
        if !supports("ncclCommRevoke", || comm.revoke())? {
            seat.step(&comm)?;
            return seat.close(comm);
        }
        if !seat.is_last() {
            seat.launch(&comm)?;
        }
        let pending = comm.completion()?;
        seat.barrier();
        let start = Instant::now();
        comm.revoke()?;
        comm.revoke()?;
        seat.in_time("revoked", start);
        seat.stream.synchronize()?;
        for later in [pending.wait(), comm.status(), comm.barrier()] {
            assert!(matches!(later, Err(Error::Revoked { .. })), "{later:?}");
        }
        seat.barrier();
        let smaller = (!seat.is_last()).then(|| comm.shrink(&[seat.size - 1]));
        let smaller = smaller.transpose()?;
        seat.close(comm)?;
        seat.barrier();
        smaller.iter().try_for_each(|smaller| seat.step(smaller))?;
        seat.barrier();
    }
    Ok(())
}

/// Rank 1 waits, and hears that rank 0 has cancelled the call. The last rank is dead.
pub fn revoke_and_shrink_after_a_death(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    comm.set_timeout(AMPLE);
    if seat.is_last() {
        seat.die();
    }
    seat.launch(&comm)?;
    seat.barrier();
    let (detected, dead) = (Instant::now(), [seat.size - 1]);
    let smaller = if seat.rank == 0 {
        comm.revoke_and_shrink(&dead)?
    } else {
        let error = comm.synchronize().unwrap_err();
        assert!(matches!(error, Error::Revoked { by: 0, .. }), "{error}");
        comm.shrink(&dead)?
    };
    seat.step(&smaller)?;
    assert_recovered(seat, detected);
    assert!(matches!(comm.status(), Err(Error::Revoked { .. })));
    seat.close(comm)?;
    seat.close(smaller)
}

pub fn shrink_fails_after_a_death_on_another_host(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if seat.is_last() {
        seat.die();
    }
    seat.barrier();
    pause(500);
    seat.fails(|seat| comm.revoke_and_shrink(&[seat.size - 1]));
    let comm = comm.regroup(&[0, 1], &FileRendezvous::new(seat.world.scratch_dir()))?;
    seat.step(&comm)?;
    seat.close(comm)
}

pub fn suspend_and_resume(seat: &mut Seat) -> Result {
    for builder in builders(seat) {
        let comm = seat.join_with(builder)?;
        comm.set_timeout(AMPLE);
        let supported = [
            supports("ncclCommSuspend", || comm.suspend())?,
            supports("ncclCommResume", || comm.resume())?,
            supports("ncclCommMemStats", || comm.memory_stats())?,
        ];
        if supported.contains(&false) {
            seat.step(&comm)?;
            return seat.close(comm);
        }
        assert_refused(comm.resume(), "is not suspended");
        let stats = comm.memory_stats()?;
        seat.measured(format!("{stats:?}"));
        assert!(!stats.is_suspended && stats.total == stats.suspendable + stats.persistent);

        seat.launch(&comm)?;
        comm.suspend()?;
        seat.assert_sum_of(seat.size);
        assert!(comm.memory_stats()?.is_suspended);
        for refused in [seat.launch(&comm), comm.suspend(), comm.status()] {
            assert!(
                matches!(refused, Err(Error::Suspended { .. })),
                "{refused:?}"
            );
        }
        comm.resume()?;
        seat.barrier();
        assert!(!comm.memory_stats()?.is_suspended);
        seat.step(&comm)?;

        comm.suspend()?;
        seat.close(comm)?;
    }
    Ok(())
}

pub fn shared_resources_are_not_revoked_or_suspended(seat: &mut Seat) -> Result {
    let comm = seat.join_with(Comm::builder().split_share(true))?;
    comm.set_timeout(AMPLE);
    let child = comm.split(Some(0), 0)?.ok_or("no child")?;
    assert_refused(comm.revoke(), "shares its resources");
    assert_refused(child.suspend(), "shares its resources");
    seat.step(&child)?;
    Ok(seat.step(&comm)?)
}

/// Only rank 1 makes the calls.
pub fn each_change_has_a_deadline(seat: &mut Seat) -> Result {
    let changes: [fn(&Comm) -> nccl::Result<()>; 3] = [
        |comm| comm.suspend(),
        |comm| comm.shrink(&[0]).map(drop),
        |comm| comm.grow(9, |_| ()).map(drop),
    ];
    for change in changes {
        let comm = seat.join_with(Comm::builder().blocking(false))?;
        comm.set_timeout(Duration::from_millis(500));
        if seat.rank == 1 {
            let error = seat.fails(|_| change(&comm));
            assert!(matches!(cause(&error), Error::Timeout { .. }), "{error}");
            assert!(matches!(comm.status(), Err(Error::Dead { .. })));
        }
        seat.barrier();
    }
    Ok(())
}
