//! A rank's messages to itself, on an NCCL that gets them wrong.

use std::cell::RefCell;

use nccl_sys::{cudaStream_t, ncclComm_t};
use smallvec::SmallVec;

use crate::ffi::cuda::{DriverResult, Event, Span, StreamRef};
use crate::ffi::memory::copy;

/// A send or a receive.
pub(super) struct End {
    pub comm: ncclComm_t,
    pub stream: cudaStream_t,
    pub buffer: Span,
    pub is_send: bool,
}

/// The ends in a group whose other end has yet to come, the oldest first.
#[derive(Default)]
pub(crate) struct OwnMessages(RefCell<SmallVec<[End; 1]>>);

impl OwnMessages {
    /// Copies the message if this is its second end.
    ///
    /// # Safety
    /// The stream may use the buffer, and both last as long as this value. The communicator's context
    /// is current, and `fence` is its event, which nobody else is using.
    pub(super) unsafe fn add(&self, end: End, fence: &Event) -> DriverResult<()> {
        let mut waiting = self.0.borrow_mut();
        let matches = |other: &End| other.comm == end.comm && other.is_send != end.is_send;
        let Some(index) = waiting.iter().position(matches) else {
            waiting.push(end);
            return Ok(());
        };
        let (send, recv) = match waiting.remove(index) {
            first if first.is_send => (first, end),
            first => (end, first),
        };
        // SAFETY: the callers vouched for both streams.
        let [from, to] =
            [&send, &recv].map(|end| unsafe { StreamRef::from_raw(end.stream.cast()) });
        to.follow(from, fence)?;
        let bytes = send.buffer.bytes.min(recv.buffer.bytes);
        // SAFETY: both buffers hold so much, and the sender's stream waits on either side.
        unsafe {
            copy(
                Span {
                    bytes,
                    ..recv.buffer
                },
                send.buffer.address,
                to,
            )
        }?;
        from.follow(to, fence)
    }
}
