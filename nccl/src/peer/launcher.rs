//! Launching the kernels of `kernels/peer.cu`, which write straight into the other ranks' memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;

use super::inboxes::{COUNTERS_BYTES, Inboxes, MOST_BLOCKS, MOST_RANKS, Peers};
use super::local::{Rows, of_type};
use super::windows::Mapped;
use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::module::{Kernel, Module, parameter};
use crate::types::element::DataType;
use crate::types::paths::{AllReducePath, THREADS, VECTOR_BYTES};

static MODULE: Module<7> = Module::new(
    concat!(include_str!("kernels/peer.ptx"), "\0"),
    [
        c"nccl_rs_all_reduce_f32",
        c"nccl_rs_all_reduce_f16",
        c"nccl_rs_all_reduce_bf16",
        c"nccl_rs_one_shot",
        c"nccl_rs_pipeline",
        c"nccl_rs_direct",
        c"nccl_rs_delay",
    ],
);

pub(super) type Kernels = [Kernel; 7];

pub(crate) const WARP: usize = 32;

// An inbox has the packets, the pipeline's slots, the counters, and a window for the set-up's tests.
const PACKET_BYTES: usize = 16 << 20;
const PIPELINE_BYTES: usize = 32 << 20;
const COUNTERS_START: usize = PACKET_BYTES + PIPELINE_BYTES;
pub(super) const TRIAL_WINDOW: Range<usize> = COUNTERS_START + COUNTERS_BYTES..INBOX_BYTES;

/// A whole number of the driver's pages.
pub(super) const INBOX_BYTES: usize = COUNTERS_START + (2 << 20);

/// For each sender in each block of the pipeline: two halves, for two stages of four slots.
const SLOTS_PER_SENDER: usize = 16;

/// What a warp moves with one instruction.
pub(crate) const STRIPE_BYTES: usize = WARP * VECTOR_BYTES;

/// What a warp loads at once, from all ranks together.
pub(crate) const PIECE_BYTES: usize = 8 * STRIPE_BYTES;

// Even the smallest share of the pipeline's slots holds a piece in each.
const _: () =
    assert!(PIPELINE_BYTES / MOST_BLOCKS >= PIECE_BYTES * SLOTS_PER_SENDER * (MOST_RANKS - 1));

#[repr(C)]
struct Call {
    out: Rows,
    input: u64,
    peers: Peers,
    divisor: u32,
    is_two_shot: u32,
}

#[repr(C)]
struct Parts {
    peers: Peers,
    input: u64,
    output: u64,
    starts: [usize; MOST_RANKS],
    lengths: [usize; MOST_RANKS],
    own_start: usize,
    own_length: usize,
    tiles: usize,
    input_step: usize,
    output_step: usize,
    slots_start: u32,
    block_bytes: u32,
    chunk_bytes: u32,
    data_type: u32,
    divisor: u32,
    shares: u32,
}

/// A call on a buffer that has one part for each rank. Each part is added up on its owner, is shared
/// by its owner with all, or both.
pub(super) struct PartsCall {
    /// In bytes, in rank order.
    pub parts: [Range<usize>; MOST_RANKS],
    /// All parts if the call adds, or else this rank's. Only the direct kernel heeds a step.
    pub input: Mapped,
    /// All parts if the call shares, or else this rank's.
    pub output: Mapped,
    /// The type of the terms, and what their sum is divided by.
    pub adds: Option<(DataType, usize)>,
    pub shares: bool,
}

/// The number of a type in `bytes.cuh`. Any but our floats counts as bytes.
pub(crate) fn type_number(data_type: DataType) -> u32 {
    data_type.kernel_index().unwrap_or(3) as u32
}

/// For so many `slots` for each sender in each half. A slot is twice the size of its vector.
pub(crate) fn packet_bytes(slots: usize, ranks: usize) -> usize {
    2 * ranks * slots * 2 * VECTOR_BYTES
}

fn slots(ranks: usize) -> usize {
    PACKET_BYTES / packet_bytes(2 * WARP, ranks) * (2 * WARP)
}

/// The blocks and threads for so many vectors in packets. Small blocks spread a small call over more of
/// the GPU's paths to memory.
#[inline]
pub(crate) fn grid_for_packets(vectors: usize, most_blocks: usize) -> (usize, usize) {
    let threads = vectors.div_ceil(most_blocks).next_multiple_of(2 * WARP);
    (vectors.div_ceil(threads), threads.min(THREADS))
}

/// For a block of a kernel with flags, which loads so many bytes. A larger block starts later, but has more
/// loads under way.
pub(crate) fn threads_for_pieces(bytes: usize) -> usize {
    THREADS << usize::from(bytes > 32 * PIECE_BYTES)
}

/// The longest chunk up to `most`, in whole stripes, that gives the blocks even shares of a part.
fn even_chunk(part: usize, blocks: usize, most: usize) -> usize {
    let tiles = part.div_ceil(blocks * (most - most % STRIPE_BYTES));
    part.div_ceil(blocks * tiles).next_multiple_of(STRIPE_BYTES)
}

/// The most bytes that an all-reduce on this path can have. A call on parts can have as many in each.
pub(super) fn capacity(path: AllReducePath, ranks: usize) -> usize {
    let one_shot = slots(ranks) * VECTOR_BYTES;
    match path {
        AllReducePath::OneShot => one_shot,
        AllReducePath::TwoShot => one_shot / 2 * ranks,
        _ => usize::MAX,
    }
}

/// The kernels are loaded once for each GPU.
pub(super) fn load(context: &Arc<CudaContext>) -> DriverResult<Kernels> {
    MODULE.load(context)
}

/// One rank's share of the kernels.
pub(super) struct Launcher {
    kernels: Kernels,
    pub inboxes: Inboxes,
    peers: Peers,
    pub blocks: usize,
}

