//! Ranks that differ in ways that are right get no error, and no wait for each other.

use nccl::ReduceOp::{Max, Sum};
use nccl::{AllReduce, Comm, Graph, MemoryKind, PreMulSum};
use nccl_harness::fixture::{Team, assert_fails};
use nccl_harness::{Result, Suite};

use crate::worlds::{
    self, LEN, assert_all, be_stopped, builder, connect, join, ones, pause, scenarios,
};

pub fn register(suite: &mut Suite) {
    let scenarios = scenarios![
        in_many_ways,
        a_root_finishes_first,
        a_rank_ends_after_refusals,
        a_stopped_rank_resumes
    ];
    worlds::register(suite, "right", (3, 2), scenarios);
}

fn in_many_ways(team: &Team) -> Result {
    let comm = join(team)?;
    let (mut x, mut y) = (ones(team)?, ones(team)?);
    let mut graph = Graph::new(&comm, (ones(team)?, ones(team)?));
    graph.record(|recorder, (mut x, mut y)| {
        recorder.labelled("x").all_reduce_in_place(&mut x, Sum)?;
        recorder.all_reduce_in_place(&mut y, Max)
    })?;
    // A group, lone calls and a graph, each from lines of its own.
    match team.rank() {
        0 => nccl::group(|group| {
            group.add(&comm.labelled("x"), AllReduce::in_place(&mut x, Sum))?;
            group.add(&comm, AllReduce::in_place(y.slice_mut(..0), Max))
        })?,
        1 => {
            comm.labelled('x').all_reduce_in_place(&mut x, Sum)?;
            comm.all_reduce_in_place(&mut y.slice_mut(..0), Max)?;
        }
        _ => {
            comm.labelled(String::from("x"))
                .all_reduce_in_place(&mut x, Sum)?;
            comm.all_reduce_in_place(&mut y.slice_mut(..0), Max)?;
        }
    }
    graph.replay()?;
    comm.synchronize()?;
    assert_all(team, &x, 3)?;
    assert_all(team, &graph.buffers().0, 3)?;

    comm.all_reduce_in_place(&mut y, PreMulSum(team.rank() as u32 + 1))?;
    comm.synchronize()?;
    assert_all(team, &y, 6)?;

    // A bucket meets plain buffers, and bytes meet any type.
    let mut bucket = comm.alloc_bucket::<u32>(&[8, 16], MemoryKind::Plain)?;
    let mut bytes = team.stream.alloc_zeros::<u8>(4 * LEN)?;
    match team.rank() {
        0 => comm
            .all_reduce_in_place(&mut bucket, Sum)
            .and_then(|()| comm.send(&y, 2))?,
        1 => comm.all_reduce_in_place(&mut x, Sum)?,
        _ => comm
            .all_reduce_in_place(&mut x, Sum)
            .and_then(|()| comm.recv(&mut bytes, 0))?,
    }
    comm.synchronize()?;
    assert!(team.rank() < 2 || team.stream.clone_dtoh(&bytes)? == 6_u32.to_ne_bytes().repeat(LEN));
    Ok(())
}

/// The others call only once its wait has returned.
fn a_root_finishes_first(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    // The emulator's root always waits for its peers, so there the call is empty.
    let len = if team.world.is_emulated() { 0 } else { LEN };
    for turn in [0, 1] {
        if (team.rank() == 0) == (turn == 0) {
            comm.broadcast(&mut x.slice_mut(..len), 0)?;
            comm.synchronize()?;
        }
        team.barrier();
    }
    Ok(comm.close()?)
}

/// Ranks 0 and 1 then wait for each other for longer than it takes to blame a rank that has left.
fn go_on_without_rank_2(team: &Team, comm: Comm) -> Result {
    let mut x = ones(team)?;
    match team.rank() {
        0 => comm.recv(&mut x, 1)?,
        1 => {
            pause(1500);
            comm.send(&x, 0)?;
        }
        _ => {}
    }
    Ok(comm.close()?)
}

fn a_rank_ends_after_refusals(team: &Team) -> Result {
    let (comm, other) = (join(team)?, ones(team)?);
    if team.rank() == 0 {
        let failed = Graph::new(&comm, ones(team)?).record(|recorder, mut x| {
            recorder.all_reduce_in_place(&mut x, Sum)?;
            recorder.send(&other, 2)
        });
        assert_fails(failed, "its graph owns");
    }
    go_on_without_rank_2(team, comm)?;

    let (comm, mut x) = (team.new_comm(builder().check(true))?, ones(team)?);
    connect(team, &comm)?;
    let refused = nccl::group(|group| {
        let (first, second) = x.split_at_mut(8);
        group.add(&comm, AllReduce::in_place(first, Sum))?;
        match team.rank() {
            0 => group.add(&comm, AllReduce::in_place(second, Sum)),
            _ => Ok(()),
        }
    });
    assert!(assert_fails(refused, "none of them was launched").communicator_survived());
    go_on_without_rank_2(team, comm)
}

/// Rank 0, through which the others talk.
fn a_stopped_rank_resumes(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    comm.all_reduce_in_place(&mut x, Sum)?;
    team.stream.synchronize()?;
    if team.rank() == 0 {
        be_stopped(team, 2500);
    }
    pause(100);
    comm.synchronize()?;
    comm.all_reduce_in_place(&mut x, Sum)?;
    comm.synchronize()?;
    assert_all(team, &x, 9)
}
