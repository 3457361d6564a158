//! One child process of a world.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Layout, machine, wire};

pub struct Process {
    pub child: Child,
    log: PathBuf,
    /// Where the current case's output starts.
    log_start: usize,
}

impl Process {
    /// Starts the ranks from `first` on, one for each socket.
    pub fn start(
        layout: &Layout,
        first: usize,
        sockets: &[UnixStream],
        logs: &Path,
        scratch: &Path,
    ) -> io::Result<Self> {
        let descriptors: Vec<RawFd> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        let list: Vec<String> = descriptors.iter().map(ToString::to_string).collect();
        let assignment = format!(
            "{layout} {} {first} {}",
            machine::devices(layout),
            list.join(" ")
        );
        let log = logs.join(format!("rank-{first}.log"));
        let output = File::options().create(true).append(true).open(&log)?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .envs(machine::environment(layout, first))
            .env(wire::ASSIGNMENT_VARIABLE, assignment)
            .env(wire::SCRATCH_VARIABLE, scratch)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);
        // SAFETY: the closure makes only system calls that are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                let failed = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) != 0
                    || descriptors
                        .iter()
                        .any(|&descriptor| libc::fcntl(descriptor, libc::F_SETFD, 0) != 0);
                if failed {
                    Err(io::Error::last_os_error())
                } else {
                    Ok(())
                }
            });
        }
        Ok(Self {
            child: command.spawn()?,
            log,
            log_start: 0,
        })
    }

    pub fn signal(&mut self, signal: i32) {
        if let Ok(None) = self.child.try_wait() {
            // SAFETY: `kill` has no preconditions. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(self.child.id() as i32, signal) };
        }
    }

    pub fn forget_output(&mut self) {
        self.log_start = self
            .log
            .metadata()
            .map_or(0, |metadata| metadata.len() as usize);
    }

    pub fn output(&self) -> String {
        let all = std::fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(all.get(self.log_start..).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        let _ = self.child.wait();
    }
}
