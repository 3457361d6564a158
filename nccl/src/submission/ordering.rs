//! Ordering a launch with the other uses of its buffers and its stream.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use once_cell::sync::OnceCell;

use super::lane::Lane;
use super::lock;
use crate::ffi::cuda::{DriverResult, Event, PrivateStream, StreamRef};
use crate::values::buffer::{Memory, Operand};
use crate::values::error::Result;

/// What a communicator needs to tie two streams together.
#[derive(Default)]
pub(super) struct Fences {
    event: OnceCell<Mutex<Event>>,
    private: OnceCell<PrivateStream>,
}

impl Fences {
    pub(super) fn order(&self, earlier: StreamRef<'_>, later: StreamRef<'_>) -> DriverResult<()> {
        let event = self
            .event
            .get_or_try_init(|| Event::new().map(Mutex::new))?;
        later.follow(earlier, &lock(event))
    }

    /// The stream to hand to NCCL. The per-thread handle will not do: a nonblocking communicator
    /// launches from a thread of its own, where it names another stream.
    #[inline]
    pub(super) fn launch_stream<'a>(
        &'a self,
        visible: StreamRef<'a>,
    ) -> DriverResult<StreamRef<'a>> {
        if visible.is_per_thread() {
            return Ok(self.private.get_or_try_init(PrivateStream::new)?.get());
        }
        Ok(visible)
    }
}

/// A buffer's claim on the lane's stream. cudarc orders later uses and the free behind the event
/// that its guard records when dropped, so this must last until the kernel is in the stream.
pub(super) struct Hold<'h> {
    pub address: u64,
    guard: Option<SyncOnDrop<'h>>,
    reads: bool,
    tracked: bool,
    /// The buffer's own stream, if cudarc does not order it with the lane's.
    fenced: Option<&'h CudaStream>,
}

impl<'h> Hold<'h> {
    /// `home` is room for the buffer's stream, which the guard cannot borrow from the buffer.
    #[inline]
    pub(super) fn acquire(
        operand: &'h mut Operand<'_>,
        home: &'h mut Option<Arc<CudaStream>>,
        lane: &'h Lane,
    ) -> DriverResult<Self> {
        let (mut stream, mut fenced, mut tracked) = (&*lane.stream, None, false);
        if let Some(own) = operand.stream() {
            let context = own.context();
            tracked = context.is_managing_stream_synchronization();
            let is_same_stream = StreamRef::of(own) == lane.visible();
            let is_same_context =
                lane.foreign.is_none() && Arc::ptr_eq(context, lane.stream.context());
            // With tracking disabled, order between streams is what the user promised cudarc.
            let needs_fence =
                !is_same_stream && context.is_event_tracking() && !(is_same_context && tracked);
            if needs_fence || !is_same_context {
                stream = home.insert(Arc::clone(own));
                fenced = needs_fence.then_some(stream);
                context.check_err()?;
            }
        }
        let (address, guard, reads) = match &mut operand.memory {
            Memory::Raw(address) => (*address, None, false),
            Memory::Read(view) => {
                let (address, guard) = (*view).device_ptr(stream);
                (address, Some(guard), true)
            }
            Memory::Write(view) => {
                let (address, guard) = view.device_ptr_mut(stream);
                (address, Some(guard), false)
            }
        };
        if tracked {
            stream.context().check_err()?;
        }
        if let Some(own) = fenced {
            lane.shared
                .fences
                .order(StreamRef::of(own), lane.visible())?;
        }
        Ok(Self {
            address,
            guard,
            reads,
            tracked,
            fenced,
        })
    }

    #[inline]
    pub(super) fn release(self, lane: &Lane, spans_streams: bool) -> DriverResult<()> {
        if let Some(own) = self.fenced {
            lane.shared
                .fences
                .order(lane.visible(), StreamRef::of(own))?;
        }
        let Some(SyncOnDrop::Record(Some((event, stream)))) = self.guard else {
            return Ok(());
        };
        if !self.tracked {
            return Ok(());
        }
        if self.reads || spans_streams {
            // cudarc keeps one event for a buffer's readers and one for its writers, so ours must
            // stand for earlier readers, and for this group's calls on its other parts.
            stream.wait(event)?;
        }
        drop(self.guard);
        stream.context().check_err()
    }
}

/// Holds more buffers than a call has room for, while `work` launches on their addresses. The lane
/// has been admitted.
pub(crate) fn holding(
    lane: &Lane,
    operation: &'static str,
    operands: &mut [Operand<'_>],
    work: impl FnOnce(&[u64]) -> Result<()>,
) -> Result<()> {
    let failed = |error| lane.shared.origin(operation).cuda(error);
    let mut homes = vec![None; operands.len()];
    let mut holds = Vec::with_capacity(operands.len());
    for (operand, home) in operands.iter_mut().zip(&mut homes) {
        holds.push(Hold::acquire(operand, home, lane).map_err(failed)?);
    }
    let outcome = work(&holds.iter().map(|hold| hold.address).collect::<Vec<_>>());
    // After a failure too, since part of the work may be in the stream.
    let released = holds
        .into_iter()
        .try_for_each(|hold| hold.release(lane, false));
    outcome.and(released.map_err(failed))
}

/// Where a buffer lies, without counting as a use of it.
pub(crate) fn address_of(operand: &Operand<'_>) -> u64 {
    let (address, guard) = match (&operand.memory, operand.stream()) {
        (Memory::Read(view), Some(stream)) => view.device_ptr(stream),
        (Memory::Write(view), Some(stream)) => view.device_ptr(stream),
        (Memory::Raw(address), _) => return *address,
        (_, None) => unreachable!("a view has a stream"),
    };
    std::mem::forget(guard);
    address
}
