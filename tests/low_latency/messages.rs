//! Our sums beside messages that the ranks group differently.
//!
//! The cases that also take NCCL's path show that their programs work without the options.

use nccl::AllReducePath::{self, Nccl, Ordered, Pipelined};
use nccl::ReduceOp::{Max, Sum};
use nccl::cudarc::driver::{CudaSlice, CudaViewMut};
use nccl::{AllReduce, AllToAll, Comm, Graph, RecvFrom, Reduce, ReduceScatter, SendTo};
use nccl_harness::fixture::{Fixture, builder, terms_of};
use nccl_harness::{Result, Suite};

use crate::launches::{LEN, summed, terms};
use crate::numbers::{assert_bits, values};
use crate::worlds::{PEER_PATHS, case, together};

/// So many times [`LEN`] make a sum whose ordered path sends messages.
pub const REPEATS: usize = 600;

/// The elements of a message that is too large to finish unanswered.
const MESSAGE: usize = 2 << 20;

pub fn register(suite: &mut Suite) {
    for path in PEER_PATHS.into_iter().chain([Nccl, Ordered]) {
        case(
            suite,
            path,
            "grouped_with_a_message",
            grouped_with_a_message,
        )
        .on("p2,t2");
    }
    for path in [Nccl, Pipelined, Ordered] {
        case(suite, path, "messages_follow_sums", messages_follow_sums).on("p2,t2");
        case(
            suite,
            path,
            "an_all_to_all_follows_a_sum",
            an_all_to_all_follows,
        )
        .on("p2");
        case(suite, path, "an_empty_all_to_all", an_empty_all_to_all).on("p2");
    }
    case(
        suite,
        Ordered,
        "a_first_message_follows_a_sum",
        a_first_message_follows,
    )
    .on("p2");
    case(
        suite,
        Ordered,
        "a_large_sum_beside_messages",
        a_large_sum_beside_messages,
    )
    .on("p3");
}

pub fn large(fixture: &Fixture) -> Result<CudaSlice<f32>> {
    fixture.upload(&values::<f32>(fixture.rank(), LEN).repeat(REPEATS))
}

#[derive(Clone, Copy)]
enum Collective {
    SmallSum,
    LargeSum,
    LargeReduce,
    /// NCCL's own, on every path.
    Maximum,
}

fn messages_follow_sums(fixture: &Fixture, _: AllReducePath) -> Result {
    use Collective::*;
    let groups: [&[_]; 6] = [
        &[LargeSum],
        &[LargeReduce],
        &[SmallSum, SmallSum],
        &[LargeSum, SmallSum],
        &[SmallSum, Maximum],
        &[Maximum, SmallSum, Maximum],
    ];
    for collectives in groups {
        // NCCL connects for each algorithm when it first takes it.
        with_a_message(fixture, &fixture.comm, collectives, true)?;
        with_a_message(fixture, &fixture.comm, collectives, false)?;
    }
    Ok(())
}

/// Rank 1 cannot come for the message before the sum has connected.
fn a_first_message_follows(fixture: &Fixture, _: AllReducePath) -> Result {
    for collective in [Collective::LargeSum, Collective::LargeReduce] {
        let comm = fixture.new_comm(builder())?;
        with_a_message(fixture, &comm, &[collective], false)?;
        fixture.close(comm)?;
    }
    Ok(())
}

/// Rank 0 groups a send with the collectives. Rank 1 receives after them, unless it `groups_alike`.
fn with_a_message(
    fixture: &Fixture,
    comm: &Comm,
    collectives: &[Collective],
    groups_alike: bool,
) -> Result {
    let mut message = fixture.upload(&vec![7 + comm.rank() as u32; MESSAGE])?;
    let buffer = |collective: &_| match collective {
        Collective::LargeSum | Collective::LargeReduce => large(fixture),
        _ => terms(fixture),
    };
    let mut buffers = collectives.iter().map(buffer).collect::<Result<Vec<_>>>()?;
    fixture.together(comm, || {
        nccl::group(|group| {
            match comm.rank() {
                0 => group.add(comm, SendTo::new(&message, 1))?,
                _ if groups_alike => group.add(comm, RecvFrom::new(&mut message, 0))?,
                _ => {}
            }
            (collectives.iter().zip(&mut buffers)).try_for_each(
                |(collective, x)| match collective {
                    Collective::LargeReduce => group.add(comm, Reduce::in_place(x, Sum, 0)),
                    Collective::Maximum => group.add(comm, AllReduce::in_place(x, Max)),
                    _ => group.add(comm, AllReduce::in_place(x, Sum)),
                },
            )
        })?;
        match comm.rank() == 0 || groups_alike {
            true => Ok(()),
            false => comm.recv(&mut message, 0),
        }
    })?;
    let [first, second] = [0, 1].map(|rank| values::<f32>(rank, LEN));
    for (collective, buffer) in collectives.iter().zip(&buffers) {
        let expected = match collective {
            Collective::Maximum => {
                Vec::from_iter(first.iter().zip(&second).map(|(a, b)| a.max(*b)))
            }
            Collective::LargeReduce if comm.rank() == 1 => second.clone(),
            _ => summed(fixture, 1),
        };
        assert_bits(fixture, buffer, &expected.repeat(buffer.len() / LEN))?;
    }
    fixture.assert_holds(&message, &vec![7; MESSAGE])
}

