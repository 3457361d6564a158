//! What every entry point needs: C's pointers and handles, threads, and ending the test.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;

/// The exit status of a process that broke one of the emulator's rules.
pub const VIOLATION_STATUS: i32 = 86;

thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in an emulated entry point, or is one of the emulator's own.
///
/// It does not allocate, so a counting allocator can use it to leave the emulator out.
pub fn inside_call() -> bool {
    INSIDE.get()
}

pub fn inside<R>(body: impl FnOnce() -> R) -> R {
    let outer = INSIDE.replace(true);
    let result = body();
    INSIDE.set(outer);
    result
}

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// From now on, a forked child knows that it is one.
pub fn watch_forks() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which a forked child may do.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// Writes past libtest's capture, which would lose the line when the process ends.
pub fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("nccl-emulator: {message}\n").as_bytes());
}

pub fn end_process(message: &str) -> ! {
    say(message);
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        say(&format!("in this call:\n{backtrace}"));
    }
    // SAFETY: `_exit` has no preconditions. It skips exit handlers, which could call back in.
    unsafe { libc::_exit(VIOLATION_STATUS) }
}

macro_rules! violation {
    ($($message:tt)*) => { $crate::boundary::end_process(&format!($($message)*)) };
}
pub(crate) use violation;

pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let run = move || {
        INSIDE.set(true);
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
            .unwrap_or_else(|_| violation!("one of the emulator's threads panicked"))
    };
    let builder = std::thread::Builder::new().name(format!("emu-{name}"));
    (builder.spawn(run)).unwrap_or_else(|error| violation!("cannot start a thread: {error}"))
}

/// A number that identifies the calling thread, even while it exits.
pub fn this_thread() -> usize {
    INSIDE.with(|inside| std::ptr::from_ref(inside).addr())
}

// A panic ends the process here, so no lock is ever seen poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub fn wait_until<'a, T>(
    mutex: &'a Mutex<T>,
    changed: &Condvar,
    mut ready: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    changed
        .wait_while(lock(mutex), |state| !ready(state))
        .unwrap()
}

/// A pointer argument. Only a C call makes one, and its caller vouches for what it points to.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Ptr<T>(*mut T);

// SAFETY: the C API lets worker threads write out-pointers; the caller keeps them valid.
unsafe impl<T> Send for Ptr<T> {}

impl<T: Copy> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn address(&self) -> u64 {
        self.0.addr() as u64
    }

    pub fn read(&self, count: usize) -> Vec<T> {
        if count == 0 {
            return Vec::new();
        }
        // SAFETY: the entry point's contract makes `count` elements readable.
        unsafe { std::slice::from_raw_parts(self.non_null(), count) }.to_vec()
    }

    pub fn get(&self) -> T {
        // SAFETY: the entry point's contract makes one element readable.
        unsafe { self.non_null().read_unaligned() }
    }

    pub fn write(&self, values: &[T]) {
        if !values.is_empty() {
            // SAFETY: the entry point's contract makes this many elements writable.
            unsafe { self.non_null().copy_from(values.as_ptr(), values.len()) }
        }
    }

    pub fn set(&self, value: T) {
        self.write(&[value]);
    }

    fn non_null(&self) -> *mut T {
        if self.is_null() {
            violation!(
                "a null pointer was passed for a {}",
                std::any::type_name::<T>()
            );
        }
        self.0
    }
}

impl Ptr<u8> {
    /// A string that a C call passed inside a struct.
    pub fn from_field(text: *const std::ffi::c_char) -> Self {
        Self(text.cast_mut().cast())
    }

    pub fn string(&self) -> String {
        // SAFETY: the entry point's contract makes this a C string.
        let text = unsafe { std::ffi::CStr::from_ptr(self.non_null().cast()) };
        text.to_string_lossy().into_owned()
    }
}

/// An opaque C handle. Values are never reused, so a stale one is always noticed.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

/// The live objects of one kind.
pub struct Handles<T> {
    kind: &'static str,
    live: Mutex<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self {
            kind,
            live: Mutex::new(BTreeMap::new()),
        }
    }

    pub fn add(&self, object: impl Into<Arc<T>>) -> Handle {
        let handle = new_handle();
        lock(&self.live).insert(handle, object.into());
        handle
    }

    pub fn get(&self, handle: Handle) -> Arc<T> {
        let object = lock(&self.live).get(&handle).cloned();
        object.unwrap_or_else(|| self.stale(handle))
    }

    /// Null once the object has been removed.
    pub fn handle_of(&self, object: &Arc<T>) -> Handle {
        let live = lock(&self.live);
        live.iter()
            .find(|(_, own)| Arc::ptr_eq(own, object))
            .map_or(0, |(handle, _)| *handle)
    }

    pub fn remove(&self, handle: Handle) -> Arc<T> {
        let object = lock(&self.live).remove(&handle);
        object.unwrap_or_else(|| self.stale(handle))
    }

    fn stale(&self, handle: Handle) -> ! {
        violation!("{} {handle:#x} was destroyed, or never existed", self.kind)
    }
}
