//! What must happen as the process exits.
//!
//! `exit` runs the exit handlers of CUDA and NCCL, which free what an abort on another thread is
//! still using. A handler of ours runs before them, and keeps the two apart.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use std::time::Duration;

use super::backoff::Backoff;
use super::deadline::Deadline;
use super::mutex::lock;

/// How long `exit` waits for a teardown, which usually takes half a second.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(2);

struct State {
    /// The status, once the process is exiting.
    exiting: Option<i32>,
    teardowns: usize,
    before_all: Option<fn(i32)>,
    is_blocked: Option<fn() -> bool>,
    on_success: Vec<fn()>,
    temporary: Vec<PathBuf>,
}

static STATE: Mutex<State> = Mutex::new(State {
    exiting: None,
    teardowns: 0,
    before_all: None,
    is_blocked: None,
    on_success: Vec::new(),
    temporary: Vec::new(),
});

/// Removes a file's name when it is dropped, or when the process exits before that.
pub(crate) struct TemporaryName(PathBuf);

impl TemporaryName {
    pub(crate) fn new(path: PathBuf) -> Self {
        static REGISTERED: Once = Once::new();
        REGISTERED.call_once(register_handler);
        lock(&STATE).temporary.push(path.clone());
        Self(path)
    }
}

impl Drop for TemporaryName {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
        lock(&STATE).temporary.retain(|path| *path != self.0);
    }
}

fn remove_temporary_names() {
    let paths = std::mem::take(&mut lock(&STATE).temporary);
    for path in paths {
        let _ = std::fs::remove_file(path);
    }
}

/// Ends the process now. Exit handlers are skipped, since CUDA's would wait for a stuck kernel.
pub(crate) fn immediately(status: i32) -> ! {
    remove_temporary_names();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Runs `work` with the status when this process exits, while CUDA can still be used.
pub(crate) fn before_all(work: fn(i32)) {
    lock(&STATE).before_all = Some(work);
}

/// The libraries' handlers would wait for a thread that `is_blocked` in one of them, so they are skipped.
pub(crate) fn skip_handlers_if(is_blocked: fn() -> bool) {
    lock(&STATE).is_blocked = Some(is_blocked);
}

/// Runs `finalize` when this process exits with status 0.
///
/// A launcher ends the whole job when a rank leaves without that, which is right after a failure.
pub(crate) fn on_success(finalize: fn()) {
    lock(&STATE).on_success.push(finalize);
    register_handler();
}

/// Runs `teardown`, during which no library's exit handler starts. Once they have, it does nothing.
pub(crate) fn unless_exiting<T>(teardown: impl FnOnce() -> T) -> Option<T> {
    let mut state = lock(&STATE);
    if state.exiting.is_some() {
        return None;
    }
    state.teardowns += 1;
    drop(state);
    let outcome = teardown();
    lock(&STATE).teardowns -= 1;
    Some(outcome)
}

/// As [`unless_exiting`], for an abort. If that comes too late, CUDA's exit handler may be waiting for
/// the very kernel that it was to cancel, so the exit goes on without it.
pub(crate) fn abort_or_leave<T>(abort: impl FnOnce() -> T) -> T {
    unless_exiting(abort).unwrap_or_else(|| {
        std::thread::sleep(TEARDOWN_TIMEOUT);
        let status = lock(&STATE).exiting;
        skip_handlers(status.expect("an exit is never undone"))
    })
}

/// Finishes an exit that has begun, with the program's own status.
pub(crate) fn leave_if_exiting() {
    let status = lock(&STATE).exiting;
    status.inspect(|&status| skip_handlers(status));
}

fn skip_handlers(status: i32) -> ! {
    // SAFETY: a null stream means all of C's streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    immediately(status)
}

/// The newest handler runs first, so call this again when a library may have added its own.
pub(crate) fn register_handler() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    let process = std::ptr::without_provenance_mut(std::process::id() as usize);
    // SAFETY: `handler` has the signature that glibc documents, and reads its argument as a number.
    unsafe { on_exit(handler, process) };
}

extern "C" fn handler(status: c_int, process: *mut c_void) {
    // A forked child inherits the handler, but is not the rank.
    if process.addr() != std::process::id() as usize {
        return;
    }
    let before_all = lock(&STATE).before_all.take();
    before_all.inspect(|work| work(status));
    lock(&STATE).exiting = Some(status);
    remove_temporary_names();
    let finalizers = std::mem::take(&mut lock(&STATE).on_success);
    if status == 0 {
        finalizers.into_iter().rev().for_each(|finalize| finalize());
    }
    let (backoff, deadline) = (Backoff::spinning(), Deadline::after(Some(TEARDOWN_TIMEOUT)));
    let is_blocked = lock(&STATE).is_blocked.unwrap_or(|| false);
    while is_blocked() || lock(&STATE).teardowns > 0 {
        if !backoff.pause_before(deadline) {
            skip_handlers(status);
        }
    }
}
