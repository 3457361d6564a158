//! The arguments of an operation's NCCL calls.

use std::ffi::c_void;
use std::ops::Range;

use nccl_sys::{cudaStream_t, ncclComm_t, ncclRedOp_t, ncclScalarResidence_t};

use super::own_messages::{End, OwnMessages};
use crate::ffi::cuda::{Event, Span, StreamRef};
use crate::ffi::nccl::{Caller, Status, call, int};
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::reduction::{Operator, ReduceOp};
use crate::workarounds::{Fault, Workarounds};

/// A rank, and the elements of a buffer that are for it or from it.
pub(crate) type Part = (usize, Range<usize>);

/// As [`call!`], with the communicator and the stream of a [`LaunchArgs`] as the last arguments.
macro_rules! launch {
    ($args:expr, $function:ident($($argument:expr),*)) => {
        $crate::ffi::nccl::call!($args.caller, $function($($argument,)* $args.comm, $args.stream))
    };
    ($args:expr, ?$function:ident($($argument:expr),*)) => {
        $crate::ffi::nccl::call!($args.caller, ?$function($($argument,)* $args.comm, $args.stream))
    };
}
pub(crate) use launch;

/// Only `enqueue` makes one.
///
/// While it exists its handles are alive and locked, their context is current, and `stream` is their GPU's.
/// The buffers stay valid until `stream` has finished the operation.
pub struct LaunchArgs<'b> {
    pub(crate) caller: Caller,
    pub(crate) comm: ncclComm_t,
    /// For the messages of ordered sums. It may be null.
    pub(crate) second_comm: ncclComm_t,
    pub(crate) stream: cudaStream_t,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) data_type: DataType,
    /// The input's address. With only one buffer, both addresses are that one's.
    pub(crate) input: u64,
    pub(crate) output: u64,
    /// All of them, for a call that has more than two.
    pub(crate) buffers: &'b [Span],
    pub(crate) scratch: Span,
    /// From 0.
    pub(crate) round: usize,
    pub(crate) workarounds: Workarounds,
    /// Those of the whole group.
    pub(crate) own_messages: &'b OwnMessages,
    /// For ordering two of the communicator's streams.
    pub(crate) fence: &'b Event,
}

