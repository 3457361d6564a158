//! Collectives on host bytes and scalars, and the barrier.

use std::time::Duration;

use nccl::ReduceOp::{Avg, Max, Min, Prod, Sum};
use nccl_harness::fixture::{Fixture, assert_fails, assert_same, builder};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, bytes_of_any_length_are_broadcast)
        .not_as_threads_on_a_gpu(why::PAGEABLE)
        .gpu_layouts("p2,p3", why::SLOW);
    case(suite, bytes_of_different_lengths_are_gathered).gpu_layouts("p1,p2,p3,t2", why::PAGEABLE);
    case(suite, scalars_are_reduced)
        .not_as_threads_on_a_gpu(why::PAGEABLE)
        .gpu_layouts("p2,p3", why::SLOW);
    case(suite, several_scalars_are_reduced)
        .not_as_threads_on_a_gpu(why::PAGEABLE)
        .gpu_layouts("p2", why::SLOW);
    case(suite, bytes_of_any_length_are_sent)
        .on("p2,p3,t2")
        .not_as_threads_on_a_gpu(why::PAGEABLE);
    case(suite, sent_bytes_pass_checking_mode)
        .on("p2,t2")
        .not_as_threads_on_a_gpu(why::PAGEABLE);
    case(suite, a_barrier_waits_for_the_last_rank).needs_peers();
}

/// Either side of what the first round holds, and more than the scratch memory does.
const LENGTHS: [usize; 6] = [0, 1, 248, 249, 5000, (1 << 20) + 777];

fn message(rank: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|index| ((index + 31 * rank) % 251) as u8)
        .collect()
}

fn bytes_of_any_length_are_broadcast(fixture: &Fixture) -> Result {
    for (round, len) in LENGTHS.into_iter().enumerate() {
        let root = round % fixture.size();
        let own = message(fixture.rank(), if fixture.rank() == root { len } else { 9 });
        assert_same(
            &fixture.comm.broadcast_bytes(&own, root)?,
            &message(root, len),
        );
    }
    Ok(())
}

fn bytes_of_different_lengths_are_gathered(fixture: &Fixture) -> Result {
    for round in [0, 2, 4] {
        let of = |rank| message(rank, LENGTHS[(round + rank) % LENGTHS.len()]);
        let gathered = fixture.comm.all_gather_bytes(&of(fixture.rank()))?;
        assert_eq!(gathered.len(), fixture.size());
        for (rank, bytes) in gathered.iter().enumerate() {
            assert_same(bytes, &of(rank));
        }
    }
    Ok(())
}

fn scalars_are_reduced(fixture: &Fixture) -> Result {
    let (comm, own, size) = (&fixture.comm, fixture.rank() + 1, fixture.size());
    assert_eq!(
        comm.all_reduce_scalar(own as u64, Prod)?,
        (1..=size as u64).product::<u64>()
    );
    assert_eq!(comm.all_reduce_scalar(-(own as i8), Min)?, -(size as i8));
    assert_eq!(
        comm.all_reduce_scalar(2 * own as i32, Avg)?,
        size as i32 + 1
    );
    assert_eq!(comm.all_reduce_scalar(0.25, Sum)?, size as f64 / 4.0);
    let half = |value| half::f16::from_f32(value as f32);
    assert_eq!(comm.all_reduce_scalar(half(own), Max)?, half(size));
    Ok(())
}

fn several_scalars_are_reduced(fixture: &Fixture) -> Result {
    let (comm, rank, size) = (&fixture.comm, fixture.rank() as i64, fixture.size() as i64);
    assert_eq!(comm.all_reduce_scalars([rank, -rank], Max)?, [size - 1, 0]);
    assert_eq!(comm.all_reduce_scalars([0.0_f32; 0], Sum)?, [0.0; 0]);
    // More than the scratch memory holds.
    let many = |factor| Vec::from_iter((0..140_000).map(|index| index * factor));
    assert_same(&comm.all_reduce_scalars(many(1), Sum)?, &many(size));
    Ok(())
}

/// Only the first and the last rank take part.
fn pass_bytes(comm: &nccl::Comm) -> Result {
    let (rank, last) = (comm.rank(), comm.size() - 1);
    assert_fails(comm.send_bytes(&[], rank), "`peer` is this rank");
    assert_fails(comm.recv_bytes(last + 1), "must be below");
    for len in LENGTHS {
        if rank == 0 {
            comm.send_bytes(&message(0, len), last)?;
            assert_same(&comm.recv_bytes(last)?, &message(last, len / 2));
        } else if rank == last {
            assert_same(&comm.recv_bytes(0)?, &message(0, len));
            comm.send_bytes(&message(last, len / 2), 0)?;
        }
    }
    Ok(comm.barrier()?)
}

fn bytes_of_any_length_are_sent(fixture: &Fixture) -> Result {
    pass_bytes(&fixture.comm)
}

fn sent_bytes_pass_checking_mode(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder().check(true))?;
    pass_bytes(&comm)?;
    fixture.close(comm)
}

fn a_barrier_waits_for_the_last_rank(fixture: &Fixture) -> Result {
    let flag = fixture
        .world
        .scratch_dir()
        .join("the last rank has arrived");
    if fixture.rank() == fixture.size() - 1 {
        std::thread::sleep(Duration::from_millis(50));
        std::fs::write(&flag, "")?;
    }
    fixture.comm.barrier()?;
    assert!(flag.exists(), "the barrier let this rank through early");
    Ok(())
}
