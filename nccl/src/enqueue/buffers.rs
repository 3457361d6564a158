//! Ordering a launch with the other uses of its buffers.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop};

use super::entry::{Entry, List, Storage, StreamBatch};
use super::profiling::Timer;
use crate::ffi::cuda::{self, DriverResult, EventRef, Span, StreamRef};
use crate::ffi::memory::{Temporary, copy};
use crate::os::mutex::lock;
use crate::state::messages::Expected;
use crate::state::target::StreamTarget;
use crate::supervise::locking;
use crate::types::buffer::{Memory, Operand};
use crate::types::error::{Error, Result};

/// A launch's hold on its buffers and streams. However the launch ends, what it queued comes before
/// the buffers' later uses and their frees, and has a marker behind it.
pub(super) struct BufferGuard<'g, S: Storage> {
    /// Their handles are locked. Empty once released.
    batches: &'g [StreamBatch<'g>],
    /// Whether any of the calls may have reached its stream.
    pub has_launched: bool,
    /// A kernel is on a stand-in stream, for which its own stream could not be made to wait.
    pub is_unordered: bool,
    uses: S::PerBuffer<BufferUse<'g>>,
    staged: S::PerBuffer<Staged<'g>>,
    /// One for each batch, or none.
    timers: S::PerEntry<Option<Timer<'g>>>,
}

/// Plain memory that NCCL is given in place of a buffer.
pub(super) struct Staged<'g> {
    pub target: &'g StreamTarget,
    pub memory: Option<Temporary<'g>>,
    /// For an output: the buffer, and where its data will be in `memory`.
    pub output: Option<(Span, u64)>,
    /// For a checked receive: the header that must be at the start of `memory`.
    pub expected: Option<Expected>,
}

/// A use of a buffer that the order of the call's stream does not cover.
struct BufferUse<'g> {
    target: &'g StreamTarget,
    /// The call's stream, or the buffer's own.
    stream: StreamRef<'g>,
    /// cudarc does not order the two streams, so they wait for each other.
    is_fenced: bool,
    /// cudarc's event for this kind of use, if it is tracking.
    event: Option<EventRef<'g>>,
    shares_event: bool,
}

