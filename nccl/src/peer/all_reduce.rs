//! The one-shot and two-shot all-reduce of `kernels/peer.cu`, which write straight into the other ranks' memory.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;

use super::inboxes::Inboxes;
use super::local::{Rows, of_type};
use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::module::{Kernel, Module, parameter};
use crate::types::element::DataType;
use crate::types::paths::{AllReducePath, THREADS, VECTOR_BYTES};

static MODULE: Module<4> = Module::new(
    concat!(include_str!("kernels/peer.ptx"), "\0"),
    [
        c"nccl_rs_all_reduce_f32",
        c"nccl_rs_all_reduce_f16",
        c"nccl_rs_all_reduce_bf16",
        c"nccl_rs_delay",
    ],
);

// As in peer.cu.
pub(super) const MOST_RANKS: usize = 8;
const MOST_BLOCKS: usize = 32;
const WARP: usize = 32;

/// An inbox's slots. The kernel's counters come after them.
const SLOTS_BYTES: usize = 32 << 20;

/// A whole number of the driver's pages.
pub(super) const INBOX_BYTES: usize = SLOTS_BYTES + (2 << 20);

#[repr(C)]
struct Call {
    out: Rows,
    input: u64,
    inboxes: u64,
    counters: u64,
    host: u64,
    inbox_bytes: u32,
    slots: u32,
    rank: u32,
    ranks: u32,
    divisor: u32,
    is_two_shot: u32,
}

/// For each sender in each half. A slot is twice the size of its vector.
fn slots(ranks: usize) -> usize {
    SLOTS_BYTES / (2 * ranks * 2 * VECTOR_BYTES) / (2 * WARP) * (2 * WARP)
}

/// The most bytes that a call on this path can have.
pub(super) fn capacity(path: AllReducePath, ranks: usize) -> usize {
    let one_shot = slots(ranks) * VECTOR_BYTES;
    match path {
        AllReducePath::OneShot => one_shot,
        _ => one_shot / 2 * ranks,
    }
}

/// The kernels are loaded once for each GPU.
pub(super) fn load(context: &Arc<CudaContext>) -> DriverResult<[Kernel; 4]> {
    MODULE.load(context)
}

/// One rank's share of the kernel.
pub(super) struct AllReduceKernel {
    kernels: [Kernel; 4],
    pub inboxes: Inboxes,
    blocks: usize,
}

impl AllReduceKernel {
    /// # Safety
    /// There are 2 to [`MOST_RANKS`] zeroed inboxes of at least [`INBOX_BYTES`], which only these
    /// ranks' kernels use.
    pub(super) unsafe fn new(kernels: [Kernel; 4], inboxes: Inboxes, blocks: usize) -> Self {
        let blocks = blocks.clamp(1, MOST_BLOCKS);
        Self {
            kernels,
            inboxes,
            blocks,
        }
    }

    /// # Safety
    /// The stream may write the rows of `out`, and read as much at `input`. They are not empty, and
    /// fit the path's [`capacity`] when each is rounded up to whole vectors. The stream follows this
    /// value's earlier calls, its context is current, and this is not released.
    #[inline]
    pub(super) unsafe fn launch(
        &self,
        (path, data_type): (AllReducePath, DataType),
        input: u64,
        out: Rows,
        divisor: usize,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (blocks, threads) = if out.weight == 0 {
            // Small blocks spread a small call over more of the GPU's paths to memory.
            let vectors = (out.row_len as usize * data_type.size()).div_ceil(VECTOR_BYTES);
            let threads = vectors.div_ceil(self.blocks).next_multiple_of(2 * WARP);
            (vectors.div_ceil(threads), threads.min(THREADS))
        } else {
            (self.blocks.min(out.rows as usize), THREADS)
        };
        let Inboxes {
            address,
            bytes,
            rank,
            ranks,
            words,
            ..
        } = self.inboxes;
        let call = Call {
            out,
            input,
            inboxes: address,
            counters: address + (rank * bytes + SLOTS_BYTES) as u64,
            host: words.as_ptr().addr() as u64,
            inbox_bytes: bytes as u32,
            slots: slots(ranks) as u32,
            rank: rank as u32,
            ranks: ranks as u32,
            divisor: divisor as u32,
            is_two_shot: (path == AllReducePath::TwoShot).into(),
        };
        let kernel = of_type(&self.kernels, data_type);
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe { kernel.launch((blocks, 1), threads, &mut [parameter(&call)], stream) }
    }

    /// Holds `stream` up. Its context is current.
    pub(super) fn delay(&self, duration: Duration, stream: StreamRef<'_>) -> DriverResult<()> {
        let nanoseconds = duration.as_nanos() as u64;
        // SAFETY: that is the kernel's parameter, and it touches no memory.
        unsafe { self.kernels[3].launch((1, 1), 1, &mut [parameter(&nanoseconds)], stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::layout::assert_layout;

    #[test]
    fn the_argument_is_the_kernels() {
        let source = concat!(
            include_str!("kernels/arithmetic.cuh"),
            include_str!("kernels/peer.cu")
        );
        assert_layout! { source, Rows { x, residual, weight, rows, row_len, eps } }
        assert_layout! { source, Call { out, input, inboxes, counters, host, inbox_bytes, slots, rank, ranks, divisor, is_two_shot } }
    }
}
