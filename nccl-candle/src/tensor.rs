//! The methods that tensors gain.

use candle_core::shape::Dim;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use nccl::{Comm, ReduceOp};

use crate::collective::{Call, Gradient};
use crate::norm;
use crate::order::Age;

/// Collectives and messages on tensors of any layout. Each returns a new tensor.
///
/// All ranks pass the same shape and type, or a wait gives [`nccl::Error::Mismatch`]. A gradient is
/// that of the sum of all ranks' losses, so every rank must run the backward pass.
///
/// A tensor has no name, so pass [`comm.labelled(name)`](Comm::labelled) to tell apart two of one
/// shape. Without a label, the ranks must have made such tensors in the same order, or a wait gives a
/// mismatch. That holds for any input of a reduction, and for a `Var` in a gather or broadcast.
///
/// # Errors
/// Each method returns those of the [`Comm`] method of its name, in `candle_core::Error::Cuda`, from
/// which `downcast_ref` gives the [`nccl::Error`].
pub trait TensorExt {
    /// Combines the ranks' tensors element by element. `Sum` and `Avg` have a gradient.
    #[track_caller]
    fn all_reduce(&self, comm: &Comm, op: ReduceOp) -> Result<Tensor>;

    /// Concatenates the ranks' tensors along `dim`, in rank order. It has a gradient.
    #[track_caller]
    fn all_gather(&self, comm: &Comm, dim: impl Dim) -> Result<Tensor>;

    /// Combines the ranks' tensors, and returns this rank's equal part along `dim`. `Sum` and `Avg`
    /// have a gradient.
    #[track_caller]
    fn reduce_scatter(&self, comm: &Comm, dim: impl Dim, op: ReduceOp) -> Result<Tensor>;

    /// Cuts the tensor into equal parts along `split`, sends part `r` to rank `r`, and concatenates
    /// the parts that arrive along `concat`, in rank order. It has a gradient.
    ///
    /// The two dimensions may be the same. If they differ, a tensor that the ranks divided along
    /// `concat`, such as the tokens, becomes divided along `split`, such as the heads.
    #[track_caller]
    fn all_to_all(&self, comm: &Comm, split: impl Dim, concat: impl Dim) -> Result<Tensor>;

    /// Returns `root`'s tensor. The others give only their shape and type.
    #[track_caller]
    fn broadcast_from(&self, comm: &Comm, root: usize) -> Result<Tensor>;

    /// Sends this tensor to `peer`, which calls [`recv`].
    #[track_caller]
    fn send(&self, comm: &Comm, peer: usize) -> Result<()>;

    /// Adds the sum of the ranks' tensors to `residual`, and returns the RMSNorm of that along the
    /// last dimension, and then that itself. It has no gradient.
    #[track_caller]
    fn all_reduce_add_rms_norm(
        &self,
        comm: &Comm,
        residual: &Tensor,
        weight: &Tensor,
        eps: f32,
    ) -> Result<(Tensor, Tensor)>;
}

/// Returns what `peer` [sends](TensorExt::send), which must have this shape and type.
///
/// # Errors
/// Those of [`Comm::recv`].
#[track_caller]
pub fn recv(
    comm: &Comm,
    peer: usize,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    Call::Recv(peer).apply(comm, &Tensor::zeros(shape, dtype, device)?)
}

#[track_caller]
pub(crate) fn all_gather(
    x: &Tensor,
    comm: &Comm,
    dim: impl Dim,
    gradient: Gradient,
) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "all_gather")?;
    let age = Age::of_variable(comm, x);
    let label = format_args!("shape {:?} along {dim}{age}", x.dims());
    concatenate(&Call::AllGather.apply_as(label, gradient, comm, x)?, dim)
}

/// Cuts `x` along `dim` into a part for each rank, and stacks those along a new first dimension.
fn stack_parts(operation: &str, x: &Tensor, dim: usize, ranks: usize) -> Result<Tensor> {
    let mut dims = x.dims().to_vec();
    if !dims[dim].is_multiple_of(ranks) {
        bail!(
            "{operation}: dimension {dim} of {dims:?} has no equal part for each of {ranks} ranks. Pad it"
        )
    }
    dims[dim] /= ranks;
    dims.insert(dim, ranks);
    let mut order = Vec::from_iter(0..dims.len());
    order[..=dim].rotate_right(1);
    x.reshape(dims)?.permute(order)
}

/// Undoes [`stack_parts`].
fn concatenate(parts: &Tensor, dim: usize) -> Result<Tensor> {
    let mut order = Vec::from_iter(0..parts.rank());
    order[..=dim].rotate_left(1);
    parts.permute(order)?.flatten(dim, dim + 1)
}

impl TensorExt for Tensor {
    fn all_reduce(&self, comm: &Comm, op: ReduceOp) -> Result<Tensor> {
        Call::AllReduce(op).apply_aged(Age::of(comm, self), comm, self)
    }

    fn all_gather(&self, comm: &Comm, dim: impl Dim) -> Result<Tensor> {
        all_gather(self, comm, dim, Call::AllGather.gradient())
    }

    fn reduce_scatter(&self, comm: &Comm, dim: impl Dim, op: ReduceOp) -> Result<Tensor> {
        let dim = dim.to_index(self.shape(), "reduce_scatter")?;
        let parts = stack_parts("reduce_scatter", self, dim, comm.size())?;
        let call = Call::ReduceScatter(op);
        let age = Age::of(comm, self);
        let label = format_args!("shape {:?} along {dim}{age}", self.dims());
        call.apply_as(label, call.gradient(), comm, &parts)
    }

    fn all_to_all(&self, comm: &Comm, split: impl Dim, concat: impl Dim) -> Result<Tensor> {
        let split = split.to_index(self.shape(), "all_to_all")?;
        let concat = concat.to_index(self.shape(), "all_to_all")?;
        let parts = stack_parts("all_to_all", self, split, comm.size())?;
        let label = format_args!("shape {:?} from {split} to {concat}", self.dims());
        let call = Call::AllToAll;
        concatenate(
            &call.apply_as(label, call.gradient(), comm, &parts)?,
            concat,
        )
    }

    fn broadcast_from(&self, comm: &Comm, root: usize) -> Result<Tensor> {
        Call::Broadcast(root).apply_aged(Age::of_variable(comm, self), comm, self)
    }

    fn send(&self, comm: &Comm, peer: usize) -> Result<()> {
        Call::Send(peer).apply(comm, self).map(drop)
    }

    fn all_reduce_add_rms_norm(
        &self,
        comm: &Comm,
        residual: &Tensor,
        weight: &Tensor,
        eps: f32,
    ) -> Result<(Tensor, Tensor)> {
        let dims = self.dims();
        if residual.dims() != dims || weight.rank() != 1 || dims.last() != weight.dims().last() {
            bail!(
                "all_reduce_add_rms_norm: for a tensor of {dims:?}, `residual` needs that shape and \
                 `weight` its last dimension, but they are {:?} and {:?}",
                residual.dims(),
                weight.dims()
            )
        }
        if !(residual.device().same_device(self.device())
            && weight.device().same_device(self.device()))
        {
            bail!(
                "all_reduce_add_rms_norm: its tensors are on different devices. Move them with `to_device`"
            )
        }
        let inputs = [
            self.contiguous()?,
            residual.contiguous()?,
            weight.contiguous()?,
        ];
        let both = norm::all_reduce_add_rms_norm(comm, inputs, eps)?;
        Ok((both.get(0)?, both.get(1)?))
    }
}
