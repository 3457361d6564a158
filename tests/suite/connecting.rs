//! Connecting ahead of the first calls.

use nccl::{Comm, ReduceOp, UniqueId};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of};
use nccl_harness::{Rank, Result, Suite, why};

use crate::cases::{bare_case, case, named_case};

pub fn register(suite: &mut Suite) {
    case(suite, a_first_call_then_needs_no_peer)
        .on("p2,p3,t2,t4")
        .gpu_layouts("p2,t2", why::SLOW);
    for list in ["Tree", "allreduce:Tree"] {
        named_case(suite, format!("connecting::under_{list}"), it_needs_no_ring)
            .env("NCCL_ALGO", list)
            .on("p2");
    }
    case(suite, a_peer_that_is_no_rank_is_refused).on("p2");
    bare_case(suite, one_thread_connects_listed_peers_of_many_ranks)
        .env("NCCL_EMULATOR_DEVICES", 17)
        .emulator_only(why::OTHER_MACHINE)
        .on("p1");
}

/// Rank 0 makes its calls while the others are held back, so any that connects never returns.
fn a_first_call_then_needs_no_peer(fixture: &Fixture) -> Result {
    let (comm, (next, previous)) = (fixture.new_comm(builder())?, fixture.neighbours());
    let len = fixture.size() << 16;
    let (src, mut sums) = (fixture.terms(len)?, fixture.untouched(len)?);
    let (mut passed, mut spare) = (fixture.untouched(len)?, fixture.untouched(len)?);
    comm.connect()?;
    fixture.barrier();
    if fixture.rank() > 0 {
        fixture.barrier();
    }
    comm.all_reduce(&src, &mut sums, ReduceOp::Sum)?;
    comm.send_recv(&src, &mut passed, next, previous)?;
    comm.all_to_all(&src, &mut spare)?;
    comm.all_gather_in_place(&mut spare)?;
    comm.reduce_scatter_in_place(&mut spare, ReduceOp::Max)?;
    comm.broadcast(&mut spare, 1)?;
    if fixture.rank() == 0 {
        fixture.barrier();
    }
    comm.synchronize()?;
    fixture.assert_holds(&sums, &fixture.sums(len))?;
    fixture.assert_holds(&passed, &terms_of(previous, len))?;
    fixture.close(comm)
}

/// Nor do checking mode and the set-up of our own kernels.
fn it_needs_no_ring(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder().check(true).low_latency(true))?;
    comm.connect()?;
    fixture.assert_usable(&comm)?;
    fixture.close(comm)
}

fn a_peer_that_is_no_rank_is_refused(fixture: &Fixture) -> Result {
    assert_fails(fixture.comm.connect_with(&[0, 2]), "`peers` is 2");
    fixture.assert_usable(&fixture.comm)
}

fn one_thread_connects_listed_peers_of_many_ranks(_: &Rank) -> Result {
    let streams =
        (0..17).map(|device| nccl::cudarc::driver::CudaContext::new(device)?.new_stream());
    let streams = streams.collect::<std::result::Result<Vec<_>, _>>()?;
    let comms = builder().init_many(&streams, &UniqueId::new()?, 0, 17)?;
    nccl::connect_with(&comms, |comm| (comm.rank() == 3).then_some(16))?;
    let (src, mut dst) = (
        streams[16].clone_htod(&[7_u8])?,
        streams[3].alloc_zeros::<u8>(1)?,
    );
    // Without the connection, this would block the only thread.
    comms[16].send(&src, 3)?;
    comms[3].recv(&mut dst, 16)?;
    comms.iter().try_for_each(Comm::synchronize)?;
    assert_eq!(streams[3].clone_dtoh(&dst)?, [7]);

    // As tasks do on a runtime with one worker.
    let mut started = Vec::new();
    for comm in &comms {
        let mut ones = comm.stream().clone_htod(&[1_u8])?;
        comm.all_reduce_in_place(&mut ones, ReduceOp::Sum)?;
        started.push((comm.completion()?, ones));
    }
    for (completion, sums) in started {
        completion.wait()?;
        assert_eq!(sums.stream().clone_dtoh(&sums)?, [17]);
    }
    Ok(())
}
