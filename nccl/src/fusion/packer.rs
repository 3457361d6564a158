//! The pack kernel and the scratch memory that it fills.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::module::{Kernel, Module, parameter};
use crate::ffi::queue;
use crate::scratch::stream_memory;

static MODULE: Module<1> = Module::new(concat!(include_str!("pack.ptx"), "\0"), [c"nccl_rs_pack"]);

/// Of each packed buffer, so that the kernel can move whole vectors.
pub(super) const ALIGNMENT: usize = 16;

pub(super) const SCRATCH_BYTES: usize = 16 << 20;

// As in pack.cu.
const TABLE_ROWS: usize = 320;
const THREADS: usize = 256;
const TILE: usize = 16 << 10;

#[repr(C)]
struct Table {
    address: [u64; TABLE_ROWS],
    end: [u32; TABLE_ROWS],
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Pack = 0,
    Unpack = 1,
}

pub(super) struct Packer {
    kernel: Kernel,
    scratch: u64,
}

impl Packer {
    /// `context` is current. The scratch memory is there for `stream`'s later work, until `free`.
    pub(super) fn new(context: &Arc<CudaContext>, stream: StreamRef<'_>) -> DriverResult<Self> {
        let [kernel] = MODULE.load(context)?;
        let scratch = stream_memory::allocate(SCRATCH_BYTES, stream)?;
        Ok(Self { kernel, scratch })
    }

    pub(super) fn scratch(&self) -> u64 {
        self.scratch
    }

    /// In the order of a stream, since `cuMemFree` would wait for any stuck kernel on the GPU.
    ///
    /// # Safety
    /// `stream` follows the scratch memory's last use, its context is current, and there will be
    /// no other use.
    pub(super) unsafe fn free(&self, stream: StreamRef<'_>) -> DriverResult<()> {
        // SAFETY: this value owns the allocation, and the caller vouches for the rest.
        unsafe { stream_memory::free(self.scratch, stream) }
    }

    /// # Safety
    /// The buffers are the stream's to write, and so is the scratch memory. None is empty, and
    /// together they fit it when aligned.
    pub(super) unsafe fn copy(
        &self,
        direction: Direction,
        buffers: &[Span],
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (mut packed, direction) = (self.scratch, direction as u32);
        for buffers in buffers.chunks(TABLE_ROWS) {
            let mut table = Table {
                address: [0; TABLE_ROWS],
                end: [0; TABLE_ROWS],
            };
            let (mut next, mut largest) = (0, 0);
            for (row, &Span { address, bytes }) in buffers.iter().enumerate() {
                (table.address[row], table.end[row]) = (address, (next + bytes) as u32);
                (next, largest) = (
                    (next + bytes).next_multiple_of(ALIGNMENT),
                    bytes.max(largest),
                );
            }
            let grid = (largest.div_ceil(TILE), buffers.len());
            let parameters = &mut [parameter(&table), parameter(&packed), parameter(&direction)];
            // For the table.
            queue::take(1);
            // SAFETY: these are the kernel's parameters. It touches only the buffers, and the
            // scratch memory that they fit.
            unsafe { self.kernel.launch(grid, THREADS, parameters, stream) }?;
            packed += next as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_argument_is_the_kernels() {
        crate::ffi::layout::assert_layout! { include_str!("pack.cu"), Table { address, end } }
    }
}
