//! Helper threads, for calls that have no timeout of their own.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::deadline::Deadline;
use crate::types::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// NCCL expects the 8 MiB of a C thread: its init searches the topology recursively on the caller's.
pub(crate) const STACK_BYTES: usize = 16 << 20;

thread_local!(static SERVED: Cell<Option<usize>> = const { Cell::new(None) });

/// A number for this thread, or for the one that waits for this helper. No other living thread has it.
#[inline(always)]
pub(crate) fn calling_thread() -> usize {
    SERVED.with(|served| served.get().unwrap_or(std::ptr::from_ref(served).addr()))
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new()
        .name(name.into())
        .stack_size(STACK_BYTES)
        .spawn(work)
        .map_err(|cause| Error::system("starting a thread", cause))
}

/// Runs each job on a thread of its own, and gives their results in order, or `None` once
/// `give_up` says so.
///
/// After an error or that, the other jobs run on, and their results are dropped. A thread of its
/// own also keeps a group that a failed NCCL call leaves open away from the user's threads.
pub(crate) fn run_all<T: Send + 'static>(
    give_up: impl Fn() -> bool,
    jobs: impl IntoIterator<Item = impl FnOnce() -> Result<T> + Send + 'static>,
) -> Result<Option<Vec<T>>> {
    let (sender, receiver) = mpsc::channel();
    let mut threads = Vec::new();
    for (index, job) in jobs.into_iter().enumerate() {
        let (sender, served) = (sender.clone(), calling_thread());
        let run = move || {
            SERVED.set(Some(served));
            drop(sender.send((index, job())));
        };
        threads.push(spawn("nccl-helper", run)?);
    }
    drop(sender);
    let mut results: Vec<_> = threads.iter().map(|_| None).collect();
    while results.iter().any(Option::is_none) {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok((index, result)) => results[index] = Some(result?),
            Err(RecvTimeoutError::Timeout) if !give_up() => {}
            Err(_) => return Ok(None),
        }
    }
    threads.into_iter().for_each(|thread| drop(thread.join()));
    Ok(results.into_iter().collect())
}

/// Waits at most `limit` for `work`, which may block for good.
pub(crate) fn attempt(limit: Duration, work: impl FnOnce() + Send + 'static) {
    let job = move || {
        work();
        Ok(())
    };
    drop(run(Deadline::after(Some(limit)), job));
}

/// As [`run_all`], for one job that is left behind at the deadline.
pub(crate) fn run<T: Send + 'static>(
    deadline: Deadline,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    Ok(run_all(|| deadline.has_passed(), [job])?.and_then(|mut results| results.pop()))
}
