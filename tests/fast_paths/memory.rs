//! Buffers that the communicator allocates.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use nccl::cudarc::driver::DriverError;
use nccl::cudarc::driver::sys::CUresult;
use nccl::{Comm, Error, MemoryKind, ReduceOp, Version};
use nccl_harness::fixture::{Fixture, assert_fails, builder, download, with_fixture};
use nccl_harness::{Mode, Result, Suite, why};

pub const KINDS: [MemoryKind; 3] = [
    MemoryKind::Plain,
    MemoryKind::Registered,
    MemoryKind::Window,
];

/// The sum of `rank + 1` over the ranks.
pub fn sum_of_ranks(comm: &Comm) -> usize {
    comm.size() * (comm.size() + 1) / 2
}

pub fn register(suite: &mut Suite) {
    suite.case(
        "memory::every_kind_gives_right_results",
        with_fixture(every_kind),
    );
    suite.case("memory::bad_sizes_are_refused", with_fixture(bad_sizes));
    suite.case(
        "memory::a_drop_waits_for_the_work",
        with_fixture(drop_after_launch),
    );
    suite
        .case(
            "memory::checking_mode_compares_kind_and_offset",
            with_fixture(checking),
        )
        .on("t2");
    suite
        .case(
            "memory::a_buffer_outlives_its_handle_and_an_abort",
            with_fixture(lifetimes),
        )
        .on("p2,t2");
    suite
        .case(
            "memory::a_drop_that_cannot_wait_frees_later",
            with_fixture(late_release),
        )
        .on("p2,t2")
        .emulator_only(why::FREE_MEMORY);
    suite
        .case(
            "memory::an_error_from_a_drop_is_returned",
            with_fixture(deferred_error),
        )
        .on("p1")
        .emulator_only(why::HOST_ONLY);
    for version in ["2.15.5", "2.21.5"] {
        suite
            .case(
                format!("memory::falls_back_to_plain_on_{version}"),
                with_fixture(every_kind),
            )
            .on("t2")
            .env("NCCL_EMULATOR_VERSION", version)
            .emulator_only(why::OTHER_RELEASE);
    }
    suite
        .case("memory::works_without_blocking", with_fixture(every_kind))
        .on("t2")
        .env("NCCL_COMM_BLOCKING", 0);
}

/// Checks the kind that was `granted` to a rank that `asked` for one.
#[track_caller]
pub fn assert_granted(fixture: &Fixture, asked: MemoryKind, granted: MemoryKind) -> Result {
    use MemoryKind::*;
    let version = nccl::version()?;
    // Processes that share a GPU pass for hosts, and NCCL may give several hosts no window.
    let are_hosts = fixture.world.mode() == Mode::Processes && fixture.world.shares_gpu();
    let allowed: &[_] = match asked {
        Registered if version < Version::new(2, 19, 1) => &[Plain],
        Window if version < Version::new(2, 27, 3) => &[Plain],
        Window if version < Version::new(2, 29, 2) && (are_hosts || fixture.size() == 1) => {
            &[Plain, Registered]
        }
        Window if version < Version::new(2, 29, 2) => &[Registered],
        Window if are_hosts || fixture.size() == 1 => &[Plain, Window],
        _ => &[asked],
    };
    assert!(allowed.contains(&granted), "{granted:?} for {asked:?}");
    Ok(())
}

fn every_kind(fixture: &Fixture) -> Result {
    const LEN: usize = 100_003;
    let comm = &*fixture.comm;
    for kind in KINDS {
        fixture.barrier();
        let (mut src, mut dst) = (
            comm.alloc::<f32>(LEN, kind)?,
            comm.alloc::<f32>(LEN + 8, kind)?,
        );
        assert_granted(fixture, kind, src.kind())?;
        let own: Vec<_> = (0..LEN)
            .map(|i| (i % 1000 * (comm.rank() + 1)) as f32)
            .collect();
        comm.stream().memcpy_htod(&own, &mut src.as_view_mut())?;
        fixture.together(comm, || {
            comm.all_reduce(
                &src,
                &mut dst.as_view_mut().slice_mut(4..LEN + 4),
                ReduceOp::Sum,
            )
        })?;
        let sums = (0..LEN).map(|i| (i % 1000 * sum_of_ranks(comm)) as f32);
        let expected: Vec<_> = [0.0; 4].into_iter().chain(sums).chain([0.0; 4]).collect();
        assert!(download(comm, &dst.as_view())? == expected, "{dst:?}");
    }
    Ok(())
}

