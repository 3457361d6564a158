//! Each of these programs is wrong, and must end its process with the reason.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cudarc::driver::result;
use nccl_emulator::{VIOLATION_STATUS, hold};
use nccl_harness::{Layout, Outcome, Rank, Result, Suite, World, why};

use crate::raw::{F32, LONG, OK, Raw, at, nccl, stream_on};

/// Adds a test that `program` ends its process with a report that contains `reason`.
pub fn expect_report(
    suite: &mut Suite,
    name: &'static str,
    reason: &'static str,
    program: impl Fn(Raw) -> Result + Send + Sync + 'static,
) {
    suite.script(name, move |rank| {
        let raw = Raw::new(rank)?;
        let stream = raw.stream.clone();
        program(raw)?;
        Ok(stream.synchronize()?)
    });
    expect_report_of_script(suite, name, reason);
}

fn expect_report_of_script(suite: &mut Suite, name: &'static str, reason: &'static str) {
    suite
        .test(format!("catches_{name}"), move || {
            let report = report_of(name)?;
            assert!(report.contains(reason), "{report}");
            Ok(())
        })
        .emulator_only(why::TESTS_THE_EMULATOR);
}

/// What a script prints as the emulator ends its process.
pub fn report_of(script: &str) -> Result<String> {
    let mut world = World::start(Layout::processes(1))?;
    world.start_case(script);
    let outcome = world.outcome(0, LONG);
    let Outcome::Exited { status, stderr } = outcome else {
        panic!("{outcome:?}")
    };
    assert_eq!(status.code(), Some(VIOLATION_STATUS));
    Ok(stderr)
}

pub fn register(suite: &mut Suite) {
    suite.script("an_abort_after_exit", abort_after_exit);
    expect_report_of_script(suite, "an_abort_after_exit", "after the exit handlers");
    let mut wrong =
        |name, reason, program: fn(Raw) -> Result| expect_report(suite, name, reason, program);
    wrong("an_overrun", "outside the allocation of 16 bytes", |raw| {
        let buffer = raw.stream.alloc_zeros::<f32>(4)?;
        assert_eq!(raw.try_sum(at(&buffer), 5), OK);
        Ok(())
    });
    wrong("a_null_buffer", "outside every allocation", |raw| {
        assert_eq!(raw.try_sum(null_mut(), 1), OK);
        Ok(())
    });
    wrong("a_free_that_overtakes_a_kernel", "use after free", |raw| {
        let other = stream_on(0)?;
        let buffer = other.alloc_zeros::<f32>(4)?;
        other.synchronize()?;
        let _held = hold(raw.stream.cu_stream());
        raw.sum(&buffer);
        drop(buffer);
        Ok(other.synchronize()?)
    });
    wrong("another_devices_buffer", "another device's memory", |raw| {
        let buffer = stream_on(1)?.alloc_zeros::<f32>(4)?;
        raw.stream.context().bind_to_thread()?;
        raw.sum(&buffer);
        Ok(raw.stream.synchronize()?)
    });
    wrong(
        "a_stale_current_device",
        "another device was current",
        |raw| {
            let buffer = raw.stream.alloc_zeros::<f32>(4)?;
            let _other = stream_on(1)?;
            raw.sum(&buffer);
            Ok(())
        },
    );
    wrong("a_dead_communicator", "was destroyed", |raw| {
        nccl!(ncclCommAbort(raw.comm));
        raw.status();
        Ok(())
    });
    wrong("two_threads_in_a_communicator", "two threads", |raw| {
        nccl!(ncclGroupStart());
        nccl!(ncclSend(null_mut(), 0, F32, 0, raw.comm, raw.cu()));
        let comm = raw.comm as usize;
        std::thread::spawn(move || nccl!(ncclCommCount(comm as _, &mut 0)))
            .join()
            .unwrap();
        Ok(())
    });
    wrong(
        "freeing_registered_memory",
        "freed while it is registered",
        |raw| {
            unsafe { result::free_sync(registered(&raw)? as _) }?;
            Ok(())
        },
    );
    wrong("a_forgotten_registration", "1 registrations left", |raw| {
        registered(&raw).map(drop)
    });
    wrong(
        "an_exit_during_an_abort",
        "ncclCommAbort was in progress",
        |raw| {
            let (comm, _held) = (raw.comm as usize, hold(raw.stream.cu_stream()));
            let buffer = raw.stream.alloc_zeros::<f32>(4)?;
            raw.sum(&buffer);
            std::thread::spawn(move || nccl!(ncclCommAbort(comm as _)));
            std::thread::sleep(Duration::from_millis(150));
            std::process::exit(0)
        },
    );
    wrong("use_while_suspended", "suspended", |raw| {
        nccl!(ncclCommSuspend?(raw.comm, 1));
        raw.sum_of(1.0).map(drop)
    });
}

/// Exit handlers run in reverse, so one from before the first communicator runs after NCCL's.
fn abort_after_exit(rank: &mut Rank) -> Result {
    static COMM: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn abort() {
        nccl!(ncclCommAbort(COMM.load(Ordering::Relaxed) as _));
    }
    unsafe { libc::atexit(abort) };
    let raw = Raw::new(rank)?;
    COMM.store(raw.comm as usize, Ordering::Relaxed);
    std::process::exit(0)
}

fn registered(raw: &Raw) -> Result<*mut c_void> {
    let memory = unsafe { result::malloc_sync(64) }? as *mut c_void;
    nccl!(ncclCommRegister?(raw.comm, memory, 64, &mut null_mut()));
    Ok(memory)
}
