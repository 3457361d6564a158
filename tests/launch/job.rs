//! A program that a test started, and that cannot outlast it.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nccl_harness::Result;

const LIMIT: Duration = Duration::from_secs(60);

/// A command whose ranks stay on loopback, unless the caller's environment says otherwise.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env(
        "NCCL_SOCKET_IFNAME",
        std::env::var("NCCL_SOCKET_IFNAME").unwrap_or("lo".into()),
    );
    command.env("NCCL_EMULATOR_DEVICES", "4");
    command
}

pub fn is_installed(program: &str) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).any(|folder| folder.join(program).is_file())
}

pub struct Job {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Job {
    pub fn start(command: &mut Command) -> Result<Self> {
        Self::start_with_input(command, Stdio::null())
    }

    pub fn start_with_input(command: &mut Command, input: Stdio) -> Result<Self> {
        let log = tempfile::Builder::new().append(true).tempfile()?;
        let (out, err) = (log.as_file().try_clone()?, log.as_file().try_clone()?);
        Ok(Self {
            child: command.stdin(input).stdout(out).stderr(err).spawn()?,
            log,
        })
    }

    /// The output of a job that succeeds.
    pub fn success(self) -> Result<String> {
        let (status, output) = self.end()?;
        assert!(status.success(), "{status}\n{output}");
        Ok(output)
    }

    /// Expects a job that fails and says `expected`.
    pub fn failure(self, expected: &str) -> Result {
        let (status, output) = self.end()?;
        assert!(
            !status.success() && output.contains(expected),
            "expected {expected:?}, {status}\n{output}"
        );
        Ok(())
    }

    /// Waits until the job has printed `text` so many times.
    pub fn await_output(&self, text: &str, count: usize) -> Result {
        let start = Instant::now();
        loop {
            let output = std::fs::read_to_string(self.log.path())?;
            if output.matches(text).count() >= count {
                return Ok(());
            }
            assert!(start.elapsed() < LIMIT, "expected {text:?}\n{output}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(mut self) -> Result {
        Ok(self.child.kill()?)
    }

    pub fn end(mut self) -> Result<(ExitStatus, String)> {
        let status = self.wait(LIMIT);
        let mut output = String::new();
        self.log.rewind()?;
        self.log.read_to_string(&mut output)?;
        Ok((
            status.ok_or_else(|| format!("still running after {LIMIT:?}\n{output}"))?,
            output,
        ))
    }

    fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < limit {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(Duration::from_millis(10)),
                ended => return ended.ok().flatten(),
            }
        }
        None
    }
}

impl Drop for Job {
    /// Asks first, so that a launcher takes its ranks with it.
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            let _ = Command::new("sh")
                .args(["-c", "kill $0", &self.child.id().to_string()])
                .status();
            self.wait(Duration::from_secs(5));
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}