/// Only rank 0 groups them.
fn an_all_to_all_follows(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, x) = (&*fixture.comm, large(fixture)?);
    let part = x.len() / 2;
    let mut sums = fixture.upload(&vec![0.0; part])?;
    let mut y = fixture.upload(&vec![comm.rank() as f32; x.len()])?;
    fixture.together(comm, || {
        let (sum, all_to_all) = (
            ReduceScatter::new(&x, &mut sums, Sum),
            AllToAll::in_place(&mut y),
        );
        if comm.rank() == 1 {
            return comm.run(sum).and_then(|()| comm.run(all_to_all));
        }
        nccl::group(|group| {
            group
                .add(comm, sum)
                .and_then(|()| group.add(comm, all_to_all))
        })
    })?;
    assert_bits(fixture, &sums, &summed(fixture, 1).repeat(REPEATS / 2))?;
    assert_bits(fixture, &y, &[vec![0.0; part], vec![1.0; part]].concat())
}

/// It sends nothing for the sum's messages to overtake, so only rank 0 need group them.
fn an_empty_all_to_all(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, mut x, mut y) = (&*fixture.comm, large(fixture)?, terms(fixture)?);
    fixture.together(comm, || {
        let empty = AllToAll::in_place(y.slice_mut(..0));
        let sum = AllReduce::in_place(&mut x, Sum);
        if comm.rank() == 1 {
            return comm.run(empty).and_then(|()| comm.run(sum));
        }
        nccl::group(|group| group.add(comm, empty).and_then(|()| group.add(comm, sum)))
    })?;
    assert_bits(fixture, &x, &summed(fixture, 1).repeat(REPEATS))
}

/// Rank 0 makes its calls one by one.
fn a_large_sum_beside_messages(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, (next, previous)) = (&*fixture.comm, fixture.neighbours());
    let (mut x, mut y, mut z) = (large(fixture)?, large(fixture)?, terms(fixture)?);
    let (sent, mut received) = (fixture.terms(7)?, fixture.untouched(7)?);
    together(fixture, path, || {
        let sums = [&mut x, &mut y, &mut z].map(|buffer| AllReduce::in_place(buffer, Sum));
        if comm.rank() == 0 {
            sums.into_iter().try_for_each(|sum| comm.run(sum))?;
            return comm.send_recv(&sent, &mut received, next, previous);
        }
        nccl::group(|group| {
            group.add(comm, SendTo::new(&sent, next))?;
            sums.into_iter().try_for_each(|sum| group.add(comm, sum))?;
            group.add(comm, RecvFrom::new(&mut received, previous))
        })
    })?;
    for large in [x, y] {
        assert_bits(fixture, &large, &summed(fixture, 1).repeat(REPEATS))?;
    }
    assert_bits(fixture, &z, &summed(fixture, 1))?;
    fixture.assert_holds(&received, &terms_of(previous, 7))
}

/// Rank 0 groups a small sum with a send. Rank 1 makes its calls one by one, in either order.
fn grouped_with_a_message(fixture: &Fixture, path: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    fixture.between_barriers(|| Ok(comm.connect()?))?;
    // A long message also takes the sum's channel, so NCCL 2.28 hangs if its receive comes first.
    for (receives_first, len) in [(true, 7), (false, MESSAGE)] {
        let calls =
            |comm: &Comm, x: &mut CudaViewMut<'_, f32>, message: &mut CudaViewMut<'_, u32>| {
                if comm.rank() == 0 {
                    return nccl::group(|group| {
                        group.add(comm, SendTo::new(&*message, 1))?;
                        group.add(comm, AllReduce::in_place(x, Sum))
                    });
                }
                if receives_first {
                    comm.recv(message, 0)?;
                    return comm.all_reduce_in_place(x, Sum);
                }
                comm.all_reduce_in_place(x, Sum)?;
                comm.recv(message, 0)
            };
        let mut graph = Graph::new(
            comm,
            (
                terms(fixture)?,
                fixture.upload(&vec![7 + comm.rank() as u32; len])?,
            ),
        );
        together(fixture, path, || {
            let (mut x, mut message) = graph.views_mut();
            calls(comm, &mut x, &mut message)
        })?;
        together(fixture, path, || {
            graph.record(|recorder, (mut x, mut message)| calls(recorder, &mut x, &mut message))
        })?;
        together(fixture, path, || graph.replay())?;
        let (x, message) = fixture.between_barriers(|| Ok(graph.into_buffers()))?;
        assert_bits(fixture, &x, &summed(fixture, 2))?;
        fixture.assert_holds(&message, &vec![7; len])?;
    }
    Ok(())
}
