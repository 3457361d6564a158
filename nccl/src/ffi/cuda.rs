//! The driver objects that this crate keeps for itself.
//!
//! They bypass cudarc's, which would switch on its event tracking for the user's context and
//! swallow the errors that it parks there.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use crate::types::error::{Error, Origin, Result};

pub(crate) type DriverResult<T> = std::result::Result<T, DriverError>;

/// The number of GPUs that this process can see, which is at least one.
///
/// # Errors
/// [`Error::NoDriver`] or [`Error::NoGpu`]. Unlike cudarc it never panics, so a program can use it
/// to probe.
pub fn device_count() -> Result<usize> {
    let _driver = load_driver()?;
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Err(Error::NoGpu),
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Err(Error::NoDriver {
            reason: "libcuda.so is the toolkit's stub".into(),
        }),
        Err(error) => Err(Origin::new("starting the CUDA driver").cuda(error)),
    }
}

/// Tries the names that cudarc would, since it panics when none loads.
fn load_driver() -> Result<ManuallyDrop<libloading::Library>> {
    // SAFETY: the driver's initialisers have no preconditions.
    let open = |name: &str| unsafe { libloading::Library::new(name) };
    let driver = open("libcuda.so")
        .or_else(|_| open("libcuda.so.1"))
        .map_err(|error| {
            let reason = std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string);
            Error::NoDriver { reason }
        })?;
    Ok(ManuallyDrop::new(driver))
}

/// For what cudarc binds only with some versions of CUDA. The driver is never unloaded.
///
/// # Safety
/// `F` is the function's type.
pub(super) unsafe fn driver_function<F: Copy>(name: &str) -> Option<F> {
    let driver = load_driver().ok()?;
    // SAFETY: the caller vouches for the type.
    Some(*unsafe { driver.get(name) }.ok()?)
}

/// The default stream of GPU `ordinal`, whose buffers may be dropped on any thread.
///
/// cudarc frees on the default stream of whichever context is current, and binds the right one only
/// while it tracks events. It does that while the context counts another stream, so this one counts
/// one for good.
pub(crate) fn default_stream(ordinal: usize) -> DriverResult<Arc<CudaStream>> {
    let stream = CudaContext::new(ordinal)?.default_stream();
    // Unlike `new_stream`, this does not wait for the whole device.
    let counted = ManuallyDrop::new(stream.fork()?);
    // SAFETY: nothing uses or drops `counted` again.
    unsafe { result::stream::destroy(counted.cu_stream()) }?;
    Ok(stream)
}

/// Makes a free that cudarc queues next on `stream`, from this thread, follow that stream's work.
pub(crate) fn prepare_free(stream: &CudaStream) -> DriverResult<()> {
    bind(stream.context())?;
    if !StreamRef::of(stream).is_per_thread() {
        return Ok(());
    }
    // The work may be on another thread's stream. The default stream waits for them all.
    let default = StreamRef(std::ptr::null_mut(), PhantomData);
    StreamRef::of(stream).follow(default, &Event::new()?)
}

/// Makes `context` current, leaving alone any error that cudarc has parked on it.
#[inline]
pub(crate) fn bind(context: &CudaContext) -> DriverResult<()> {
    if result::ctx::get_current()? == Some(context.cu_ctx()) {
        return Ok(());
    }
    // SAFETY: the context lives as long as its `CudaContext`.
    unsafe { result::ctx::set_current(context.cu_ctx()) }
}

/// Runs `work` such that its driver calls cannot invalidate a graph capture on any thread.
pub(crate) fn beside_captures<T>(work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
    let _relaxed = RelaxedCaptureMode::new()?;
    work()
}

/// While it exists, this thread is as in [`beside_captures`].
pub(crate) struct RelaxedCaptureMode {
    before: CUstreamCaptureMode,
    on_this_thread: PhantomData<*const ()>,
}

impl RelaxedCaptureMode {
    pub(crate) fn new() -> DriverResult<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid mode to read and write.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
        Ok(Self {
            before: mode,
            on_this_thread: PhantomData,
        })
    }
}

impl Drop for RelaxedCaptureMode {
    fn drop(&mut self) {
        // SAFETY: that is a valid mode to read and write.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.before) };
    }
}

/// A range of device memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

/// Tells the streams of one context apart, even those that share the per-thread handle.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(usize, Option<ThreadId>);

impl StreamId {
    #[inline(always)]
    pub(crate) fn address(self) -> usize {
        self.0
    }
}

/// A stream handle that is valid for `'a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamRef<'a>(sys::CUstream, PhantomData<&'a ()>);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for StreamRef<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for StreamRef<'_> {}

impl<'a> StreamRef<'a> {
    const PER_THREAD: usize = 2;

    pub(crate) fn of(stream: &'a CudaStream) -> Self {
        Self(stream.cu_stream(), PhantomData)
    }

    /// # Safety
    /// `raw` is a stream for as long as the value is used.
    pub(crate) unsafe fn from_raw(raw: sys::CUstream) -> Self {
        Self(raw, PhantomData)
    }

    pub(crate) fn raw(self) -> sys::CUstream {
        self.0
    }

    /// Whether the handle means a different stream on each thread.
    pub(crate) fn is_per_thread(self) -> bool {
        self.0.addr() == Self::PER_THREAD
    }

