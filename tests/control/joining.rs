//! Every way to make a communicator gets the channel, or says that it has none.

use std::ptr::null_mut;

use nccl::ReduceOp::{Max, Sum};
use nccl::launch::FileRendezvous;
use nccl::{Comm, Error, UniqueId, Version, sys};
use nccl_harness::fixture::{Team, assert_fails};
use nccl_harness::{Result, Suite};

use crate::worlds::{self, assert_all, builder, ones, scenarios};

pub fn register(suite: &mut Suite) {
    let scenarios = scenarios![
        children_and_successors,
        a_peer_of_another_binding,
        an_id_of_another_binding,
        an_id_of_another_release
    ];
    worlds::register(suite, "joining", (3, 2), scenarios);
}

/// Only the last rank passes `Max`.
fn assert_compares(team: &Team, comm: &Comm) -> Result {
    assert!(comm.confirms_waits());
    let op = if comm.rank() + 1 == comm.size() {
        Max
    } else {
        Sum
    };
    comm.all_reduce_in_place(&mut ones(team)?.slice_mut(..0), op)?;
    assert!(matches!(comm.barrier(), Err(Error::Mismatch { .. })));
    Ok(())
}

fn children_and_successors(team: &Team) -> Result {
    let (world, rank) = (team.new_comm(builder())?, team.rank());
    // The keys reverse the order.
    if let Some(child) = world.split((rank != 1).then_some(0), 2 - rank)? {
        assert_compares(team, &child)?;
    }
    if nccl::version()? >= Version::new(2, 29, 2) {
        let rest = (rank != 2).then(|| world.shrink(&[2])).transpose()?;
        let invite = |id: &UniqueId| drop(team.all_gather(id.to_string().into()));
        let grown = match &rest {
            Some(rest) => rest.grow(3, invite)?,
            None => {
                let id = String::from_utf8(team.all_gather(Vec::new()).remove(0))?.parse()?;
                builder().join_growing(team.stream.clone(), &id, 2, 3)?
            }
        };
        assert_compares(team, &grown)?;
        rest.iter()
            .try_for_each(|rest| assert_compares(team, rest))?;
    }
    team.barrier();
    assert_compares(
        team,
        &world.regroup(&[0, 1, 2], &FileRendezvous::new(team.world.scratch_dir()))?,
    )
}

/// Rank 1 joins as C would.
fn a_peer_of_another_binding(team: &Team) -> Result {
    let id = team.share_id(UniqueId::new)?;
    let comm = if team.rank() == 1 {
        let (mut raw, internal) = (null_mut(), id.as_bytes().map(|byte| byte as _));
        team.stream.context().bind_to_thread()?;
        // SAFETY: the id is NCCL's, and the new handle is handed over at once.
        unsafe {
            assert_eq!(
                (sys::load()?.api().ncclCommInitRank)(
                    &mut raw,
                    3,
                    sys::ncclUniqueId { internal },
                    1
                )
                .0,
                0
            );
            builder().from_raw(team.stream.clone(), raw)?
        }
    } else {
        team.init(&builder(), &id)?
    };
    assert!(!comm.confirms_waits());
    let mut x = ones(team)?;
    comm.all_reduce_in_place(&mut x, Sum)?;
    comm.synchronize()?;
    assert_all(team, &x, 3)?;
    // The ranks of this crate still compare their calls.
    comm.all_reduce_in_place(&mut x.slice_mut(..0), [Sum, Sum, Max][team.rank()])?;
    team.barrier();
    assert_eq!(
        matches!(comm.synchronize(), Err(Error::Mismatch { .. })),
        team.rank() != 1
    );
    Ok(())
}

fn an_id_of_another_binding(team: &Team) -> Result {
    let id = team.share_id(|| {
        let mut raw = sys::ncclUniqueId { internal: [0; 128] };
        // SAFETY: `raw` is a whole id to write to.
        let status = unsafe { (sys::load()?.api().ncclGetUniqueId)(&mut raw) };
        assert_eq!(status.0, 0);
        Ok(UniqueId::from_bytes(raw.internal.map(|byte| byte as _)))
    })?;
    let comm = team.init(&builder(), &id)?;
    let hosts = team.all_gather(std::env::var("NCCL_HOSTID")?.into());
    if hosts[0] == hosts[2] {
        return assert_compares(team, &comm);
    }
    assert!(!comm.confirms_waits());
    assert_eq!(comm.all_reduce_scalar(1, Sum)?, 3);
    Ok(())
}

fn an_id_of_another_release(team: &Team) -> Result {
    let mut bytes = *team.share_id(UniqueId::new)?.as_bytes();
    let mark = bytes
        .windows(5)
        .position(|it| it == b"rust\0")
        .ok_or("no mark")?;
    bytes[mark + 5] += 1;
    assert_fails(
        team.init(&builder(), &UniqueId::from_bytes(bytes)),
        "another release of the crate",
    );
    Ok(())
}
