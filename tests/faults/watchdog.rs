//! A program that is not in one of the crate's waits when the deadline passes.

use std::thread;
use std::time::{Duration, Instant};

use nccl::cudarc::driver::result;
use nccl::cudarc::driver::sys::CUstreamCaptureMode;
use nccl::{Comm, Error, Watchdog};
use nccl_harness::{Mode, Result};

use crate::journal;
use crate::seat::{AMPLE, Seat, cause, pause};
use crate::series::note;

/// Longer than the deadline and the watchdog's grace together.
const PAST_THE_WATCHDOG: Duration = Duration::from_millis(3000);

/// The last rank makes each call half a second late. Rank 0 sits in a plain wait, the others in ours.
pub fn a_busy_stream_does_not_time_out(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    let start = Instant::now();
    for _ in 0..7 {
        if seat.is_last() {
            pause(500);
        }
        seat.launch(&comm)?;
    }
    if seat.rank == 0 {
        seat.stream.synchronize()?;
    }
    comm.synchronize()?;
    seat.assert_sum_of(seat.size);
    seat.measured(format!("Ok after {:.2?}", start.elapsed()));
    assert!(start.elapsed() > PAST_THE_WATCHDOG || seat.world.is_emulated());
    seat.barrier();
    Ok(())
}

/// Holds the last rank's call back until `meanwhile` has returned on the others.
fn finishes_late(seat: &mut Seat, comm: &Comm, meanwhile: impl FnOnce(&Seat) -> Result) -> Result {
    if !seat.is_last() {
        seat.launch(comm)?;
        meanwhile(seat)?;
    }
    seat.barrier();
    if seat.is_last() {
        seat.launch(comm)?;
    }
    seat.stream.synchronize()?;
    comm.set_timeout(AMPLE);
    comm.synchronize()?;
    seat.assert_sum_of(seat.size);
    seat.barrier();
    Ok(())
}

pub fn report_and_off_let_the_program_go_on(seat: &mut Seat) -> Result {
    let choice = [Watchdog::Report, Watchdog::Off][seat.rank.min(1)];
    let comm = seat.join_with(Comm::builder().watchdog(choice))?;
    finishes_late(seat, &comm, |seat| {
        let (start, has_reported) = (Instant::now(), || {
            journal::has(&["ERROR", "stuck call: #2"])
        });
        if choice == Watchdog::Off {
            thread::sleep(PAST_THE_WATCHDOG);
            assert!(!has_reported());
        } else {
            while !has_reported() && start.elapsed() < AMPLE {
                pause(10);
            }
            seat.in_time("reported", start);
            seat.will_print("it stays stuck");
        }
        Ok(())
    })
}

pub fn no_deadline_means_no_exit(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    comm.set_timeout(None);
    finishes_late(seat, &comm, |_| {
        thread::sleep(PAST_THE_WATCHDOG);
        assert!(!comm.completion()?.is_complete()?);
        Ok(())
    })
}

/// Rank 1 has no watchdog at all, and its wait must keep the deadline alone.
pub fn abort_releases_a_plain_wait(seat: &mut Seat) -> Result {
    let choice = [Watchdog::Abort, Watchdog::Off][seat.rank.min(1)];
    let comm = seat.join_with(Comm::builder().watchdog(choice))?;
    if seat.rank == 0 {
        let error = seat.fails(|seat| {
            seat.launch(&comm)?;
            seat.stream.synchronize()?;
            comm.status()
        });
        assert!(matches!(cause(&error), Error::Timeout { .. }), "{error}");
        seat.will_print("its buffers hold garbage");
    } else if seat.rank == 1 {
        seat.fails(|seat| seat.step(&comm));
    }
    seat.barrier();
    Ok(())
}

pub fn a_plain_wait_ends_the_process(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    if !seat.is_last() || seat.world.mode() == Mode::Threads {
        seat.world.note(note::STUCK);
        seat.will_print("is not in a wait that could return this error");
    }
    if !seat.is_last() {
        seat.launch(&comm)?;
        seat.stream.synchronize()?;
        return Err("a plain wait returned for work that cannot finish".into());
    }
    seat.barrier();
    Ok(())
}

/// Ranks 0 and 1 both send first, so each waits for a connection. An abort from another thread
/// cannot free rank 0, but must return.
pub fn a_blocked_launch_ends_the_process(seat: &mut Seat) -> Result {
    let comm = seat.join_unconnected(Comm::builder())?;
    seat.shorten_deadline(&comm);
    seat.world.note(note::STUCK);
    if seat.rank == 0 && seat.world.mode() == Mode::Threads {
        seat.will_print("abort has returned");
        let handle = comm.abort_handle();
        thread::spawn(move || {
            pause(500);
            handle.abort();
            eprintln!("abort has returned");
        });
    }
    if seat.rank < 2 {
        let start = Instant::now();
        // The peer's exit may release the launch, and then at least that one has exited.
        let error = comm.send(&seat.input, seat.rank ^ 1);
        let error = seat.error_since(start, error);
        assert!(matches!(cause(&error), Error::Nccl { .. }), "{error}");
    }
    seat.barrier();
    Ok(())
}

/// The watchdog asks about a pending call while that call's own stream captures in the strictest mode.
pub fn a_capture_is_not_disturbed(seat: &mut Seat) -> Result {
    let comm = seat.join()?;
    comm.set_timeout(AMPLE);
    finishes_late(seat, &comm, |seat| {
        seat.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        pause(400);
        // SAFETY: the stream is capturing, and nothing else holds the graph.
        unsafe { result::graph::destroy(result::stream::end_capture(seat.stream.cu_stream())?) }?;
        Ok(())
    })
}