    /// Whether it is the null handle, or the legacy one that means the same.
    pub(crate) fn is_default(self) -> bool {
        self.0.addr() < Self::PER_THREAD
    }

    /// The stream that the handle means on this thread.
    pub(crate) fn id(self) -> StreamId {
        thread_local!(static THREAD: ThreadId = thread::current().id());
        let thread = self.is_per_thread().then(|| THREAD.with(|id| *id));
        StreamId(self.0.addr(), thread)
    }

    /// Blocks while another thread waits for room in this stream's queue.
    pub(crate) fn is_idle(self) -> DriverResult<bool> {
        // SAFETY: the handle is valid for `'a`.
        beside_captures(|| is_ready(unsafe { sys::cuStreamQuery(self.0) }.result()))
    }

    pub(crate) fn synchronize(self) -> DriverResult<()> {
        // SAFETY: the handle is valid for `'a`.
        beside_captures(|| unsafe { result::stream::synchronize(self.0) })
    }

    #[inline]
    pub(crate) fn is_capturing(self) -> DriverResult<bool> {
        // SAFETY: the handle is valid for `'a`.
        let status = unsafe { result::stream::is_capturing(self.0) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes this stream's later work wait for what `earlier` holds now.
    pub(crate) fn follow(self, earlier: StreamRef<'_>, through: &Event) -> DriverResult<()> {
        if self == earlier {
            return Ok(());
        }
        through.get().record(earlier)?;
        self.wait(through.get())
    }

    pub(crate) fn wait(self, event: EventRef<'_>) -> DriverResult<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are alive.
        unsafe { result::stream::wait_event(self.0, event.0, flags) }
    }
}

/// A stream of the context that was current when it was made, which must outlive it.
#[derive(Debug)]
pub(crate) struct PrivateStream(StreamRef<'static>);

impl PrivateStream {
    pub(crate) fn new() -> DriverResult<Self> {
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Self(StreamRef(raw, PhantomData)))
    }

    pub(crate) fn get(&self) -> StreamRef<'_> {
        self.0
    }
}

impl Drop for PrivateStream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream, and the driver lets its queued work finish.
        let _ = unsafe { result::stream::destroy(self.0.raw()) };
    }
}

fn is_ready(query: DriverResult<()>) -> DriverResult<bool> {
    match query {
        Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        other => other.map(|()| true),
    }
}

/// An event handle that is valid for `'a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EventRef<'a>(sys::CUevent, PhantomData<&'a ()>);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for EventRef<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for EventRef<'_> {}

impl EventRef<'_> {
    /// # Safety
    /// `raw` is an event for as long as the value is used.
    pub(crate) unsafe fn from_raw(raw: sys::CUevent) -> Self {
        Self(raw, PhantomData)
    }

    pub(crate) fn id(self) -> usize {
        self.0.addr()
    }

    pub(super) fn raw(self) -> sys::CUevent {
        self.0
    }

    /// Both are timed. It is negative if `start` fired later, and `NOT_READY` until both have.
    pub(crate) fn nanoseconds_since(self, start: EventRef<'_>) -> DriverResult<i64> {
        // SAFETY: both handles are alive.
        let milliseconds = beside_captures(|| unsafe { result::event::elapsed(start.0, self.0) })?;
        Ok((f64::from(milliseconds) * 1e6).round() as i64)
    }

    pub(crate) fn record(self, stream: StreamRef<'_>) -> DriverResult<()> {
        // SAFETY: both handles are alive.
        unsafe { result::event::record(self.0, stream.0) }
    }

    pub(crate) fn has_fired(self) -> DriverResult<bool> {
        // SAFETY: the handle is alive.
        is_ready(unsafe { result::event::query(self.0) })
    }
}

/// An event of the context that was current when it was made, which must outlive it.
#[derive(Debug)]
pub(crate) struct Event(EventRef<'static>);

impl Event {
    /// Blocks while any thread waits for room in a queue of this context.
    pub(crate) fn new() -> DriverResult<Self> {
        Self::with_flags(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub(crate) fn timed() -> DriverResult<Self> {
        Self::with_flags(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(flags: sys::CUevent_flags) -> DriverResult<Self> {
        result::event::create(flags).map(|raw| Self(EventRef(raw, PhantomData)))
    }

    pub(crate) fn get(&self) -> EventRef<'_> {
        self.0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event, and the driver keeps a pending one until it fires.
        let _ = unsafe { result::event::destroy(self.0.0) };
    }
}

/// One of several events that were made together, and that last until none is held. They share one
/// reference count, since a count for each would cost a cache miss whenever another thread had it.
#[derive(Clone)]
pub(crate) struct SharedEvent {
    event: EventRef<'static>,
    _all: Arc<Vec<Event>>,
}

impl SharedEvent {
    pub(crate) fn several(
        count: usize,
        make: fn() -> DriverResult<Event>,
    ) -> DriverResult<impl Iterator<Item = Self>> {
        let all: Arc<Vec<_>> = Arc::new((0..count).map(|_| make()).collect::<DriverResult<_>>()?);
        Ok((0..count).map(move |index| Self {
            event: all[index].0,
            _all: Arc::clone(&all),
        }))
    }

    pub(crate) fn get(&self) -> EventRef<'_> {
        self.event
    }
}
