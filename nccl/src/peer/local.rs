//! The kernels of `kernels/local.cu`: the sum and the norm of data that NCCL has moved.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::module::{Kernel, Module, parameter};
use crate::operations::launch_args::LaunchArgs;
use crate::operations::own_kernels::{Norm, OwnSum};
use crate::types::element::DataType;
use crate::types::paths::{THREADS, VECTOR_BYTES};

static MODULE: Module<6> = Module::new(
    concat!(include_str!("kernels/local.ptx"), "\0"),
    [
        c"nccl_rs_sum_f32",
        c"nccl_rs_sum_f16",
        c"nccl_rs_sum_bf16",
        c"nccl_rs_norm_f32",
        c"nccl_rs_norm_f16",
        c"nccl_rs_norm_bf16",
    ],
);

/// The kernels count a row's elements in 32 bits.
pub(super) const LONGEST_ROW: usize = 1 << 30;

/// A kernel's output, as in `arithmetic.cuh`. Without a norm it is one row, and `weight` is 0.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Rows {
    pub x: u64,
    pub residual: u64,
    pub weight: u64,
    pub rows: u64,
    pub row_len: u32,
    pub eps: f32,
}

impl Rows {
    /// The output of `sum` in `args`.
    #[inline]
    pub(super) fn of(sum: OwnSum, args: &LaunchArgs) -> Self {
        let (x, count) = (args.output, sum.bytes / args.data_type.size());
        match sum.norm {
            None => Self {
                x,
                rows: 1,
                row_len: count as u32,
                ..Self::default()
            },
            Some(Norm { row_len, eps }) => Self {
                x,
                residual: args.buffers[1].address,
                weight: args.buffers[2].address,
                rows: count as u64 / u64::from(row_len),
                row_len,
                eps,
            },
        }
    }
}

/// Picks `data_type`'s kernel out of three.
pub(super) fn of_type(kernels: &[Kernel], data_type: DataType) -> Kernel {
    kernels[data_type
        .kernel_index()
        .expect("the path was chosen by type")]
}

pub(super) struct LocalKernels([Kernel; 6]);

impl LocalKernels {
    pub(super) fn load(context: &Arc<CudaContext>) -> DriverResult<Self> {
        MODULE.load(context).map(Self)
    }

    /// Adds `ranks` consecutive parts in order, and divides by `divisor`.
    ///
    /// # Safety
    /// The stream may write `out`, which is whole aligned vectors, and read `ranks` times as much at
    /// `parts`. Its context is current.
    pub(super) unsafe fn sum(
        &self,
        data_type: DataType,
        (parts, ranks): (u64, usize),
        divisor: usize,
        out: Span,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let vectors = out.bytes / VECTOR_BYTES;
        let numbers = [vectors, ranks, divisor].map(|number| number as u32);
        let [a, b, c] = numbers.each_ref().map(parameter);
        let parameters = &mut [parameter(&parts), parameter(&out.address), a, b, c];
        let grid = (vectors.div_ceil(THREADS), 1);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { of_type(&self.0, data_type).launch(grid, THREADS, parameters, stream) }
    }

    /// # Safety
    /// The stream may write the rows of `x` and `residual`, of which there are some, and read one row
    /// of `weight`. Its context is current.
    pub(super) unsafe fn add_rms_norm(
        &self,
        data_type: DataType,
        out: &Rows,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (grid, parameters) = ((out.rows.min(1 << 16) as usize, 1), &mut [parameter(out)]);
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe { of_type(&self.0[3..], data_type).launch(grid, THREADS, parameters, stream) }
    }
}
