//! A program that is not in one of the crate's waits when the deadline passes.

use std::thread;
use std::time::{Duration, Instant};

use nccl::cudarc::driver::result;
use nccl::cudarc::driver::sys::CUstreamCaptureMode;
use nccl::{Comm, Error, Watchdog};
use nccl_harness::{Mode, Result};

use crate::logs;
use crate::member::{LONG_DEADLINE, Member, cause, is_a_timeout, pause};
use crate::series::note;

/// Longer than the deadline and the watchdog's grace together.
const PAST_THE_WATCHDOG: Duration = Duration::from_millis(3000);

/// The last rank makes each call half a second late. Rank 0 sits in a plain wait, the others in ours.
pub fn a_busy_stream_does_not_time_out(member: &mut Member) -> Result {
    let comm = member.join()?;
    let start = Instant::now();
    // Every rank's clock now runs before the first pause, however late its thread is scheduled.
    member.barrier();
    for _ in 0..7 {
        if member.is_last() {
            pause(500);
        }
        member.launch(&comm)?;
    }
    if member.rank() == 0 {
        member.stream.synchronize()?;
    }
    comm.synchronize()?;
    member.assert_sum_of(member.size());
    member.measured(format!("Ok after {:.2?}", start.elapsed()));
    assert!(start.elapsed() > PAST_THE_WATCHDOG);
    member.barrier();
    Ok(())
}

/// Holds the last rank's call back until `meanwhile` has returned on the others.
fn finishes_late(
    member: &mut Member,
    comm: &Comm,
    meanwhile: impl FnOnce(&Member) -> Result,
) -> Result {
    if !member.is_last() {
        member.launch(comm)?;
        meanwhile(member)?;
    }
    member.barrier();
    if member.is_last() {
        member.launch(comm)?;
    }
    member.stream.synchronize()?;
    comm.set_timeout(LONG_DEADLINE);
    comm.synchronize()?;
    member.assert_sum_of(member.size());
    member.barrier();
    Ok(())
}

pub fn report_and_off_let_the_program_go_on(member: &mut Member) -> Result {
    let choice = [Watchdog::Report, Watchdog::Off][member.rank().min(1)];
    let comm = member.join_with(Comm::builder().watchdog(choice))?;
    finishes_late(member, &comm, |member| {
        let (start, has_reported) = (Instant::now(), || logs::has(&["ERROR", "stuck call: #2"]));
        if choice == Watchdog::Off {
            thread::sleep(PAST_THE_WATCHDOG);
            assert!(!has_reported());
        } else {
            while !has_reported() && start.elapsed() < LONG_DEADLINE {
                pause(10);
            }
            member.in_time("reported", start);
            member.will_print("it stays stuck");
        }
        Ok(())
    })
}

pub fn no_deadline_means_no_exit(member: &mut Member) -> Result {
    let comm = member.join()?;
    comm.set_timeout(None);
    finishes_late(member, &comm, |_| {
        thread::sleep(PAST_THE_WATCHDOG);
        assert!(!comm.completion()?.is_complete()?);
        Ok(())
    })
}

/// Rank 1 has no watchdog at all, and its wait must keep the deadline alone.
pub fn abort_releases_a_plain_wait(member: &mut Member) -> Result {
    let choice = [Watchdog::Abort, Watchdog::Off][member.rank().min(1)];
    let comm = member.join_with(Comm::builder().watchdog(choice))?;
    if member.rank() == 0 {
        let start = Instant::now();
        member.launch(&comm)?;
        member.stream.synchronize()?;
        let error = comm.status().expect_err("the call cannot have finished");
        member.cancelled_in_time("released", start);
        assert!(is_a_timeout(&error), "{error}");
        member.will_print("its buffers hold garbage");
    } else if member.rank() == 1 {
        member.fails(|member| member.step(&comm));
    }
    member.barrier();
    Ok(())
}

pub fn a_plain_wait_ends_the_process(member: &mut Member) -> Result {
    let comm = member.join()?;
    if !member.is_last() || member.world.mode() == Mode::Threads {
        member.world.note(note::STUCK);
        member.will_print("is not in a wait that could return this error");
    }
    if !member.is_last() {
        member.launch(&comm)?;
        member.stream.synchronize()?;
        return Err("a plain wait returned for work that cannot finish".into());
    }
    member.barrier();
    Ok(())
}

/// The last rank is absent from the first collective, for which NCCL connects. An abort from another
/// thread cannot free rank 0, but must return.
pub fn a_blocked_launch_ends_the_process(member: &mut Member) -> Result {
    let comm = member.join_unconnected(Comm::builder())?;
    member.shorten_deadline(&comm);
    member.world.note(note::STUCK);
    if member.rank() == 0 && member.world.mode() == Mode::Threads {
        member.will_print("abort has returned");
        let handle = comm.abort_handle();
        thread::spawn(move || {
            pause(500);
            handle.abort();
            eprintln!("abort has returned");
        });
    }
    if member.rank() < 2 {
        let start = Instant::now();
        // The peer's exit may release the launch, and then at least that one has exited.
        let launched = member.launch(&comm);
        if launched.is_ok() {
            // An NCCL before 2.22 connects in init, so there only the kernel is stuck.
            assert!(nccl::version()? < nccl::Version::new(2, 22, 3));
            member.stream.synchronize()?;
        }
        let error = member.error_since(start, launched);
        assert!(matches!(cause(&error), Error::Nccl { .. }), "{error}");
    }
    member.barrier();
    Ok(())
}

/// The watchdog asks about a pending call while that call's own stream captures in the strictest mode.
pub fn a_capture_is_not_disturbed(member: &mut Member) -> Result {
    let comm = member.join()?;
    comm.set_timeout(LONG_DEADLINE);
    finishes_late(member, &comm, |member| {
        member
            .stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        pause(400);
        // SAFETY: the stream is capturing, and nothing else holds the graph.
        unsafe { result::graph::destroy(result::stream::end_capture(member.stream.cu_stream())?) }?;
        Ok(())
    })
}
