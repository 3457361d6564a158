//! NCCL's calls as candle's ops, with their gradients.

use std::fmt::Display;
use std::panic::Location;
use std::sync::Arc;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Error, Layout, Result, Shape, Tensor, bail};
use nccl::cudarc::driver::{CudaView, CudaViewMut};
use nccl::{Comm, ReduceOp};

use crate::checkpoint::Shard;
use crate::order::Age;
use crate::shared_rows::SharedRowsCheck;
use crate::storage::{Lent, Number, Outcome, failed, handle, output, with_number};

/// A handle with `label` behind the one that the program gave `comm`.
pub(crate) fn labelled(comm: &Comm, label: impl Display) -> Comm {
    match comm.label() {
        Some(own) => comm.labelled(format_args!("{own}, {label}")),
        None => comm.labelled(label),
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Call {
    AllReduce(ReduceOp),
    /// Adds a first dimension, with an entry for each rank.
    AllGather,
    /// Removes that dimension.
    ReduceScatter(ReduceOp),
    /// Sends entry `r` of the first dimension to rank `r`, and puts what that rank sent in its place.
    AllToAll,
    Broadcast(usize),
    /// Gives an empty tensor.
    Send(usize),
    /// Takes only the shape and type of its input.
    Recv(usize),
    Copy,
}

/// What the backward pass does with the result's gradient.
pub(crate) enum Gradient {
    Call(Call),
    /// Passes it on.
    Same,
    /// Passes on this rank's entry of the first dimension.
    OwnPart,
    /// Sums it over the ranks that have the same shard.
    Shared(Shard),
    /// Passes it on, if no two ranks have the same weight.
    Unshared(Arc<SharedRowsCheck>),
    None,
}

impl Call {
    /// The gradient for the sum of all ranks' losses.
    pub(crate) fn gradient(self) -> Gradient {
        match self {
            Self::AllReduce(ReduceOp::Sum | ReduceOp::Avg) | Self::AllToAll => Gradient::Call(self),
            Self::AllGather => Gradient::Call(Self::ReduceScatter(ReduceOp::Sum)),
            Self::ReduceScatter(ReduceOp::Sum | ReduceOp::Avg) => Gradient::Call(Self::AllGather),
            _ => Gradient::None,
        }
    }

    #[track_caller]
    pub(crate) fn apply(self, comm: &Comm, x: &Tensor) -> Result<Tensor> {
        self.apply_with(self.gradient(), comm, x)
    }

    #[track_caller]
    pub(crate) fn apply_aged(self, age: Age, comm: &Comm, x: &Tensor) -> Result<Tensor> {
        let label = format_args!("shape {:?}{age}", x.dims());
        self.apply_as(label, self.gradient(), comm, x)
    }

    #[track_caller]
    pub(crate) fn apply_with(self, gradient: Gradient, comm: &Comm, x: &Tensor) -> Result<Tensor> {
        self.apply_as(format_args!("shape {:?}", x.dims()), gradient, comm, x)
    }

    /// The ranks must agree on `label`.
    #[track_caller]
    pub(crate) fn apply_as(
        self,
        label: impl Display,
        gradient: Gradient,
        comm: &Comm,
        x: &Tensor,
    ) -> Result<Tensor> {
        let (x, own) = (x.contiguous()?, handle(x, comm));
        let shape = self.shape(x.shape(), comm.size());
        let outcome = with_number!(x.dtype(), T => {
            let lent = Lent::<T>::new(&x, &own)?;
            let src = lent.view()?;
            let mut dst = output(&own, shape.elem_count()).map_err(failed)?;
            self.run(&labelled(&own, label), &src, &mut dst.as_view_mut())?;
            Outcome::beside(&x, &own, dst, shape)?
        });
        self.having_given(outcome, gradient, comm, &x)
    }

    /// As if this call on `x`, which is contiguous, had given `outcome`.
    #[track_caller]
    pub(crate) fn having_given(
        self,
        outcome: Outcome,
        gradient: Gradient,
        comm: &Comm,
        x: &Tensor,
    ) -> Result<Tensor> {
        x.apply_op1(Op {
            call: self,
            gradient,
            comm: comm.called_from(Location::caller()),
            outcome,
        })
    }

    fn shape(self, input: &Shape, ranks: usize) -> Shape {
        match self {
            Self::AllGather => [&[ranks], input.dims()].concat().into(),
            Self::ReduceScatter(_) => input.dims()[1..].into(),
            Self::Send(_) => 0.into(),
            _ => input.clone(),
        }
    }

    #[track_caller]
    fn run<T: Number>(
        self,
        comm: &Comm,
        src: &CudaView<'_, T>,
        dst: &mut CudaViewMut<'_, T>,
    ) -> Result<()> {
        match self {
            Self::AllReduce(op) => comm.all_reduce(src, dst, op),
            Self::AllGather => comm.all_gather(src, dst),
            Self::ReduceScatter(op) => comm.reduce_scatter(src, dst, op),
            Self::AllToAll => comm.all_to_all(src, dst),
            Self::Broadcast(root) => comm.broadcast_into(Some(src), dst, root),
            Self::Send(peer) => comm.send(src, peer),
            Self::Recv(peer) => comm.recv(dst, peer),
            Self::Copy => comm.stream().memcpy_dtod(src, dst).map_err(Into::into),
        }
        .map_err(failed)
    }
}

struct Op {
    call: Call,
    gradient: Gradient,
    /// Its calls give the line of the forward call.
    comm: Comm,
    outcome: Outcome,
}

impl Op {
    fn call_back(&self, call: Call, gradient: &Tensor) -> Result<Tensor> {
        let label = format_args!("gradient of shape {:?}", gradient.dims());
        call.apply_as(label, call.gradient(), &self.comm, gradient)
    }
}

impl CustomOp1 for Op {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.outcome.on_cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.outcome.on_gpu()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let gradient = match self.gradient {
            Gradient::Call(call) => self.call_back(call, gradient)?,
            Gradient::Same => gradient.clone(),
            Gradient::OwnPart => gradient.get(self.comm.rank())?,
            // With a place for each shard, no rank needs to know which others have its own.
            Gradient::Shared(Shard { index, count, .. }) => {
                let all = (gradient.unsqueeze(0)?).pad_with_zeros(0, index, count - 1 - index)?;
                (self.call_back(Call::AllReduce(ReduceOp::Sum), &all)?).get(index)?
            }
            Gradient::Unshared(ref check) => {
                check.run(&labelled(&self.comm, "comparing weights"))?;
                gradient.clone()
            }
            Gradient::None => bail!(
                "only an all-gather, an all-to-all, and an all-reduce or reduce-scatter with `Sum` \
                 or `Avg`, have a gradient. `detach` the input of other calls"
            ),
        };
        match self.call {
            Call::ReduceScatter(ReduceOp::Avg) => gradient / self.comm.size() as f64,
            _ => Ok::<_, Error>(gradient),
        }
        .map(Some)
    }
}
