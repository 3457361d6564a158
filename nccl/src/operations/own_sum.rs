//! An all-reduce in which this crate adds, takes a norm, or both.

use super::call::Call;
use super::launch_args::{LaunchArgs, part_of};
use super::validator::Validator;
use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::local_kernels::{LocalKernels, Rows};
use crate::ffi::memory::copy;
use crate::ffi::nccl::{Status, call};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, VECTOR_BYTES};
use crate::types::reduction::ReduceOp;

/// The ordered path takes a buffer in chunks of this size, and needs scratch memory for two.
const CHUNK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub row_len: u32,
    pub eps: f32,
}

/// Its call's buffers are the input unless that is the output, then the output. With a norm they
/// are `x`, the residual and the weight.
#[derive(Clone, Copy)]
pub(super) struct OwnSum {
    /// A peer kernel's capacity holds the call.
    pub path: AllReducePath,
    pub bytes: usize,
    /// `Sum` or `Avg`.
    pub op: ReduceOp,
    pub norm: Option<Norm>,
}

impl OwnSum {
    /// Tells the launch what this needs of it. Unless it is inlined, every all-reduce copies its call.
    #[inline(always)]
    pub(super) fn prepare<E>(self, validator: Validator<'_>, call: &mut Call<'_, E>) -> Result<()> {
        let comm = validator.comm;
        call.has_peer_kernel = self.path.is_peer_kernel();
        if call.has_peer_kernel || self.bytes == 0 {
            return Ok(());
        }
        (comm.kernels.load_local(&comm.context)).map_err(|error| validator.origin().cuda(error))?;
        call.rounds = self.last_round() + 1;
        if self.path == AllReducePath::Ordered {
            call.is_compound = true;
            call.scratch_bytes = 2 * comm.size * self.part_bytes(0, comm.size);
        }
        Ok(())
    }

    fn last_round(self) -> usize {
        match self.path {
            AllReducePath::Ordered => 1 + 2 * self.bytes.div_ceil(CHUNK_BYTES),
            _ => 1,
        }
    }

    fn chunk_bytes(self, chunk: usize) -> usize {
        (self.bytes - chunk * CHUNK_BYTES).min(CHUNK_BYTES)
    }

    /// Each rank's share of a chunk. The last ones may end in junk, which is never copied out.
    fn part_bytes(self, chunk: usize, ranks: usize) -> usize {
        (self.chunk_bytes(chunk).div_ceil(ranks)).next_multiple_of(VECTOR_BYTES)
    }

    fn divisor(self, args: &LaunchArgs) -> usize {
        match self.op {
            ReduceOp::Avg => args.size,
            _ => 1,
        }
    }

    fn rows(self, args: &LaunchArgs) -> Rows {
        let count = self.bytes / args.data_type.size();
        match self.norm {
            None => Rows {
                x: args.output,
                rows: 1,
                row_len: count as u32,
                ..Rows::default()
            },
            Some(Norm { row_len, eps }) => Rows {
                x: args.output,
                residual: args.buffers[1].address,
                weight: args.buffers[2].address,
                rows: count as u64 / u64::from(row_len),
                row_len,
                eps,
            },
        }
    }

    /// # Safety
    /// The call was [prepared](Self::prepare). The input and output in `args` hold `bytes`, and so
    /// does the residual, in whole rows of the weight's length.
    pub(super) unsafe fn enqueue(self, args: &LaunchArgs) -> Result<Status> {
        let failed = |error| args.caller.origin.cuda(error);
        let mut status = Status::Done;
        if self.path.is_peer_kernel() {
            let peer = args.kernels.peer.get().expect("the path was set up");
            let (how, rows) = ((self.path, args.data_type), self.rows(args));
            // SAFETY: the caller vouches for the buffers, and the path for their size. The launch has
            // ordered the stream, and the communicator is not released while its handle is locked.
            unsafe { peer.all_reduce(how, args.input, rows, self.divisor(args), stream(args)) }
                .map_err(failed)?;
            return Ok(status);
        } else if self.path == AllReducePath::Ordered {
            // SAFETY: the caller vouches for the buffers and the scratch memory.
            status = unsafe { self.add_in_order(args) }?;
        } else if args.round == 0 {
            let (x, data_type) = (args.output(0), args.data_type.raw());
            let (count, op) = (self.bytes / args.data_type.size(), self.op.raw());
            // SAFETY: only a norm comes here, whose `x` is both input and output.
            status = unsafe {
                call!(
                    args.caller,
                    ncclAllReduce(x, x, count, data_type, op, args.comm, args.stream)
                )
            }?;
        }
        if self.norm.is_some() && args.round == self.last_round() {
            // SAFETY: the caller vouches for the buffers.
            unsafe { local(args).add_rms_norm(args.data_type, &self.rows(args), stream(args)) }
                .map_err(failed)?;
        }
        Ok(status)
    }

    /// Each chunk takes two rounds: its parts go to their owners, whose sums then go to all. NCCL sees
    /// only the scratch memory, so the buffers' kinds do not matter. Round 0 is left out, since NCCL
    /// would pair the user's messages in the same group with ours.
    ///
    /// # Safety
    /// As [`enqueue`](Self::enqueue).
    unsafe fn add_in_order(self, args: &LaunchArgs) -> Result<Status> {
        let Some(step) = args.round.checked_sub(1) else {
            return Ok(Status::Done);
        };
        let failed = |error| args.caller.origin.cuda(error);
        let (chunk, ours, stream) = (step / 2, args.scratch.address, stream(args));
        let received = ours + args.scratch.bytes as u64 / 2;
        let copy_chunk = |chunk, address, from| -> DriverResult<()> {
            let bytes = self.chunk_bytes(chunk);
            // SAFETY: the chunk lies in its buffer, and fits half of the scratch memory.
            unsafe { copy(Span { address, bytes }, from, stream) }
        };
        let start = |chunk| (chunk * CHUNK_BYTES) as u64;
        if step % 2 == 0 && chunk > 0 {
            copy_chunk(chunk - 1, args.output + start(chunk - 1), ours).map_err(failed)?;
        }
        if args.round == self.last_round() {
            return Ok(Status::Done);
        }

        let bytes = self.part_bytes(chunk, args.size);
        let count = bytes / args.data_type.size();
        if step % 2 == 0 {
            copy_chunk(chunk, ours, args.input + start(chunk)).map_err(failed)?;
            let args = args.at(ours, received);
            for peer in 0..args.size {
                // SAFETY: each half of the scratch memory has a part for each rank.
                unsafe {
                    args.send(part_of(peer, count), peer)?;
                    args.recv(part_of(peer, count), peer)?;
                }
            }
            return Ok(Status::Done);
        }
        let address = ours + (args.rank * bytes) as u64;
        let (own, parts, data_type) = (
            Span { address, bytes },
            (received, args.size),
            args.data_type,
        );
        // SAFETY: each half of the scratch memory has a part for each rank, of whole vectors.
        unsafe {
            (local(args).sum(data_type, parts, self.divisor(args), own, stream)).map_err(failed)?;
            let (own, all, data_type) = (address as _, ours as _, data_type.raw());
            call!(
                args.caller,
                ncclAllGather(own, all, count, data_type, args.comm, args.stream)
            )
        }
    }
}

fn stream<'a>(args: &'a LaunchArgs) -> StreamRef<'a> {
    // SAFETY: the stream is valid while `args` is.
    unsafe { StreamRef::from_raw(args.stream.cast()) }
}

fn local<'a>(args: &LaunchArgs<'a>) -> &'a LocalKernels {
    args.kernels.local.get().expect("`prepare` loaded them")
}
