//! Jobs that nothing is wrong with: they are stopped for a while, fork, or wait for a request.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::thread;
use std::time::Instant;

use nccl::{Comm, MemoryKind};
use nccl_harness::fixture::assert_says;
use nccl_harness::{Mode, Result};

use crate::logs;
use crate::member::{LONG_DEADLINE, Member, pause};

/// Longer than the deadline and the watchdog's grace together.
const LONG_MS: u64 = 3000;

fn stop_this_process() {
    let (process, seconds) = (std::process::id(), LONG_MS / 1000);
    let script = format!("sleep 0.2; kill -STOP {process}; sleep {seconds}; kill -CONT {process}");
    assert!(
        Command::new("sh")
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

/// Rank 0 is in a plain wait meanwhile, and the others in ours, but for the last, which is late.
pub fn all_are_stopped_and_resumed(member: &mut Member) -> Result {
    let comm = member.join()?;
    let is_own_process = member.world.mode() == Mode::Processes;
    let stopper = (is_own_process && !member.is_last()).then(|| thread::spawn(stop_this_process));
    if member.is_last() {
        stop_this_process();
        pause(200);
    }
    member.launch(&comm)?;
    if member.rank() == 0 {
        member.stream.synchronize()?;
    }
    comm.synchronize()?;
    member.assert_sum_of(member.size());
    assert!(stopper.is_none_or(|stopper| stopper.join().is_ok()));
    member.close(comm)
}

/// Runs `child` in a forked process, which must return `true`.
fn in_a_child(child: impl FnOnce() -> bool) {
    // SAFETY: the child takes no lock that it has not tried, and leaves by `_exit`.
    unsafe {
        let (process, mut status) = (libc::fork(), -1);
        if process == 0 {
            libc::alarm(20);
            libc::_exit((!catch_unwind(AssertUnwindSafe(child)).unwrap_or(false)).into());
        }
        libc::waitpid(process, &mut status, 0);
        assert_eq!(status, 0);
    }
}

/// Rank 0 forks with a call in flight, since the last rank is held back.
pub fn a_forked_child_touches_nothing(member: &mut Member) -> Result {
    let comm = member.join()?;
    comm.set_timeout(LONG_DEADLINE);
    let buffer = comm.alloc::<u8>(8, MemoryKind::Registered)?;
    if !member.is_last() {
        member.launch(&comm)?;
    }
    let completion = comm.completion()?;
    let mut held = Some((buffer, comm));
    if member.rank() == 0 {
        in_a_child(|| {
            let (buffer, comm) = held.take().unwrap();
            comm.abort_handle().abort();
            let outcomes = [
                comm.barrier(),
                comm.synchronize(),
                comm.status(),
                completion.wait(),
            ];
            drop((buffer, comm));
            (outcomes.into_iter())
                .all(|outcome| outcome.is_err_and(|error| error.to_string().contains("forked")))
        });
        in_a_child(|| {
            // It unwinds without the panic hook, which would take the lock of stderr.
            let unwind = || {
                let _held = held.take();
                std::panic::resume_unwind(Box::new(()))
            };
            catch_unwind::<_, ()>(AssertUnwindSafe(unwind)).is_err()
        });
    }
    member.barrier();
    let (buffer, comm) = held.unwrap();
    if member.is_last() {
        member.launch(&comm)?;
    }
    comm.synchronize()?;
    member.assert_sum_of(member.size());
    member.step(&comm)?;
    member.between_barriers(|| {
        drop(buffer);
        Ok(())
    })?;
    member.close(comm)
}

/// Rank 0 is late with each request, by more than the deadline.
pub fn workers_wait_for_a_request(member: &mut Member) -> Result {
    let (comm, other) = (member.join()?, member.join()?);
    let idle = comm.without_deadline();
    if member.rank() == 0 {
        pause(LONG_MS);
    }
    // Its first use, which connects on a helper thread.
    assert_eq!(idle.broadcast_bytes(b"go", 0)?, b"go");

    let side = member.side_stream()?;
    let mut request = member.between_barriers(|| Ok(side.clone_htod(&[member.rank() as u32])?))?;
    if member.rank() == 0 {
        pause(LONG_MS);
    }
    idle.on(&side).broadcast(&mut request, 0)?;
    if member.rank() > 0 {
        // A wait on the neighbour must not take the parked call for a stuck one.
        pause(LONG_MS - 500);
    }
    member.step(&other)?;
    comm.synchronize()?;
    assert_eq!(side.clone_dtoh(&request)?, [0]);

    // The next call has its deadline again.
    member.barrier();
    if !member.is_last() {
        member.fails(|member| member.step(&comm));
    }
    member.barrier();
    Ok(())
}

/// Rank 1 waits for a request that never comes, until rank 0 aborts or leaves, or it drops its own
/// `Comm`.
pub fn an_idle_rank_can_end(member: &mut Member) -> Result {
    for (drops, leaves) in [(false, false), (true, false), (false, true)] {
        let comm = member.join_unconnected(Comm::builder())?;
        member.mixed_step(&comm)?;
        member.shorten_deadline(&comm);
        let start = Instant::now();
        match member.rank() {
            // Its drop waits for the others to end theirs.
            rank if leaves && rank != 1 => drop(comm),
            0 if !drops => {
                pause(300);
                comm.abort_handle().abort();
            }
            1 => {
                comm.without_deadline().recv(&mut member.output, 0)?;
                if drops {
                    drop(comm);
                    member.in_time("dropped", start);
                    member.barrier();
                    continue;
                }
                let error = member.error_since(start, comm.synchronize());
                assert_says(error, &["rank 0 aborted"]);
            }
            _ => {}
        }
        member.barrier();
    }
    Ok(())
}

/// Rank 1 is in no wait, so only its progress thread can hear, however busy its profile's thread is.
pub fn a_profiled_rank_hears_of_an_abort(member: &mut Member) -> Result {
    let folder = tempfile::tempdir()?;
    let comm = member.join_unconnected(Comm::builder().profile(folder.path()))?;
    member.mixed_step(&comm)?;
    let (start, has_heard) = (Instant::now(), || logs::has(&["ERROR", "rank 0 aborted"]));
    assert!(!has_heard());
    member.barrier();
    if member.rank() == 0 {
        member.launch(&comm)?;
        pause(300);
        comm.abort_handle().abort();
    } else if member.rank() == 1 {
        comm.without_deadline().recv(&mut member.output, 0)?;
        while !has_heard() {
            assert!(start.elapsed().as_secs() < 20, "it never heard");
            pause(20);
        }
    }
    member.barrier();
    comm.abort_handle().abort();
    Ok(())
}

/// Rank 1's first receive waits for its connection, for longer than the watchdog leaves a blocked launch.
pub fn an_idle_launch_ends_after_an_abort(member: &mut Member) -> Result {
    let comm = member.join()?;
    if member.rank() == 1 {
        let error = member.fails(|member| comm.without_deadline().recv(&mut member.output, 0));
        assert_says(error, &["rank 0 aborted"]);
    } else if member.rank() == 0 {
        pause(1500);
        comm.abort_handle().abort();
    }
    member.barrier();
    Ok(())
}

pub fn a_job_runs_with_a_bad_history_folder(member: &mut Member) -> Result {
    let comm = member.join_with(Comm::builder().history_dir("/dev/null/below"))?;
    assert!(logs::has(&[
        "WARN",
        "no call history can be saved in /dev/null/below"
    ]));
    member.close(comm)
}
