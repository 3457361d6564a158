//! Contexts, and which one each thread has current.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use super::order::Clock;
use super::stream::{Kind, Point, Stream};
use super::{Result, Status, answer, call, capture, device};
use crate::boundary::{Handle, Handles, Ptr, lock, wait_until};

pub struct Context {
    pub device: i32,
    pub is_primary: bool,
    streams: Mutex<Streams>,
    null_stream: OnceLock<Arc<Stream>>,
    /// How many threads wait for room in a launch queue.
    blocked_launches: Mutex<usize>,
    unblocked: Condvar,
}

#[derive(Default)]
struct Streams {
    /// Every stream that has a worker, destroyed ones with work left included.
    running: Vec<Arc<Stream>>,
    /// Where the others ended, by kind. Their work is done, but the host may not have waited for it.
    closed: BTreeMap<Kind, Clock>,
}

pub static CONTEXTS: Handles<Context> = Handles::new("context");

/// Primary contexts live for ever, as they do once NCCL has used them.
fn primary_handle(device: i32) -> Handle {
    static ALL: Mutex<BTreeMap<i32, Handle>> = Mutex::new(BTreeMap::new());
    *(lock(&ALL).entry(device)).or_insert_with(|| create(device, true))
}

thread_local! {
    static CURRENT: std::cell::Cell<Handle> = const { std::cell::Cell::new(0) };
    /// The contexts beneath the current one. Never dropped, so usable while the thread exits.
    static PUSHED: ManuallyDrop<RefCell<Vec<Handle>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn create(device: i32, is_primary: bool) -> Handle {
    CONTEXTS.add(Context {
        device,
        is_primary,
        streams: Mutex::default(),
        null_stream: OnceLock::new(),
        blocked_launches: Mutex::new(0),
        unblocked: Condvar::new(),
    })
}

pub fn primary(device: i32) -> Arc<Context> {
    CONTEXTS.get(primary_handle(device))
}

pub fn current() -> Result<Arc<Context>> {
    match CURRENT.get() {
        0 => Err(Status::INVALID_CONTEXT),
        handle => Ok(CONTEXTS.get(handle)),
    }
}

/// The current context, once no launch is blocked in it. Creating a stream or event waits so.
pub fn current_when_unblocked() -> Result<Arc<Context>> {
    let context = current()?;
    context.wait_until_unblocked();
    Ok(context)
}

impl Context {
    pub fn wait_until_unblocked(&self) {
        let is_clear = |count: &mut usize| *count == 0;
        drop(wait_until(
            &self.blocked_launches,
            &self.unblocked,
            is_clear,
        ));
    }

    /// Runs `wait`, in which a launch waits for room in its queue.
    pub fn block_launch<T>(&self, wait: impl FnOnce() -> T) -> T {
        *lock(&self.blocked_launches) += 1;
        let result = wait();
        *lock(&self.blocked_launches) -= 1;
        self.unblocked.notify_all();
        result
    }

    pub fn null_stream(self: &Arc<Self>) -> Arc<Stream> {
        self.null_stream
            .get_or_init(|| Stream::start(self, Kind::Null, None))
            .clone()
    }

    pub fn synchronize(&self) -> Result {
        capture::forbid_in(self)?;
        let (tails, closed) = self.tails(|_| true);
        tails.iter().for_each(Point::synchronize);
        closed.mark_awaited();
        Ok(())
    }

    pub fn add_stream(&self, stream: Arc<Stream>) {
        lock(&self.streams).running.push(stream);
    }

    pub fn remove_stream(&self, stream: &Stream, end: &Clock) {
        let mut streams = lock(&self.streams);
        streams.running.retain(|other| other.id != stream.id);
        streams.closed.entry(stream.kind).or_default().join(end);
    }

    /// The ends of the running streams of the `wanted` kinds, and the clock of the closed ones.
    pub fn tails(&self, wanted: impl Fn(Kind) -> bool) -> (Vec<Point>, Clock) {
        let (streams, mut closed) = (lock(&self.streams), Clock::default());
        for (_, clock) in streams.closed.iter().filter(|(kind, _)| wanted(**kind)) {
            closed.join(clock);
        }
        let running = streams.running.iter().filter(|stream| wanted(stream.kind));
        (running.map(Stream::tail).collect(), closed)
    }
}

pub extern "C" fn cuDevicePrimaryCtxRetain(out: Ptr<Handle>, device: i32) -> Status {
    answer(out, || device::checked(device).map(primary_handle))
}

pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call(|| device::checked(device).map(drop))
}

pub extern "C" fn cuCtxCreate_v2(out: Ptr<Handle>, _flags: u32, device: i32) -> Status {
    answer(out, || {
        let context = create(device::checked(device)?, false);
        cuCtxPushCurrent_v2(context);
        Ok(context)
    })
}

pub extern "C" fn cuCtxCreate_v3(
    out: Ptr<Handle>,
    _affinity: usize,
    _count: i32,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(out, flags, device)
}

pub extern "C" fn cuCtxCreate_v4(
    out: Ptr<Handle>,
    _parameters: usize,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(out, flags, device)
}

pub extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    call(|| {
        if let Some(stream) = CONTEXTS.remove(context).null_stream.get() {
            stream.close();
        }
        if CURRENT.get() == context {
            pop();
        }
        Ok(())
    })
}

pub extern "C" fn cuCtxGetCurrent(out: Ptr<Handle>) -> Status {
    answer(out, || Ok(CURRENT.get()))
}

pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    call(|| {
        if context != 0 {
            CONTEXTS.get(context);
        }
        CURRENT.set(context);
        Ok(())
    })
}

pub extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call(|| {
        CONTEXTS.get(context);
        PUSHED.with(|pushed| pushed.borrow_mut().push(CURRENT.replace(context)));
        Ok(())
    })
}

fn pop() -> Handle {
    CURRENT.replace(PUSHED.with(|pushed| pushed.borrow_mut().pop().unwrap_or(0)))
}

pub extern "C" fn cuCtxPopCurrent_v2(out: Ptr<Handle>) -> Status {
    answer(out, || current().map(|_| pop()))
}

pub extern "C" fn cuCtxGetDevice(out: Ptr<i32>) -> Status {
    answer(out, || Ok(current()?.device))
}

pub extern "C" fn cuCtxSynchronize() -> Status {
    call(|| current()?.synchronize())
}

pub extern "C" fn cuCtxGetStreamPriorityRange(least: Ptr<i32>, greatest: Ptr<i32>) -> Status {
    least.set(0);
    answer(greatest, || current().map(|_| -5))
}
