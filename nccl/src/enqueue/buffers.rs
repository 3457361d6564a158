//! Ordering a launch with the other uses of its buffers.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop};
use smallvec::SmallVec;

use super::check::bind;
use super::failure::wait_for_streams;
use crate::feature::entry::StreamBatch;
use crate::ffi::cuda::{DriverResult, EventRef, Span, StreamRef};
use crate::os::mutex::lock;
use crate::state::target::StreamTarget;
use crate::supervise::locking;
use crate::types::buffer::{INLINE_BUFFERS, Memory, Operand};
use crate::types::error::{Error, Result};

/// A lone call must not allocate.
pub(super) type PerBuffer<T> = SmallVec<[T; INLINE_BUFFERS]>;

/// A launch's hold on its buffers. However the launch ends, what it queued comes before the buffers'
/// later uses and their frees. Until the release, the watchdog knows that a thread is launching.
pub(super) struct BufferGuard<'l, 'g> {
    /// Their handles are locked.
    pub batches: &'l [StreamBatch<'g>],
    uses: PerBuffer<BufferUse<'g>>,
    is_released: bool,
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

impl<'l, 'g> BufferGuard<'l, 'g> {
    #[inline(always)]
    pub(super) fn new(batches: &'l [StreamBatch<'g>], is_on_helper: bool) -> Self {
        let has_deadline = batches.iter().all(|batch| batch.target.has_deadline);
        for batch in batches {
            let sequence = batch.sequence.get().unwrap_or_default();
            (batch.state().progress)
                .launch
                .enter(sequence, is_on_helper, has_deadline);
        }
        Self {
            batches,
            uses: Default::default(),
            is_released: false,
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

    /// Releases every buffer even if one fails. After an error, only waiting for the streams makes it
    /// safe to give them back.
    #[inline(always)]
    pub(super) fn release(&mut self) -> Result<(), Box<Error>> {
        let mut outcome = Ok(());
        for buffer in &*self.uses {
            outcome = outcome.and(self.release_use(buffer, self.batches[0].name));
        }
        (self.batches.iter()).for_each(|batch| batch.state().progress.launch.leave());
        self.is_released = true;
        outcome
    }

    #[inline(always)]
    fn release_use(
        &self,
        buffer: &BufferUse<'_>,
        operation: &'static str,
    ) -> Result<(), Box<Error>> {
        let (target, stream) = (buffer.target, buffer.stream);
        let failed = |error| Box::new(target.state.origin(operation).cuda(error));
        bind(self.batches, target).map_err(failed)?;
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
        let _lock = locking::with_deadline(&target.state, operation, false, || {
            EventLock::try_new(event)
        })?;
        (stream.wait(event).and_then(|()| event.record(stream))).map_err(failed)
    }
}

impl Drop for BufferGuard<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Only a panic gets here unreleased, and then nobody else will wait.
        if !self.is_released && self.release().is_err() {
            wait_for_streams(self.batches);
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
