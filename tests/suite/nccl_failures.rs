//! What a failure inside NCCL says, and what it leaves behind.

use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaContext;
use nccl::{AllReduce, Broadcast, Comm, Error, PreMulSum, UniqueId};
use nccl_harness::fixture::{Fixture, assert_fails, builder};
use nccl_harness::{Rank, Result, Suite, why};

use crate::cases::{bare_case, case, name_of, named_case};

const FAIL: &str = "NCCL_EMULATOR_FAIL";

pub fn register(suite: &mut Suite) {
    let mut failing = |failure, options: fn(&mut Suite) -> &mut nccl_harness::Options| {
        options(suite)
            .env(FAIL, failure)
            .emulator_only(why::INJECTS)
            .on("p1,p2");
    };
    failing("ncclBroadcast=3", |s| {
        case(s, the_error_names_the_call_the_rank_and_the_code)
    });
    failing("ncclBroadcast=3", |s| {
        case(s, a_failure_inside_a_group_kills_all_its_communicators)
    });
    failing("ncclBroadcast=4", |s| {
        case(s, a_lone_refusal_leaves_the_communicator_usable)
    });
    failing("ncclBroadcast=99", |s| {
        case(s, a_code_newer_than_the_bindings_is_kept)
    });
    failing("ncclGroupEnd=2", |s| {
        case(s, a_failed_group_end_leaves_no_group_open)
    });
    failing("ncclRedOpCreatePreMulSum=2", |s| {
        case(s, an_operator_that_cannot_be_made)
    });
    failing("ncclCommSplit=2", |s| case(s, a_failed_split));
    failing("ncclGetUniqueId=2", |s| bare_case(s, no_id));
    failing("ncclCommInitRankConfig=1", |s| bare_case(s, a_failed_init));
    (case(suite, a_child_fails_to_connect).on("p2")).emulator_only(why::INJECTS);
    let name = format!(
        "{}_when_nonblocking",
        name_of(&a_failure_inside_a_group_kills_all_its_communicators)
    );
    named_case(
        suite,
        name,
        a_failure_inside_a_group_kills_all_its_communicators,
    )
    .env(FAIL, "ncclBroadcast=3")
    .env("NCCL_COMM_BLOCKING", 0)
    .emulator_only(why::INJECTS)
    .on("p2");
}

#[track_caller]
fn assert_dead(comm: &Comm, cause: &str) {
    assert!(matches!(
        assert_fails(comm.barrier(), cause),
        Error::Dead { .. }
    ));
    assert!(comm.as_raw().is_null(), "it was not aborted");
}

fn the_error_names_the_call_the_rank_and_the_code(fixture: &Fixture) -> Result {
    let (comm, mut buffer) = (fixture.join(builder())?, fixture.untouched(8)?);
    let text = format!(
        "broadcast on rank {}: ncclBroadcast failed with code 3: internal error. \
         NCCL's last warning: {FAIL} made ncclBroadcast fail",
        fixture.rank()
    );
    assert_fails(comm.broadcast(&mut buffer, 0), &text);
    assert_dead(&comm, &text);
    fixture.assert_usable(&fixture.comm)
}

fn a_failure_inside_a_group_kills_all_its_communicators(fixture: &Fixture) -> Result {
    let comms = [fixture.join(builder())?, fixture.join(builder())?];
    let (mut first, mut second) = (fixture.terms(8)?, fixture.terms(8)?);
    let outcome = nccl::group(|g| {
        g.add(&comms[0], AllReduce::in_place(&mut first, Sum))?;
        g.add(&comms[1], Broadcast::in_place(&mut second, 0))
    });
    assert_fails(outcome, "ncclBroadcast failed with code 3");
    comms
        .iter()
        .for_each(|comm| assert_dead(comm, "ncclBroadcast failed"));
    fixture.assert_usable(&fixture.comm)
}

fn a_lone_refusal_leaves_the_communicator_usable(fixture: &Fixture) -> Result {
    let mut buffer = fixture.untouched(8)?;
    assert_fails(
        fixture.comm.broadcast(&mut buffer, 0),
        "code 4: invalid argument",
    );
    fixture.assert_usable(&fixture.comm)
}

fn a_code_newer_than_the_bindings_is_kept(fixture: &Fixture) -> Result {
    let (comm, mut buffer) = (fixture.join(builder())?, fixture.untouched(8)?);
    let error = assert_fails(
        comm.broadcast(&mut buffer, 0),
        "code 99: unknown result code",
    );
    assert!(matches!(
        error,
        Error::Nccl {
            code: 99,
            function: "ncclBroadcast",
            ..
        }
    ));
    Ok(())
}

fn a_failed_group_end_leaves_no_group_open(fixture: &Fixture) -> Result {
    let (comm, (next, previous)) = (fixture.join(builder())?, fixture.neighbours());
    let (src, mut dst) = (fixture.terms(8)?, fixture.untouched(8)?);
    assert_fails(
        comm.send_recv(&src, &mut dst, next, previous),
        "ncclGroupEnd failed with code 2",
    );
    assert_dead(&comm, "ncclGroupEnd failed");
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(&fixture.comm)
}

fn an_operator_that_cannot_be_made(fixture: &Fixture) -> Result {
    let (comm, mut buffer) = (fixture.join(builder())?, fixture.untouched(8)?);
    let outcome = comm.all_reduce_in_place(&mut buffer, PreMulSum(2));
    assert_fails(outcome, "ncclRedOpCreatePreMulSum failed with code 2");
    fixture.assert_untouched(&buffer)?;
    fixture.assert_usable(&fixture.comm)
}

fn a_failed_split(fixture: &Fixture) -> Result {
    let problem = format!(
        "split on rank {}: ncclCommSplit failed with code 2",
        fixture.rank()
    );
    assert_fails(fixture.join(builder())?.split(Some(0), 0), problem);
    fixture.assert_usable(&fixture.comm)
}

fn no_id(_: &Rank) -> Result {
    assert_fails(UniqueId::new(), "ncclGetUniqueId failed with code 2");
    Ok(())
}

fn a_failed_init(peers: &Rank) -> Result {
    let stream = CudaContext::new(peers.device())?.default_stream();
    let outcome = Comm::new(stream, &UniqueId::new()?, 1, 2);
    assert_fails(
        outcome,
        "init on rank 1: ncclCommInitRankConfig failed with code 1",
    );
    Ok(())
}

/// The emulator reports a child that is freed before its parent's abort.
fn a_child_fails_to_connect(fixture: &Fixture) -> Result {
    for is_blocking in [true, false] {
        let comm = fixture.new_comm(builder().blocking(is_blocking))?;
        nccl_emulator::fail_connection(comm.as_raw(), Duration::ZERO);
        assert!(comm.split(Some(0), 0).is_err());
        assert_dead(&comm, "split");
        fixture.barrier();
    }
    Ok(())
}
