//! Two ranks make calls that differ, under the default settings.

use std::time::Instant;

use nccl::ReduceOp::{Max, Sum};
use nccl::cudarc::driver::CudaSlice;
use nccl::{AllReduce, AllToAll, Comm, Error, Graph, MemoryKind};
use nccl_harness::fixture::{Team, assert_says};
use nccl_harness::{Result, Suite};

use crate::worlds::{self, LEN, builder, exit, fails_soon, join, ones, pause, scenarios, will_end};

pub fn register(suite: &mut Suite) {
    let collectives = scenarios![
        operation,
        count,
        data_type,
        operator,
        root,
        labels,
        host_values
    ];
    worlds::register(suite, "differing::collectives", (2, 1), collectives);
    let shapes = scenarios![
        memory,
        uneven_counts,
        uneven_pair,
        fused_lengths,
        packed_on_one_rank,
        bucket_layout,
        grouping,
        graphs
    ];
    worlds::register(suite, "differing::shapes", (2, 1), shapes);
    worlds::register(
        suite,
        "differing::first",
        (4, 2),
        scenarios![the_very_first_call],
    );
    let blocked = scenarios![a_first_call_that_never_connects];
    worlds::register(suite, "differing::blocked", (3, 1), blocked);
    let messages = scenarios![
        message_size,
        message_type,
        message_label,
        typed_and_bytes,
        far_ahead,
        after_leaving
    ];
    worlds::register(suite, "differing::messages", (2, 1), messages);
    let crossings = scenarios![
        across_an_all_to_all,
        across_a_gather,
        an_ordered_sum_overtakes
    ];
    worlds::register(suite, "differing::crossings", (2, 1), crossings);
}

/// Both ranks' waits must give the mismatch, with each call and its line. `calls` is told whether this
/// is rank 0.
fn differ(
    team: &Team,
    comm: &Comm,
    parts: [&str; 2],
    calls: impl FnOnce(bool, &mut CudaSlice<u32>) -> nccl::Result<()>,
) -> Result {
    let mut x = ones(team)?;
    team.barrier();
    let (start, called) = (Instant::now(), calls(team.rank() == 0, &mut x));
    // A root or a sender can finish before the other rank has called.
    team.barrier();
    let error = fails_soon(team, start, called.and_then(|()| comm.synchronize()));
    assert!(
        matches!(error, Error::Mismatch { .. }) && !error.communicator_survived(),
        "{error}"
    );
    let text = error.to_string();
    for (rank, part) in parts.into_iter().enumerate() {
        let line = text
            .lines()
            .find(|line| line.starts_with(&format!("  rank {rank}: ")));
        assert_says(line.ok_or(text.clone())?, &[part, file!()]);
    }
    team.barrier();
    Ok(())
}

/// Each rank's launch waits to connect, so all must launch though they know better. They come one by one,
/// and take longer than the watchdog gives a launch after other failures.
fn the_very_first_call(team: &Team) -> Result {
    let (comm, mut x) = (team.new_comm(builder())?, ones(team)?);
    pause(600 * team.rank() as u64);
    comm.all_reduce_in_place(&mut x, if team.rank() == 1 { Max } else { Sum })?;
    team.barrier();
    let error = fails_soon(team, Instant::now(), comm.synchronize());
    assert_says(
        error,
        &[
            "the ranks made different calls",
            "rank 1: all_reduce(24 x u32, max)",
        ],
    );
    Ok(())
}

/// The third rank stays away for longer than any connecting takes, though not until the deadline.
fn a_first_call_that_never_connects(team: &Team) -> Result {
    let (comm, mut x) = (team.new_comm(builder())?, ones(team)?);
    will_end(team);
    if team.rank() == 2 {
        pause(14_000);
        // It would release a launch that was still there.
        _ = comm.all_reduce_in_place(&mut x, Sum);
        exit(team);
    }
    let outcome = comm.all_reduce_in_place(&mut x, [Sum, Max][team.rank()]);
    // One rank's end can release the other's launch, with an error of NCCL's.
    assert!(matches!(outcome, Err(Error::Nccl { .. })), "{outcome:?}");
    exit(team)
}

fn operation(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        ["all_reduce(24", "broadcast(24"],
        |is_first, x| match is_first {
            true => comm.all_reduce_in_place(x, Sum),
            false => comm.broadcast(x, 0),
        },
    )
}

fn count(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(team, comm, ["(24 x u32", "(0 x u32"], |is_first, x| {
        comm.all_reduce_in_place(&mut x.slice_mut(..LEN * usize::from(is_first)), Sum)
    })
}

