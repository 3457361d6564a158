//! The fused all-reduce, residual and norm, as an op of candle's.

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Tensor};
use nccl::Comm;

use crate::collective::labelled;
use crate::storage::{Lent, Outcome, failed, handle, output, with_number};

/// An op has one result, so this stacks the norm and the new residual along a first dimension.
#[track_caller]
pub(crate) fn all_reduce_add_rms_norm(
    comm: &Comm,
    [x, residual, weight]: [Tensor; 3],
    eps: f32,
) -> Result<Tensor> {
    let (comm, len) = (handle(&x, comm), x.elem_count());
    let outcome = with_number!(x.dtype(), T => {
        // The call works in place, and candle's tensors do not change, so it is given copies.
        let mut both = output::<T>(&comm, 2 * len).map_err(failed)?;
        let (mut first, mut second) = both.split_at_mut(len);
        for (input, copy) in [(&x, &mut first), (&residual, &mut second)] {
            let lent = Lent::<T>::new(input, &comm)?;
            comm.stream().memcpy_dtod(&lent.view()?, copy).map_err(failed)?;
        }
        let lent = Lent::<T>::new(&weight, &comm)?;
        let weight = lent.view()?;
        labelled(&comm, format_args!("shape {:?}", x.dims()))
            .all_reduce_add_rms_norm(&mut first, &mut second, &weight, eps)
            .map_err(failed)?;
        Outcome::beside(&x, &comm, both, [&[2], x.dims()].concat().into())?
    });
    x.apply_op3(&residual, &weight, Op(outcome))
}

/// It makes a backward pass fail, which would otherwise skip the inputs.
struct Op(Outcome);

impl CustomOp3 for Op {
    fn name(&self) -> &'static str {
        "all_reduce_add_rms_norm"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.0.on_cpu()
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.0.on_gpu()
    }
}
