//! Puts and signals.

use nccl::{MemoryKind, Version};
use nccl_harness::fixture::{Fixture, assert_fails, download, with_fixture};
use nccl_harness::{Result, Suite};

const SINCE: Version = Version::new(2, 29, 2);

pub fn register(suite: &mut Suite) {
    suite
        .case("one_sided::bad_input_is_refused", with_fixture(bad_input))
        .on("t2");
    suite
        .case("one_sided::a_put_reaches_the_next_rank", with_fixture(ring))
        .on("t2,t4")
        .needs_nccl(SINCE);
    suite
        .case(
            "one_sided::other_ranks_may_be_idle",
            with_fixture(idle_ranks),
        )
        .on("t4")
        .needs_nccl(SINCE)
        .env("NCCL_EMULATOR_VERSION", "2.30.7");
}

fn ring(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let (next, previous) = (
        (comm.rank() + 1) % comm.size(),
        (comm.rank() + comm.size() - 1) % comm.size(),
    );
    let mut src = comm.alloc::<u32>(4, MemoryKind::Window)?;
    let dst = comm.alloc::<u32>(8, MemoryKind::Window)?;
    comm.stream()
        .memcpy_htod(&[comm.rank() as u32 + 1; 4], &mut src.as_view_mut())?;
    // SAFETY: nothing touches `dst` before the wait, which matches both signals.
    fixture.together(comm, || unsafe {
        comm.put_signal(&src, &dst, 3, next)?;
        comm.signal(next)?;
        comm.wait_signal(2, previous)
    })?;
    let got = previous as u32 + 1;
    assert_eq!(
        download(comm, &dst.as_view())?,
        [0, 0, 0, got, got, got, got, 0]
    );
    Ok(())
}

fn idle_ranks(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let mut window = comm.alloc::<u32>(1, MemoryKind::Window)?;
    (comm.stream()).memcpy_htod(&[comm.rank() as u32], &mut window.as_view_mut())?;
    comm.synchronize()?;
    // SAFETY: nothing touches rank 0's window before its wait, which matches the put.
    fixture.together(comm, || unsafe {
        match comm.rank() {
            0 => comm.wait_signal(1, 1),
            1 => comm.put_signal(&window, &window, 0, 0),
            _ => Ok(()),
        }
    })?;
    let expected = comm.rank().max(1) as u32;
    assert_eq!(download(comm, &window.as_view())?, [expected]);
    Ok(())
}

fn bad_input(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let window = comm.alloc::<u32>(8, MemoryKind::Window)?;
    let plain = comm.alloc::<u32>(8, MemoryKind::Plain)?;
    let or_too_old = |words| {
        if nccl::version().is_ok_and(|loaded| loaded < SINCE) {
            "needs NCCL"
        } else {
            words
        }
    };
    // SAFETY: every call is refused.
    unsafe {
        assert_fails(
            comm.put_signal(&window, &window, 1, 0),
            or_too_old("do not fit a window of 8"),
        );
        assert_fails(
            comm.put_signal(&window, &window, usize::MAX, 0),
            or_too_old("do not fit"),
        );
        assert_fails(
            comm.put_signal(&plain, &window, 0, 0),
            or_too_old("`src` is in no window"),
        );
        assert_fails(
            comm.put_signal(&window, &plain, 0, 0),
            or_too_old("`window` is in no window"),
        );
        assert_fails(comm.signal(2), or_too_old("`peer` is 2"));
        assert_fails(comm.wait_signal(0, 0), or_too_old("`count` is 0"));
    }
    Ok(comm.status()?)
}