fn data_type(team: &Team) -> Result {
    let (comm, mut floats) = (&join(team)?, team.stream.alloc_zeros::<f32>(LEN)?);
    differ(
        team,
        comm,
        ["24 x u32", "24 x f32"],
        |is_first, x| match is_first {
            true => comm.all_reduce_in_place(x, Sum),
            false => comm.all_reduce_in_place(&mut floats, Sum),
        },
    )
}

fn operator(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(team, comm, ["u32, sum)", "u32, max)"], |is_first, x| {
        comm.all_reduce_in_place(x, if is_first { Sum } else { Max })
    })
}

fn root(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(team, comm, ["root 1", "root 0"], |is_first, x| {
        comm.broadcast(x, is_first.into())
    })
}

/// The cancelled request of docs/servers.md: only rank 0 has made its call.
fn labels(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        [r#"labelled "request 7""#, r#"labelled "request 8""#],
        |is_first, x| {
            let request = if is_first { 7 } else { 8 };
            comm.labelled(format_args!("request {request}"))
                .all_reduce_in_place(x, Sum)
        },
    )
}

fn host_values(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        ["u64, sum)", "f64, sum)"],
        |is_first, _| match is_first {
            true => comm.all_reduce_scalar(1_u64, Sum).map(drop),
            false => comm.all_reduce_scalar(1.0, Sum).map(drop),
        },
    )
}

fn memory(team: &Team) -> Result {
    let comm = &join(team)?;
    let mut registered = comm.alloc::<u32>(LEN, MemoryKind::Registered)?;
    if registered.kind() == MemoryKind::Plain {
        // This NCCL has only one kind.
        return Ok(());
    }
    differ(
        team,
        comm,
        ["sum) at", "sum) in registered memory"],
        |is_first, x| match is_first {
            true => comm.all_reduce_in_place(x, Sum),
            false => comm.all_reduce_in_place(&mut registered, Sum),
        },
    )
}

fn uneven_counts(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        ["all_gather_uneven(u32) of parts #"; 2],
        |is_first, x| {
            comm.all_gather_uneven_in_place(x, if is_first { &[12, 12] } else { &[13, 11] })
        },
    )
}

fn uneven_pair(team: &Team) -> Result {
    let (comm, src) = (&join(team)?, ones(team)?);
    differ(
        team,
        comm,
        ["with 12 elements", "with 11 elements"],
        |is_first, x| match is_first {
            true => comm.all_to_all_uneven(&src, x, &[12, 12], &[12, 12]),
            false => comm.all_to_all_uneven(&src, &mut x.slice_mut(1..), &[12, 12], &[11, 12]),
        },
    )
}

fn fused_lengths(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        ["all_reduce_fused(24 x u32, sum) of parts #"; 2],
        |is_first, x| {
            let (one, other) = x.split_at_mut(if is_first { 8 } else { 16 });
            comm.all_reduce_fused([one, other], Sum)
        },
    )
}

/// A graph's fused call packs nothing.
fn packed_on_one_rank(team: &Team) -> Result {
    let comm = &join(team)?;
    let buffers = (0..32).map(|_| Ok(team.stream.alloc_zeros::<u32>(1)?));
    let mut graph = Graph::new(comm, buffers.collect::<Result<Vec<_>>>()?);
    graph.record(|recorder, all| recorder.all_reduce_fused(all, Sum))?;
    differ(
        team,
        comm,
        ["all_reduce_fused(32 x u32, sum) of parts #"; 2],
        |is_first, _| match is_first {
            true => graph.replay(),
            false => comm.all_reduce_fused(graph.views_mut(), Sum),
        },
    )
}

fn bucket_layout(team: &Team) -> Result {
    let comm = &join(team)?;
    let mut bucket =
        comm.alloc_bucket::<u32>([&[8, 16], &[16, 8]][team.rank()], MemoryKind::Plain)?;
    differ(team, comm, ["on a bucket of layout #"; 2], |_, _| {
        comm.all_reduce_in_place(&mut bucket, Sum)
    })
}

/// NCCL would deal the group's calls out to other channels than the lone ones.
fn grouping(team: &Team) -> Result {
    let (comm, mut y) = (&join(team)?, ones(team)?);
    differ(
        team,
        comm,
        ["in a group of 2 collectives", "sum) at"],
        |is_first, x| {
            let mut calls = [x, &mut y]
                .map(|it| AllReduce::in_place(it, Sum))
                .into_iter();
            match is_first {
                true => nccl::group(|group| calls.try_for_each(|call| group.add(comm, call))),
                false => calls.try_for_each(|call| comm.run(call)),
            }
        },
    )
}

fn graphs(team: &Team) -> Result {
    let comm = &join(team)?;
    let mut graph = Graph::new(comm, ones(team)?);
    graph.record(|recorder, mut x| {
        recorder.all_reduce_in_place(&mut x, Sum)?;
        recorder.all_reduce_in_place(&mut x, [Sum, Max][team.rank()])
    })?;
    differ(team, comm, ["u32, sum)", "u32, max)"], |_, _| {
        graph.replay()
    })
}

