//! An all-reduce as a candle custom op.

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaDType;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Error, Layout, Result, Shape, bail};
use nccl::{Comm, Element, ReduceOp};

/// Sums a contiguous tensor over the ranks. Collective.
pub struct AllReduce<'a>(pub &'a Comm);

impl AllReduce<'_> {
    fn sum<T: Element + CudaDType>(&self, x: &CudaStorage, layout: &Layout) -> Result<CudaStorage> {
        // A tensor may be a window on a larger storage.
        let Some((start, end)) = layout.contiguous_offsets() else {
            bail!("all-reduce needs a contiguous tensor: call `contiguous()` first")
        };
        let src = x.as_cuda_slice::<T>()?.slice(start..end);
        let mut dst = x.device.alloc_zeros::<T>(end - start)?;
        // On candle's stream, the call is in order with candle's kernels.
        let comm = self.0.on(&x.device.cuda_stream());
        comm.all_reduce(&src, &mut dst, ReduceOp::Sum)
            .map_err(Error::wrap)?;
        Ok(CudaStorage::wrap_cuda_slice(dst, x.device.clone()))
    }
}

impl CustomOp1 for AllReduce<'_> {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("all-reduce needs a tensor on a CUDA device")
    }

    fn cuda_fwd(&self, x: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let sum = match x.dtype() {
            DType::F32 => self.sum::<f32>(x, layout),
            DType::F16 => self.sum::<half::f16>(x, layout),
            DType::BF16 => self.sum::<half::bf16>(x, layout),
            other => bail!("all-reduce takes f32, f16 or bf16, not {other:?}"),
        };
        Ok((sum?, layout.shape().clone()))
    }
}