fn bad_sizes(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    for kind in KINDS {
        fixture.barrier();
        assert!(matches!(
            comm.alloc::<f64>(usize::MAX / 4, kind),
            Err(Error::Overflow { .. })
        ));
        assert!(comm.alloc::<f32>(0, kind)?.is_empty());
        assert!(comm.alloc::<u8>(1 << 42, kind).is_err(), "no GPU has 4 TiB");
    }
    if comm.size() > 1 {
        fixture.barrier();
        let uneven = comm.alloc::<f32>(1024 + comm.rank(), MemoryKind::Window);
        assert_fails(uneven, "rank 1: alloc(1025 x f32)");
    }
    fixture.barrier();
    assert_eq!(
        comm.all_reduce_scalar(1, ReduceOp::Sum)?,
        comm.size() as i32
    );
    Ok(())
}

fn drop_after_launch(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let mut src = comm.alloc::<u32>(4096, MemoryKind::Registered)?;
    let mut dst = comm.alloc::<u32>(4096, MemoryKind::Registered)?;
    comm.stream()
        .memcpy_htod(&[1; 4096], &mut src.as_view_mut())?;
    fixture.together(comm, || comm.all_reduce(&src, &mut dst, ReduceOp::Max))?;
    if comm.rank() == 0 {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    comm.all_reduce(&src, &mut dst, ReduceOp::Sum)?;
    drop(src);
    comm.synchronize()?;
    assert!(download(comm, &dst.as_view())? == [comm.size() as u32; 4096]);
    Ok(())
}

fn checking(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder().check(true))?;
    let mut plain = comm.alloc::<f32>(8, MemoryKind::Plain)?;
    fixture.barrier();
    let mut window = comm.alloc::<f32>(64, MemoryKind::Window)?;
    fixture.barrier();
    let start = 8 * comm.rank();
    let mut whole = window.as_view_mut();
    let shifted = comm.all_reduce_in_place(&mut whole.slice_mut(start..start + 8), ReduceOp::Sum);
    assert_fails(shifted, "in window 1 at byte 32");
    let mut mixed = if comm.rank() == 0 {
        plain.as_view_mut()
    } else {
        whole.slice_mut(..8)
    };
    assert_fails(
        comm.all_reduce_in_place(&mut mixed, ReduceOp::Sum),
        "different calls",
    );
    fixture.together(&comm, || {
        comm.all_reduce_in_place(&mut window, ReduceOp::Sum)
    })
}

fn lifetimes(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder())?;
    let (stream, abort) = (comm.stream().clone(), comm.abort_handle());
    let mut window = comm.alloc::<i32>(4, MemoryKind::Window)?;
    let registered = comm.alloc::<i32>(4, MemoryKind::Registered)?;
    stream.memcpy_htod(&[1; 4], &mut window.as_view_mut())?;
    fixture.together(&comm, || {
        comm.all_reduce_in_place(&mut window, ReduceOp::Sum)
    })?;
    assert_fails(comm.close(), "2 other handles, buffers or graphs");
    abort.abort();
    fixture.barrier();
    assert_eq!(
        stream.clone_dtoh(&window.as_view())?,
        [fixture.size() as i32; 4]
    );
    drop((window, registered));
    Ok(stream.synchronize()?)
}

/// The emulator ends a process that closes with registrations left.
fn late_release(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder())?;
    let window = comm.alloc::<u8>(64, MemoryKind::Window)?;
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let _dropped_by_the_panic = window;
        resume_unwind(Box::new(()))
    }));
    assert!(unwound.is_err());

    let free = || comm.stream().context().mem_get_info().map(|(free, _)| free);
    let buffer = comm.alloc::<u8>(1 << 20, MemoryKind::Registered)?;
    comm.suspend()?;
    let before = free()?;
    drop(buffer);
    comm.stream().synchronize()?;
    comm.resume()?;
    assert!(free()? >= before + (1 << 20), "resuming did not free it");

    let buffer = comm.alloc::<u8>(64, MemoryKind::Registered)?;
    comm.suspend()?;
    drop(buffer);
    Ok(comm.close()?)
}

/// cudarc keeps an error from a `Drop` for the context's next call.
fn deferred_error(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    for kind in [MemoryKind::Plain, MemoryKind::Registered] {
        let deferred = DriverError(CUresult::CUDA_ERROR_INVALID_VALUE);
        comm.stream().context().record_err::<()>(Err(deferred));
        assert!(matches!(comm.alloc::<u8>(8, kind), Err(Error::Cuda { .. })));
        assert_eq!(comm.alloc::<u8>(8, kind)?.kind(), kind);
    }
    Ok(())
}
