//! Making and ending a communicator.

use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, Error, ReduceOp, UniqueId};
use nccl_harness::fixture::{Fixture, assert_fails, builder};
use nccl_harness::{Mode, Rank, Result, Suite, why};

use crate::cases::{bare_case, case, name_of};

const USED: &str = "An id serves one communicator";

pub fn register(suite: &mut Suite) {
    case(suite, a_bad_rank_size_or_id_list_is_refused);
    case(suite, joining_twice_is_an_error);
    case(suite, an_id_that_has_served_is_refused_for_any_rank);
    case(suite, dropping_lets_queued_work_finish).emulator_only(why::SLOW);
    case(suite, closing_needs_the_last_handle);
    case(suite, another_device_may_be_current).emulator_only(why::OTHER_MACHINE);
    case(suite, two_ranks_on_one_gpu_are_explained)
        .not_on("threads run with the setting that allows it", |layout| {
            layout.mode == Mode::Threads
        })
        .gpu_layouts("p3", why::SLOW);
    bare_case(suite, no_gpu_is_an_error)
        .env("NCCL_EMULATOR_DEVICES", 0)
        .emulator_only(why::OTHER_MACHINE)
        .on("p1");
    suite
        .test(name_of(&no_driver_is_an_error), no_driver_is_an_error)
        .emulator_only("it needs a machine with no GPU");
}

fn a_bad_rank_size_or_id_list_is_refused(fixture: &Fixture) -> Result {
    let (id, stream) = (&fixture.id, || fixture.stream.clone());
    assert_fails(
        Comm::new(stream(), id, 2, 2),
        "`rank` is 2 but must be below 2",
    );
    assert_fails(
        Comm::new(stream(), id, 0, 0),
        "`size` is 0 but must be from 1 to",
    );
    assert_fails(
        Comm::new(stream(), id, 0, usize::MAX),
        format!("`size` is {} but", usize::MAX),
    );
    assert_fails(builder().init_many(&[], id, 0, 2), "at least one stream");
    assert_fails(
        builder().init_many(&[stream(), stream()], id, 1, 2),
        "`rank` is 2 but must be below 2",
    );
    assert_fails(
        builder().init_scalable(stream(), &[], 0, 2),
        "1 to 2 distinct ids, but got 0",
    );
    let twice = [id.clone(), id.clone()];
    assert_fails(
        builder().init_scalable(stream(), &twice, 0, 2),
        "got 2 of which 1 are distinct",
    );
    Ok(())
}

fn joining_twice_is_an_error(fixture: &Fixture) -> Result {
    let join = |rank, size| builder().init(fixture.stream.clone(), &fixture.id, rank, size);
    let (rank, size) = (fixture.rank(), fixture.size());
    assert_fails(
        join(rank, size),
        format!("already joined as rank {rank} with this id"),
    );
    assert_fails(
        join(size, size + 1),
        format!("joined with this id and a size of {size}"),
    );
    fixture.assert_usable(&fixture.comm)
}

fn an_id_that_has_served_is_refused_for_any_rank(fixture: &Fixture) -> Result {
    let (rank, size, stream) = (fixture.rank(), fixture.size(), || fixture.stream.clone());
    let next = (rank + 1) % size;
    let hasty = builder().timeout(std::time::Duration::from_secs(2));
    assert_fails(hasty.init(stream(), &fixture.id, next, size), USED);
    if size > 1 {
        let ids = [
            fixture.share_id(UniqueId::new)?,
            fixture.share_id(UniqueId::new)?,
        ];
        let comm = builder().init_scalable(stream(), &ids, rank, size)?;
        assert_fails(hasty.init(stream(), &ids[1], rank, size), USED);
        let mixed = [fixture.share_id(UniqueId::new)?, ids[0].clone()];
        assert_fails(hasty.init_scalable(stream(), &mixed, rank, size), USED);
        fixture.close(comm)?;
    }
    fixture.assert_usable(&fixture.comm)
}

fn dropping_lets_queued_work_finish(fixture: &Fixture) -> Result {
    let (comm, mut buffer) = (fixture.join(builder())?, fixture.terms(33)?);
    fixture.assert_usable(&comm)?;
    if fixture.rank() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
    comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
    drop(comm);
    fixture.assert_holds(&buffer, &fixture.sums(33))
}

fn closing_needs_the_last_handle(fixture: &Fixture) -> Result {
    assert_fails(
        fixture.comm.on(&fixture.side).close(),
        "keep the communicator alive",
    );
    fixture.assert_usable(&fixture.comm)
}

fn another_device_may_be_current(fixture: &Fixture) -> Result {
    let (elsewhere, id) = (
        CudaContext::new(fixture.size())?,
        fixture.share_id(UniqueId::new)?,
    );
    let comm = Comm::new(fixture.stream.clone(), &id, fixture.rank(), fixture.size())?;
    let mut buffer = fixture.terms(33)?;
    elsewhere.bind_to_thread()?;
    comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
    elsewhere.bind_to_thread()?;
    comm.synchronize()?;
    fixture.assert_holds(&buffer, &fixture.sums(33))
}

fn two_ranks_on_one_gpu_are_explained(fixture: &Fixture) -> Result {
    if fixture.rank() == 0 {
        let streams = [fixture.stream.clone(), fixture.side.clone()];
        let outcome = builder().init_many(&streams, &UniqueId::new()?, 0, 2);
        let error = assert_fails(outcome, "NCCL refuses two ranks on one GPU");
        assert!(matches!(error, Error::Nccl { code: 3 | 5, .. }), "{error}");
        for setting in ["NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_HOSTID"] {
            assert!(error.to_string().contains(setting), "{error}");
        }
    }
    fixture.assert_usable(&fixture.comm)
}

/// How each call that looks for a GPU ends.
fn probes() -> [nccl::Result<()>; 3] {
    [
        nccl::device_count().map(drop),
        Comm::all_devices().map(drop),
        Comm::from_env().map(drop),
    ]
}

fn no_gpu_is_an_error(_: &Rank) -> Result {
    for outcome in probes() {
        assert!(matches!(
            assert_fails(outcome, "CUDA_VISIBLE_DEVICES"),
            Error::NoGpu
        ));
    }
    Ok(())
}

/// This runs outside the emulator, on a machine with no GPU, which may still have a driver.
fn no_driver_is_an_error() -> Result {
    for outcome in probes() {
        let error = assert_fails(outcome, "driver");
        assert!(
            matches!(
                error,
                Error::NoDriver { .. } | Error::NoGpu | Error::Cuda { .. }
            ),
            "{error}"
        );
    }
    Ok(())
}