impl Launcher {
    /// # Safety
    /// There are 2 to [`MOST_RANKS`] zeroed inboxes of at least [`INBOX_BYTES`], which only these
    /// ranks' kernels use. All ranks pass the same `blocks`.
    pub(super) unsafe fn new(kernels: Kernels, inboxes: Inboxes, blocks: usize) -> Self {
        Self {
            kernels,
            peers: inboxes.peers(inboxes.own, COUNTERS_START, slots(inboxes.ranks)),
            inboxes,
            blocks: blocks.clamp(1, MOST_BLOCKS),
        }
    }

    /// A one-shot or two-shot all-reduce.
    ///
    /// # Safety
    /// The stream may write the rows of `out`, and read as much at `input`. They are not empty, and
    /// fit the path's [`capacity`] when each is rounded up to whole vectors. The stream follows this
    /// value's earlier calls, its context is current, and this is not released.
    #[inline]
    pub(super) unsafe fn all_reduce(
        &self,
        (path, data_type): (AllReducePath, DataType),
        input: u64,
        out: Rows,
        divisor: usize,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (blocks, threads) = match out.weight {
            0 => grid_for_packets(
                (out.row_len as usize * data_type.size()).div_ceil(VECTOR_BYTES),
                self.blocks,
            ),
            _ => (self.blocks.min(out.rows as usize), THREADS),
        };
        let call = Call {
            out,
            input,
            peers: self.peers,
            divisor: divisor as u32,
            is_two_shot: (path == AllReducePath::TwoShot).into(),
        };
        let kernel = of_type(&self.kernels, data_type);
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe { kernel.launch((blocks, 1), threads, &mut [parameter(&call)], stream) }
    }

    /// # Safety
    /// The stream may read the input and write the output, and not all parts are empty. One-shot takes
    /// equal parts within its [`capacity`], and either adds or shares. For the direct path, each buffer
    /// that holds all parts is mapped. The rest is as for [`all_reduce`](Self::all_reduce).
    pub(super) unsafe fn parts(
        &self,
        path: AllReducePath,
        call: &PartsCall,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (own, ranks) = (&call.parts[self.inboxes.rank], self.inboxes.ranks);
        let lengths = call.parts.each_ref().map(Range::len);
        let longest = lengths.into_iter().fold(0, usize::max);
        let block_bytes = PIPELINE_BYTES / self.blocks / PIECE_BYTES * PIECE_BYTES;
        // With it, each of so many threads' warps has one piece of a sum.
        let chunk_for = |threads| threads / WARP * PIECE_BYTES / ranks.next_power_of_two();
        let with_flags = |kernel, threads, most| {
            let chunk = even_chunk(longest, self.blocks, most);
            let blocks = longest.div_ceil(chunk).min(self.blocks);
            (kernel, (blocks, threads), chunk)
        };
        let (kernel, (blocks, threads), chunk_bytes) = match path {
            AllReducePath::OneShot => {
                let grid = grid_for_packets(longest.div_ceil(VECTOR_BYTES), self.blocks);
                (3, grid, longest)
            }
            AllReducePath::Direct => {
                let threads = threads_for_pieces(longest * ranks / self.blocks);
                with_flags(5, threads, chunk_for(threads))
            }
            _ => {
                // The slots in use must stay in the cache, and two stages send through them in an all-reduce.
                let stages = usize::from(call.adds.is_some()) + usize::from(call.shares);
                let room = block_bytes / (SLOTS_PER_SENDER * (ranks - 1));
                with_flags(4, THREADS + WARP, room.min(2 * chunk_for(THREADS) / stages))
            }
        };
        let (data_type, divisor) = call.adds.unwrap_or((DataType::U8, 1));
        let parts = Parts {
            peers: self.peers,
            input: call.input.address,
            output: call.output.address,
            starts: call.parts.each_ref().map(|part| part.start),
            lengths,
            own_start: own.start,
            own_length: own.len(),
            tiles: longest.div_ceil(blocks * chunk_bytes),
            input_step: call.input.step,
            output_step: call.output.step,
            slots_start: PACKET_BYTES as u32,
            block_bytes: block_bytes as u32,
            chunk_bytes: chunk_bytes as u32,
            data_type: type_number(data_type),
            divisor: divisor as u32,
            shares: call.shares.into(),
        };
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe {
            self.kernels[kernel].launch((blocks, 1), threads, &mut [parameter(&parts)], stream)
        }
    }

    /// Holds `stream` up. Its context is current.
    pub(super) fn delay(&self, duration: Duration, stream: StreamRef<'_>) -> DriverResult<()> {
        let nanoseconds = duration.as_nanos() as u64;
        // SAFETY: that is the kernel's parameter, and it touches no memory.
        unsafe { self.kernels[6].launch((1, 1), 1, &mut [parameter(&nanoseconds)], stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::layout::assert_layout;

    #[test]
    fn the_arguments_are_the_kernels() {
        let source = concat!(
            include_str!("kernels/arithmetic.cuh"),
            include_str!("kernels/peers.cuh"),
            include_str!("kernels/all_reduce.cuh"),
            include_str!("kernels/parts.cuh")
        );
        assert_layout! { source, Rows { x, residual, weight, rows, row_len, eps } }
        assert_layout! { source, Peers { inboxes, counters, host, inbox_bytes, slots, rank, ranks } }
        assert_layout! { source, Call { out, input, peers, divisor, is_two_shot } }
        assert_layout! { source, Parts {
            peers, input, output, starts, lengths, own_start, own_length, tiles, input_step, output_step,
            slots_start, block_bytes, chunk_bytes, data_type, divisor, shares
        } }
    }
}
