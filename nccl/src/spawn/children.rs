//! Watching the ranks' processes, so that one's failure ends the rest and none is left behind.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Signal, getpid, getppid};

use super::relay::{self, Relay};
use crate::os::clock::Moment;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The ranks that are running, each with its number. Dropping this kills them.
#[derive(Default)]
pub(super) struct Children(Vec<(usize, Child)>);

impl Children {
    /// The child is killed when the calling thread ends, even by SIGKILL.
    pub(super) fn start(&mut self, mut command: Command) -> io::Result<()> {
        let parent = getpid();
        let follow_parent = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before that.
            (getppid() == Some(parent))
                .then_some(())
                .ok_or(io::ErrorKind::NotFound.into())
        };
        // SAFETY: it makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(follow_parent) };
        self.0.push((self.0.len(), command.spawn()?));
        Ok(())
    }

    /// Passes signals on until all have ended, and then ends this process as the first that failed did.
    ///
    /// After a failure the others get each signal of `schedule` that long after the last.
    pub(super) fn wait(mut self, mut relay: Relay, schedule: Vec<(Duration, Signal)>) -> ! {
        let (mut schedule, mut since) = (schedule.into_iter().peekable(), Moment::now());
        let (mut failure, mut from_outside) = (None, Vec::new());
        while !self.0.is_empty() {
            std::thread::sleep(POLL_INTERVAL);
            // First, since the signal that ended a rank has by then come here too.
            let failed = self.reap().filter(|_| failure.is_none());
            while let Some((signal, has_reached_all)) = relay.next() {
                if !has_reached_all {
                    self.send(signal);
                }
                if signal == libc::SIGTSTP {
                    relay::stop();
                }
                if relay::may_end_a_rank(signal) && !from_outside.contains(&signal) {
                    from_outside.push(signal);
                }
            }
            if let Some((rank, status)) = failed {
                (failure, since) = (Some(status), Moment::now());
                let others = match from_outside.is_empty() || self.0.is_empty() {
                    true => "",
                    false => ". The job was signalled, so the others are left to end by themselves",
                };
                let line = format!("nccl: rank {rank} failed first, with {status}{others}\n");
                let _ = io::stderr().write_all(line.as_bytes());
            }
            // The ranks may be saving, and the sender knows how long they have.
            let is_ending = failure.is_some() && from_outside.is_empty();
            if let Some((_, signal)) = schedule.next_if(|it| is_ending && since.elapsed() >= it.0) {
                self.send(signal.as_raw());
                since = Moment::now();
            }
        }
        let status = failure.unwrap_or_default();
        (status
            .signal()
            .filter(|signal| from_outside.contains(signal)))
        .inspect(|&it| relay::end_by(it));
        std::process::exit(
            (status.code().or(status.signal().map(|signal| 128 + signal))).unwrap_or(1),
        )
    }

    fn send(&self, signal: i32) {
        for (_, child) in &self.0 {
            // SAFETY: sending a signal touches no memory. A child that is not reaped keeps its id.
            unsafe { libc::kill(child.id() as i32, signal) };
        }
    }

    /// Forgets those that have ended, and returns one that failed.
    fn reap(&mut self) -> Option<(usize, ExitStatus)> {
        let mut failure = None;
        self.0.retain_mut(|(rank, child)| {
            // Where SIGCHLD is ignored the status is lost, which must not pass for success.
            let status = child
                .try_wait()
                .unwrap_or(Some(ExitStatus::from_raw(1 << 8)));
            failure = failure.or(status
                .filter(|status| !status.success())
                .map(|s| (*rank, s)));
            status.is_none()
        });
        failure
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
