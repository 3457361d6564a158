//! The state in which this program started, to start it again in the same one.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use rustix::fs::{Mode, SeekFrom};
use rustix::process::{Resource, Rlimit};

/// Those that programs change.
const LIMITS: [Resource; 7] = [
    Resource::As,
    Resource::Core,
    Resource::Data,
    Resource::Memlock,
    Resource::Nofile,
    Resource::Nproc,
    Resource::Stack,
];

pub(crate) struct Start {
    variables: Vec<(OsString, OsString)>,
    folder: Option<PathBuf>,
    /// Where the standard input stood, if it is a file.
    input: Option<u64>,
    inherited: Inherited,
}

/// What a child would otherwise take from the present.
#[derive(Clone, Copy)]
struct Inherited {
    /// A bit for each signal, from 1.
    ignored: u64,
    blocked: libc::sigset_t,
    processors: Option<libc::cpu_set_t>,
    umask: Option<Mode>,
    limits: [Rlimit; LIMITS.len()],
}

static START: OnceLock<Start> = OnceLock::new();

/// The loader runs it before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_START: extern "C" fn() = {
    extern "C" fn note_start() {
        START.get_or_init(Start::now);
    }
    note_start
};

impl Start {
    pub(crate) fn get() -> &'static Self {
        START.get_or_init(Self::now)
    }

    fn now() -> Self {
        Self {
            variables: std::env::vars_os().collect(),
            folder: std::env::current_dir().ok(),
            input: rustix::fs::tell(rustix::stdio::stdin()).ok(),
            inherited: Inherited::now(),
        }
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let (_, value) = self.variables.iter().find(|(own, _)| own == name)?;
        value.to_str()
    }

    pub(crate) fn rewind_input(&self) {
        if let Some(offset) = self.input {
            let _ = rustix::fs::seek(rustix::stdio::stdin(), SeekFrom::Start(offset));
        }
    }

    pub(crate) fn command(&self) -> io::Result<Command> {
        let (mut command, mut arguments) =
            (Command::new(std::env::current_exe()?), std::env::args_os());
        arguments.next().map(|name| command.arg0(name));
        self.folder
            .as_ref()
            .map(|folder| command.current_dir(folder));
        (command.args(arguments).env_clear()).envs(self.variables.iter().cloned());
        let inherited = self.inherited;
        // SAFETY: `restore` only makes system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                inherited.restore();
                Ok(())
            })
        };
        Ok(command)
    }
}

impl Inherited {
    fn now() -> Self {
        // Asking `umask` would change it, for other threads too if this crate is loaded late.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        let umask = umask.and_then(|text| u32::from_str_radix(text.trim(), 8).ok());
        // SAFETY: zeros are valid for these types, and the calls only write to them.
        unsafe {
            let (mut action, mut blocked, mut processors) = (zeroed(), zeroed(), zeroed());
            let is_ignored = |&signal: &i32| {
                libc::sigaction(signal, null(), &mut action) == 0
                    && action.sa_sigaction == libc::SIG_IGN
            };
            let ignored = (1..=64)
                .filter(is_ignored)
                .fold(0, |all, signal| all | 1 << (signal - 1));
            libc::pthread_sigmask(libc::SIG_BLOCK, null(), &mut blocked);
            let has_processors =
                libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut processors) == 0;
            Self {
                ignored,
                blocked,
                processors: has_processors.then_some(processors),
                umask: umask.map(Mode::from_bits_truncate),
                limits: LIMITS.map(rustix::process::getrlimit),
            }
        }
    }

    /// What the system refuses, such as a hard limit that was lowered, stays as it is.
    fn restore(&self) {
        self.umask.map(rustix::process::umask);
        for (resource, limit) in LIMITS.into_iter().zip(self.limits) {
            let _ = rustix::process::setrlimit(resource, limit);
        }
        // SAFETY: no handler is installed, and the calls only read what they are given.
        unsafe {
            for signal in 1..=64 {
                let is_ignored = self.ignored >> (signal - 1) & 1 == 1;
                libc::signal(
                    signal,
                    if is_ignored {
                        libc::SIG_IGN
                    } else {
                        libc::SIG_DFL
                    },
                );
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.blocked, null_mut());
            if let Some(processors) = &self.processors {
                libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), processors);
            }
        }
    }
}