impl LaunchArgs<'_> {
    /// The address of the input's element `index`.
    #[inline]
    pub(crate) fn input(&self, index: usize) -> *const c_void {
        (self.input + (index * self.data_type.size()) as u64) as _
    }

    /// The address of the output's element `index`.
    #[inline]
    pub(crate) fn output(&self, index: usize) -> *mut c_void {
        (self.output + (index * self.data_type.size()) as u64) as _
    }

    #[inline]
    pub(crate) fn stream_ref(&self) -> StreamRef<'_> {
        // SAFETY: the stream is valid while this value exists.
        unsafe { StreamRef::from_raw(self.stream.cast()) }
    }

    /// The same call on other addresses.
    #[inline]
    pub(crate) fn at(&self, input: u64, output: u64) -> Self {
        Self {
            input,
            output,
            ..*self
        }
    }

    /// As [`at`](Self::at), for messages that must not be paired with the program's. It needs a second communicator.
    pub(crate) fn apart_at(&self, input: u64, output: u64) -> Self {
        Self {
            comm: self.second_comm,
            ..self.at(input, output)
        }
    }

    /// Sends parts of the input and receives parts of the output, each with its peer.
    ///
    /// # Safety
    /// The parts lie in their buffers, and the peers are ranks. For more than one, a group is open.
    pub(crate) unsafe fn exchange(
        &self,
        sent: impl IntoIterator<Item = Part>,
        received: impl IntoIterator<Item = Part>,
    ) -> Result<Status> {
        let sends = (sent.into_iter())
            .map(|(peer, part)| (peer, self.input(part.start) as u64, part.len(), true));
        let receives = (received.into_iter())
            .map(|(peer, part)| (peer, self.output(part.start) as u64, part.len(), false));
        let (data_type, mut status) = (self.data_type.raw_for_moving(), Status::Done);
        for (peer, address, count, is_send) in sends.chain(receives) {
            // SAFETY: the caller vouches for the part. The launch holds its buffer, the stream and the
            // lock until its group has ended.
            unsafe {
                if peer == self.rank && self.workarounds.has(Fault::MessagesToSelf) {
                    let (comm, stream, bytes) =
                        (self.comm, self.stream, count * self.data_type.size());
                    let end = End {
                        comm,
                        stream,
                        buffer: Span { address, bytes },
                        is_send,
                    };
                    (self.own_messages.add(end, self.fence))
                        .map_err(|error| self.caller.origin.cuda(error))?;
                } else if is_send {
                    status = launch!(self, ncclSend(address as _, count, data_type, int(peer)))?;
                } else {
                    status = launch!(self, ncclRecv(address as _, count, data_type, int(peer)))?;
                }
            }
        }
        Ok(status)
    }

    /// Each rank's part of a buffer of equal parts.
    pub(crate) fn parts(&self, count: usize) -> impl Iterator<Item = Part> + use<> {
        (0..self.size).map(move |rank| (rank, part_of(rank, count)))
    }

    /// All of a buffer.
    pub(super) fn whole(&self, buffer: usize, peer: usize) -> [Part; 1] {
        [(peer, 0..self.buffers[buffer].bytes / self.data_type.size())]
    }

    /// Reduces `count` elements from `src` to `dst`, by calling `reduce` with those three and NCCL's
    /// handle for `operator`.
    ///
    /// NCCL copies a custom operator as it queues a call, so the handle can end here and no user
    /// ever holds a stale one. Such a call is compound.
    #[inline(always)]
    pub(crate) fn reduce(
        &self,
        (src, dst, count): (*const c_void, *mut c_void, usize),
        operator: Operator,
        reduce: impl Fn(*const c_void, *mut c_void, usize, ncclRedOp_t) -> Result<Status>,
    ) -> Result<Status> {
        let (mut factor, data_type) = match operator {
            Operator::Plain(op) => {
                // That is the same on one rank, where NCCL's scaling has faults.
                let is_sum = op == ReduceOp::Avg && self.size == 1;
                return reduce(
                    src,
                    dst,
                    count,
                    if is_sum { ReduceOp::Sum } else { op }.raw(),
                );
            }
            Operator::PreMulSum { factor, data_type } => {
                (u64::from_ne_bytes(factor), data_type.raw())
            }
        };
        let mut op = ncclRedOp_t::ncclSum;
        let on_host = ncclScalarResidence_t::ncclScalarHostImmediate;
        let factor = (&raw mut factor).cast();
        // SAFETY: `factor` starts with one aligned element, which NCCL copies now.
        unsafe {
            call!(
                self.caller,
                ncclRedOpCreatePreMulSum(&mut op, factor, data_type, on_host, self.comm)
            )
        }?;
        // One rank's blocks share a multiple of 16 KiB evenly, and one block takes anything less.
        let (size, splits) = (
            self.data_type.size(),
            self.workarounds.has(Fault::ScalingOnOneRank),
        );
        let first = if splits {
            (count * size) & !((16 << 10) - 1)
        } else {
            0
        };
        let outcome = [(0, first / size), (first, count - first / size)]
            .into_iter()
            .filter(|&(_, count)| count > 0)
            .try_fold(Status::Done, |_, (start, count)| {
                reduce(
                    src.wrapping_byte_add(start),
                    dst.wrapping_byte_add(start),
                    count,
                    op,
                )
            });
        // SAFETY: the last call that uses `op` has returned.
        let destroyed = unsafe { call!(self.caller, ncclRedOpDestroy(op, self.comm)) };
        outcome.and_then(|status| destroyed.and(Ok(status)))
    }
}

/// The range of `rank`'s part in a buffer of equal parts.
pub(super) fn part_of(rank: usize, count: usize) -> Range<usize> {
    rank * count..(rank + 1) * count
}
