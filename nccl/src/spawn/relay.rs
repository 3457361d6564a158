//! Catching the signals that the first process gets, so that each reaches the ranks once.
//!
//! A terminal, `timeout` or a scheduler signals the ranks too, and `kill` does not. Nothing in a signal
//! tells which it was. So an idle process stands among the ranks, and is asked whether it got one too.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::mem::zeroed;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use libc::{SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGIO, SIGPWR, SIGQUIT, SIGTERM, SIGTSTP};
use libc::{SIGURG, SIGUSR1, SIGUSR2, SIGWINCH, SIGXCPU};

/// These end a process that has no handler, as the real-time signals do.
const ENDING: [c_int; 10] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGIO, SIGPWR,
];
const OTHERS: [c_int; 4] = [SIGTSTP, SIGCONT, SIGURG, SIGWINCH];

/// How long a sender may take from one process of the job to the next.
const SENDING_TIME: libc::timespec = libc::timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// A bit for each signal that has come, from 1.
static CAUGHT: AtomicU64 = AtomicU64::new(0);

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

fn all() -> impl Iterator<Item = c_int> {
    (ENDING.into_iter().chain(OTHERS)).chain(libc::SIGRTMIN()..=libc::SIGRTMAX().min(64))
}

pub(super) fn may_end_a_rank(signal: c_int) -> bool {
    !OTHERS.contains(&signal)
}

/// Replaces the program's own handlers, which belong to the ranks.
pub(super) fn catch() {
    extern "C" fn note(signal: c_int) {
        CAUGHT.fetch_or(bit(signal), SeqCst);
    }
    // SAFETY: the handler touches only an atomic, and zeros are an empty set.
    unsafe {
        for signal in all() {
            libc::signal(signal, note as extern "C" fn(c_int) as usize);
        }
        // While it is ignored, the ranks' statuses are lost.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_SETMASK, &zeroed(), null_mut());
    }
}

/// The connection to the idle process, which ends with it.
pub(super) struct Relay(UnixStream);

impl Relay {
    /// Comes after the ranks' start, so that no signal counts as theirs which one of them missed.
    pub(super) fn start() -> io::Result<Self> {
        let (own, other) = UnixStream::pair()?;
        own.set_read_timeout(Some(Duration::from_secs(5)))?;
        // SAFETY: the child makes only system calls. All its signals are blocked, so they stay pending.
        unsafe {
            let (mut signals, mut before) = (zeroed(), zeroed());
            libc::sigfillset(&mut signals);
            libc::pthread_sigmask(libc::SIG_SETMASK, &signals, &mut before);
            let forked = libc::fork();
            if forked == 0 {
                libc::close(own.as_raw_fd());
                answer(other.as_raw_fd());
            }
            let error = io::Error::last_os_error();
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
            (forked > 0).then_some(Self(own)).ok_or(error)
        }
    }

    /// Takes a signal that has come, and tells whether the ranks got it too.
    pub(super) fn next(&mut self) -> Option<(c_int, bool)> {
        let signal =
            all().find(|&signal| CAUGHT.fetch_and(!bit(signal), SeqCst) & bit(signal) != 0)?;
        let mut answer = [0];
        let asked =
            (self.0.write_all(&[signal as u8])).and_then(|()| self.0.read_exact(&mut answer));
        Some((signal, asked.is_ok() && answer == [signal as u8]))
    }
}

/// Stops this process as SIGTSTP would have, unless it has been continued since.
pub(super) fn stop() {
    if CAUGHT.load(SeqCst) & bit(SIGCONT) == 0 {
        // SAFETY: sending a signal touches no memory.
        unsafe { libc::raise(libc::SIGSTOP) };
    }
}

/// Ends this process as `signal` would have without a handler. A core file would replace a rank's.
pub(super) fn end_by(signal: c_int) {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: the default action runs no code of this process.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Repeats each signal's number that it reads if it has got that signal, and writes another otherwise.
fn answer(socket: RawFd) -> ! {
    let mut number = 0_u8;
    // SAFETY: each call gets memory of the size that it is told, and is allowed after a fork.
    unsafe {
        while libc::read(socket, (&raw mut number).cast(), 1) == 1 {
            let mut signals = zeroed();
            libc::sigaddset(&mut signals, number.into());
            number = libc::sigtimedwait(&signals, null_mut(), &SENDING_TIME) as u8;
            libc::write(socket, (&raw const number).cast(), 1);
        }
        libc::_exit(0)
    }
}
