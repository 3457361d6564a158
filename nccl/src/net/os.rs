//! What sockets and launchers need from the operating system.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::os::helper;

/// Runs a call that has no timeout of its own. At the deadline it is left running on its thread.
pub(crate) fn with_deadline<T: Send + 'static>(
    deadline: Deadline,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let outcome = helper::run(deadline, || Ok(call())).map_err(io::Error::other)?;
    outcome.ok_or(io::ErrorKind::TimedOut)?
}

/// Repeats `attempt` until it succeeds, or gives its last error at the deadline.
pub(crate) fn retry<T>(deadline: Deadline, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let backoff = Backoff::doubling();
    loop {
        match attempt() {
            Err(_) if backoff.pause_before(deadline) && !deadline.has_passed() => {}
            outcome => return outcome,
        }
    }
}

pub(crate) fn nonce() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // A request of up to 256 bytes is never cut short.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(bytes))
}

/// The ids of this process's parent, grandparent and so on.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(std::os::unix::process::parent_id()), |process| {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
    })
    .take_while(|&process| process != 0)
}

pub(crate) fn open_file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit on open files to the hard one, as NCCL's own start-up is about to.
/// Returns whether the limit grew.
pub(crate) fn raise_open_file_limit() -> bool {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: maximum,
        maximum,
    };
    current != maximum && setrlimit(Resource::Nofile, raised).is_ok()
}

/// Copies a socket that the launcher left open, and keeps the original from child processes.
#[allow(unsafe_code)]
pub(crate) fn inherited_socket(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: reading flags changes nothing, and a closed descriptor only fails the call.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
    // One that closes on exec did not come through an exec, so this program opened it itself.
    if flags < 0 || flags & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::other(
            "this process did not inherit that descriptor",
        ));
    }
    // SAFETY: it is open, and was inherited, so no value in this process owns and closes it.
    let original = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let copy = File::from(original.try_clone_to_owned()?);
    if !copy.metadata()?.file_type().is_socket() {
        return Err(io::Error::other("that descriptor is not a socket"));
    }
    fcntl_setfd(original, FdFlags::CLOEXEC)?;
    Ok(copy.into())
}