impl<'g, S: Storage> BufferGuard<'g, S> {
    #[inline(always)]
    pub(super) fn new(batches: &'g [StreamBatch<'g>], is_on_helper: bool) -> Self {
        for batch in batches {
            let sequence = batch.sequence.unwrap_or_default();
            let has_deadline = batches.iter().all(|batch| batch.target.has_deadline);
            (batch.state().progress).enter_launch(sequence, is_on_helper, has_deadline);
        }
        Self {
            batches,
            has_launched: false,
            is_unordered: false,
            uses: Default::default(),
            staged: Default::default(),
            timers: Default::default(),
        }
    }

    /// Makes `target`'s context current. That of a lone batch still is, from its check.
    #[inline(always)]
    pub(super) fn bind(&self, target: &StreamTarget) -> DriverResult<()> {
        match self.batches {
            [_] => Ok(()),
            _ => cuda::bind(&target.state.context),
        }
    }

    /// Makes `target`'s stream wait for the buffer's earlier uses, and returns where it lies.
    ///
    /// # Safety
    /// The buffer stays borrowed until this guard is released.
    #[inline(always)]
    pub(super) unsafe fn acquire(
        &mut self,
        operand: &mut Operand<'_>,
        target: &'g StreamTarget,
    ) -> DriverResult<Span> {
        let bytes = operand.bytes();
        // A capture cannot wait for cudarc's events. Each replay does instead.
        let Some(own) = operand.stream().filter(|_| target.recording.is_none()) else {
            let address = operand.address();
            return Ok(Span { address, bytes });
        };
        let is_tracked = own.context().is_managing_stream_synchronization();
        let (mut is_fenced, mut own_stream) = (false, None);
        if !target.is_on(own) {
            let context = own.context();
            let is_same_context =
                target.raw_stream.is_none() && Arc::ptr_eq(context, target.cudarc_stream.context());
            // With tracking disabled, order between streams is what the user promised cudarc.
            is_fenced = StreamRef::of(own) != target.stream()
                && context.is_event_tracking()
                && !(is_same_context && is_tracked);
            if is_fenced || !is_same_context {
                context.check_err()?;
                own_stream = Some(Arc::clone(own));
            }
        }
        let stream = own_stream.as_ref().unwrap_or(&target.cudarc_stream);
        let (address, record_on_drop) = match &mut operand.memory {
            Memory::Read(view) => view.device_ptr(stream),
            Memory::Write(view) => view.device_ptr_mut(stream),
            Memory::Raw(_) => unreachable!("it has a stream"),
        };
        // cudarc would park an error of the record, so `release` records.
        let event = match *ManuallyDrop::new(record_on_drop) {
            // SAFETY: the buffer owns the event, and stays borrowed.
            SyncOnDrop::Record(Some((event, _))) if is_tracked => unsafe {
                Some(EventRef::from_raw(event.cu_event()))
            },
            _ => None,
        };
        if is_tracked {
            // An error that cudarc had parked made it skip its waits, and is parked again.
            stream.context().check_err()?;
        }
        // SAFETY: the target or the buffer keeps the stream, and both outlive the release.
        let stream = unsafe { StreamRef::from_raw(stream.cu_stream()) };
        if is_fenced {
            target.stream().follow(stream, &target.state.fence)?;
        }
        if is_fenced || event.is_some() {
            self.uses.push(BufferUse {
                target,
                stream,
                is_fenced,
                event,
                shares_event: operand.shares_events,
            });
        }
        Ok(Span { address, bytes })
    }

    /// Comes just before the kernels. The release stops them.
    #[inline(always)]
    pub(super) fn start_timers(&mut self, entries: &[Entry<'_, '_>]) {
        if (S::counted(self.batches).iter()).any(|batch| batch.state().profile.is_some()) {
            for batch in S::counted(self.batches) {
                // If this fails, so does the record.
                let _ = self.bind(batch.target);
                self.timers.push(Timer::start(batch, entries));
            }
        }
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.batches[0].is_capturing
    }

    /// Holds the memory until the release.
    ///
    /// # Safety
    /// This guard acquired the output, if there is one, and the memory holds as much.
    pub(super) unsafe fn hold(&mut self, staged: Staged<'g>) {
        self.staged.push(staged);
    }

    /// Plain memory that lasts until the release.
    pub(super) fn scratch(&mut self, target: &'g StreamTarget, bytes: usize) -> DriverResult<Span> {
        let memory = Temporary::new(bytes, target.stream())?;
        let address = memory.address();
        self.staged.push(Staged {
            target,
            memory: Some(memory),
            output: None,
            expected: None,
        });
        Ok(Span { address, bytes })
    }

    /// Queues the copies from staged outputs to their buffers, once NCCL has launched.
    #[inline(always)]
    pub(super) fn copy_back(&self) -> Result<(), Box<Error>> {
        for staged in &*self.staged {
            let (target, stream) = (staged.target, staged.target.stream());
            let queue = || {
                self.bind(target)?;
                if let Some((expected, memory)) = staged.expected.zip(staged.memory.as_ref()) {
                    // SAFETY: the memory starts with a header, and is freed later in this stream.
                    unsafe { (target.state.messages).check(expected, memory.address(), stream) }?;
                }
                // SAFETY: `hold`'s caller vouched for both.
                (staged.output).map_or(Ok(()), |(to, from)| unsafe { copy(to, from, stream) })
            };
            queue().map_err(|error| target.state.origin(self.batches[0].name).cuda(error))?;
        }
        Ok(())
    }

    /// Takes every step even if one fails. After an error, only waiting for the streams makes it
    /// safe to give the buffers back.
    #[inline(always)]
    pub(super) fn release(&mut self) -> Result<(), Box<Error>> {
        let mut outcome = Ok(());
        for Staged { target, memory, .. } in &mut *self.staged {
            // Freeing goes in the order of the target's stream, where the kernel may not be.
            if self.is_unordered || cuda::bind(&target.state.context).is_err() {
                std::mem::forget(memory.take());
            }
            *memory = None;
        }
        // The markers come first, since a use can make the stream wait for another reader.
        for (index, batch) in S::counted(self.batches).iter().enumerate() {
            if !batch.is_capturing {
                let failed = |error| Box::new(batch.state().origin(batch.name).cuda(error));
                outcome = outcome.and(self.mark(index).map(drop).map_err(failed));
            }
        }
        for buffer in &*self.uses {
            outcome = outcome.and(self.release_use(buffer, self.batches[0].name));
        }
        for batch in S::counted(std::mem::take(&mut self.batches)) {
            batch.state().progress.leave_launch();
        }
        outcome
    }

    #[inline(always)]
    fn mark(&mut self, index: usize) -> DriverResult<u64> {
        let batch = &self.batches[index];
        let (target, sequence) = (batch.target, batch.sequence.filter(|_| self.has_launched));
        let (stream, keep) = (target.stream(), &target.cudarc_stream);
        let mark =
            |event: Option<&_>| (target.state.progress).mark_launch(stream, keep, sequence, event);
        self.bind(target)?;
        match self.timers.get_mut(index).and_then(Option::take) {
            None => mark(None),
            Some(timer) if self.has_launched => timer.stop(stream, mark),
            Some(timer) => {
                timer.cancel();
                mark(None)
            }
        }
    }

    #[inline(always)]
    fn release_use(
        &self,
        buffer: &BufferUse<'_>,
        operation: &'static str,
    ) -> Result<(), Box<Error>> {
        let (target, stream) = (buffer.target, buffer.stream);
        let failed = |error| Box::new(target.state.origin(operation).cuda(error));
        self.bind(target).map_err(failed)?;
        if buffer.is_fenced {
            (stream.follow(target.stream(), &target.state.fence)).map_err(failed)?;
        }
        let Some(event) = buffer.event else {
            return Ok(());
        };
        if !buffer.shares_event {
            return event.record(stream).map_err(failed);
        }
        // An allocation has one event for all readers and one for all writers. This record replaces
        // any that was made since the acquire, so it must stand for that too.
        let _lock = locking::with_deadline(&target.state, operation, || EventLock::try_new(event))?;
        (stream.wait(event).and_then(|()| event.record(stream))).map_err(failed)
    }
}

impl<S: Storage> Drop for BufferGuard<'_, S> {
    fn drop(&mut self) {
        // Only a panic gets here unreleased, and then nobody else will wait.
        if !self.batches.is_empty() && self.release().is_err() {
            for buffer in &*self.uses {
                let _ =
                    (self.bind(buffer.target)).and_then(|()| buffer.target.stream().synchronize());
            }
        }
    }
}

/// Keeps another launch's record from coming between a wait for an event and its record.
struct EventLock(usize);

static LOCKED_EVENTS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

impl EventLock {
    fn try_new(event: EventRef<'_>) -> Option<Self> {
        let mut locked = lock(&LOCKED_EVENTS);
        (!locked.contains(&event.id())).then(|| {
            locked.push(event.id());
            Self(event.id())
        })
    }
}

impl Drop for EventLock {
    fn drop(&mut self) {
        lock(&LOCKED_EVENTS).retain(|&event| event != self.0);
    }
}
