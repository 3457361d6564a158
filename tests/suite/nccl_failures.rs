//! What a failure inside NCCL says, and what it leaves behind.

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaContext;
use nccl::{AllReduce, Broadcast, Comm, Error, PreMulSum, UniqueId};
use nccl_harness::{Rank, Result, Suite};

use crate::rig::{Rig, assert_fails, bare_case, builder, case, name_of, named_case};

const FAIL: &str = "NCCL_EMULATOR_FAIL";

pub fn register(suite: &mut Suite) {
    let mut failing = |failure, options: fn(&mut Suite) -> &mut nccl_harness::Options| {
        options(suite)
            .env(FAIL, failure)
            .emulator_only()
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
    .emulator_only()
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

fn the_error_names_the_call_the_rank_and_the_code(rig: &Rig) -> Result {
    let (comm, mut buffer) = (rig.join(builder())?, rig.untouched(8)?);
    let text = format!(
        "broadcast on rank {}: ncclBroadcast failed with code 3: internal error. \
         NCCL's last warning: {FAIL} made ncclBroadcast fail",
        rig.rank()
    );
    assert_fails(comm.broadcast(&mut buffer, 0), &text);
    assert_dead(&comm, &text);
    rig.assert_usable(&rig.comm)
}

fn a_failure_inside_a_group_kills_all_its_communicators(rig: &Rig) -> Result {
    let comms = [rig.join(builder())?, rig.join(builder())?];
    let (mut first, mut second) = (rig.terms(8)?, rig.terms(8)?);
    let outcome = nccl::group(|g| {
        g.add(&comms[0], AllReduce::in_place(&mut first, Sum))?;
        g.add(&comms[1], Broadcast::in_place(&mut second, 0))
    });
    assert_fails(outcome, "ncclBroadcast failed with code 3");
    comms
        .iter()
        .for_each(|comm| assert_dead(comm, "ncclBroadcast failed"));
    rig.assert_usable(&rig.comm)
}

fn a_lone_refusal_leaves_the_communicator_usable(rig: &Rig) -> Result {
    let mut buffer = rig.untouched(8)?;
    assert_fails(
        rig.comm.broadcast(&mut buffer, 0),
        "code 4: invalid argument",
    );
    rig.assert_usable(&rig.comm)
}

fn a_code_newer_than_the_bindings_is_kept(rig: &Rig) -> Result {
    let (comm, mut buffer) = (rig.join(builder())?, rig.untouched(8)?);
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

fn a_failed_group_end_leaves_no_group_open(rig: &Rig) -> Result {
    let (comm, (next, previous)) = (rig.join(builder())?, rig.neighbours());
    let (src, mut dst) = (rig.terms(8)?, rig.untouched(8)?);
    assert_fails(
        comm.send_recv(&src, &mut dst, next, previous),
        "ncclGroupEnd failed with code 2",
    );
    assert_dead(&comm, "ncclGroupEnd failed");
    rig.assert_untouched(&dst)?;
    rig.assert_usable(&rig.comm)
}

fn an_operator_that_cannot_be_made(rig: &Rig) -> Result {
    let (comm, mut buffer) = (rig.join(builder())?, rig.untouched(8)?);
    let outcome = comm.all_reduce_in_place(&mut buffer, PreMulSum(2));
    assert_fails(outcome, "ncclRedOpCreatePreMulSum failed with code 2");
    rig.assert_untouched(&buffer)?;
    rig.assert_usable(&rig.comm)
}

fn a_failed_split(rig: &Rig) -> Result {
    let problem = format!(
        "split on rank {}: ncclCommSplit failed with code 2",
        rig.rank()
    );
    assert_fails(rig.join(builder())?.split(Some(0), 0), problem);
    rig.assert_usable(&rig.comm)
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