fn message_size(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        ["send(23 x u32", "recv(24 x u32"],
        |is_first, x| match is_first {
            true => comm.send(&x.slice(1..), 1),
            false => comm.recv(x, 0),
        },
    )
}

fn message_type(team: &Team) -> Result {
    let (comm, mut floats) = (&join(team)?, team.stream.alloc_zeros::<f32>(LEN)?);
    differ(
        team,
        comm,
        ["send(24 x u32", "recv(24 x f32"],
        |is_first, x| match is_first {
            true => comm.send(x, 1),
            false => comm.recv(&mut floats, 0),
        },
    )
}

fn message_label(team: &Team) -> Result {
    let comm = &join(team)?;
    differ(
        team,
        comm,
        [r#"to 1) labelled "a\"\n""#, "from 0) at"],
        |is_first, x| match is_first {
            true => comm.labelled("a\"\n").send(x, 1),
            false => comm.recv(x, 0),
        },
    )
}

/// Rank 0 sends before the collective, and rank 1 receives after it. NCCL would pair that message with
/// one of the collective's, which has the same size.
fn across(
    team: &Team,
    comm: &Comm,
    collective: fn(&Comm, &mut CudaSlice<u32>) -> nccl::Result<()>,
) -> Result {
    let mut message = team.stream.alloc_zeros::<u32>(LEN / 2)?;
    comm.connect()?;
    let later = ", after 1 of the collectives that send messages";
    differ(
        team,
        comm,
        ["to 1) at", later],
        |is_first, x| match is_first {
            true => comm.send(&message, 1).and_then(|()| collective(comm, x)),
            false => collective(comm, x).and_then(|()| comm.recv(&mut message, 0)),
        },
    )
}

fn across_an_all_to_all(team: &Team) -> Result {
    across(team, &join(team)?, |comm, x| comm.all_to_all_in_place(x))
}

fn across_a_gather(team: &Team) -> Result {
    across(team, &join(team)?, |comm, x| comm.gather_in_place(x, 1))
}

/// In rank 0's group the sum's messages come first, so each rank would wait for the other.
fn an_ordered_sum_overtakes(team: &Team) -> Result {
    let comm = &team.new_comm(builder().reproducible(true).low_latency(false))?;
    let floats = || team.stream.alloc_zeros::<f32>(1 << 20);
    let (mut x, mut y) = (floats()?, floats()?);
    comm.connect()?;
    differ(
        team,
        comm,
        ["in a group of 2 collectives", "all_to_all("],
        |is_first, _| {
            let (first, sum) = (AllToAll::in_place(&mut x), AllReduce::in_place(&mut y, Sum));
            if is_first {
                return nccl::group(|group| {
                    group.add(comm, first).and_then(|()| group.add(comm, sum))
                });
            }
            comm.run(first).and_then(|()| comm.run(sum))
        },
    )
}

/// It is as long as the first round of bytes.
fn typed_and_bytes(team: &Team) -> Result {
    let (comm, zeros) = (&join(team)?, team.stream.alloc_zeros::<u8>(256)?);
    differ(
        team,
        comm,
        ["send(256 x u8", "recv_bytes("],
        |is_first, _| match is_first {
            true => comm.send(&zeros, 1),
            false => comm.recv_bytes(0).map(drop),
        },
    )
}

/// Rank 0 is further ahead than the host's shared memory holds, and than it can describe.
fn far_ahead(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    let mut call = |op| comm.all_reduce_in_place(&mut x.slice_mut(..0), op);
    if team.rank() == 0 {
        (0..20_000).try_for_each(|_| call(Sum))?;
    }
    team.barrier();
    if team.rank() == 1 {
        call(Max)?;
        let error = fails_soon(team, Instant::now(), comm.synchronize());
        assert_says(
            error,
            &["rank 1: all_reduce(0 x u32, max)", "another rank: "],
        );
    }
    team.barrier();
    Ok(())
}

fn after_leaving(team: &Team) -> Result {
    let (comm, mut x) = (join(team)?, ones(team)?);
    if team.rank() == 0 {
        comm.all_reduce_in_place(&mut x.slice_mut(..0), Sum)?;
        exit(team);
    }
    team.barrier();
    comm.all_reduce_in_place(&mut x.slice_mut(..0), Max)?;
    let error = fails_soon(team, Instant::now(), comm.synchronize());
    assert_says(
        error,
        &[
            "rank 0: all_reduce(0 x u32, sum) at",
            "rank 1: all_reduce(0 x u32, max) at",
        ],
    );
    Ok(())
}
