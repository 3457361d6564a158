//! Dispatch and combine as candle's ops, each of which is the other's backward.

use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp3, DType, Layout, Result, Shape, Tensor, bail,
};
use nccl::{Comm, ExpertShape};

use crate::collective::Call;
use crate::routing::{Route, Router, router};
use crate::storage::Outcome;

/// The id of no expert.
pub const NO_EXPERT: u32 = u32::MAX;

/// Sends tokens to the ranks that have their experts, as [`nccl::Experts`] does, with gradients.
///
/// One value serves all layers of its shape. Drop it, and the tensors that came from it, at the same point
/// on all ranks.
#[derive(Clone)]
pub struct Experts {
    comm: Comm,
    shape: ExpertShape,
    dtype: DType,
    router: Arc<Mutex<Box<dyn Router>>>,
}

/// The tokens that have come to this rank's experts. Token `t` of rank `s` has row `s * max_tokens + t`.
pub struct Received {
    /// `[ranks * max_tokens, hidden]`. The row of a token that is not for this rank is zeros.
    pub rows: Tensor,
    /// `[ranks * max_tokens, top_k]` of u32. An id is [`NO_EXPERT`] unless that expert is on this rank.
    pub ids: Tensor,
    /// The f32 weight for each id, or else 0.
    pub weights: Tensor,
    transfer: Transfer,
}

/// One dispatch and its combine.
#[derive(Clone)]
struct Transfer {
    experts: Experts,
    route: Arc<Route>,
}

impl Experts {
    /// For rows of f32, f16 or bf16. Collective.
    ///
    /// # Errors
    /// Those of [`Comm::experts`].
    #[track_caller]
    pub fn new(comm: &Comm, shape: ExpertShape, dtype: DType) -> Result<Self> {
        let router = Arc::new(Mutex::new(router(comm, shape, dtype)?));
        Ok(Self {
            comm: comm.clone(),
            shape,
            dtype,
            router,
        })
    }

    /// The ids of this rank's experts.
    pub fn own_experts(&self) -> Range<usize> {
        let count = self.shape.experts / self.comm.size();
        self.comm.rank() * count..(self.comm.rank() + 1) * count
    }

    /// Sends each row of `x` to the ranks of its experts. Collective.
    ///
    /// `x` is `[tokens, hidden]`, with up to `max_tokens`. The u32 `ids` and the `weights` are
    /// `[tokens, top_k]`. `x` and `weights` get the gradient of the sum of all ranks' losses.
    ///
    /// # Errors
    /// If a tensor has another shape, type or device, and those of [`nccl::Experts::dispatch`].
    #[track_caller]
    pub fn dispatch(&self, x: &Tensor, ids: &Tensor, weights: &Tensor) -> Result<Received> {
        let (
            ExpertShape {
                top_k,
                hidden,
                max_tokens,
                ..
            },
            tokens,
        ) = (self.shape, x.dims().first().copied().unwrap_or(0));
        let weights = weights.to_dtype(DType::F32)?.contiguous()?;
        require("x", x, [tokens, hidden], self.dtype, x)?;
        require("ids", ids, [tokens, top_k], DType::U32, x)?;
        require("weights", &weights, [tokens, top_k], DType::F32, x)?;
        let comm = self.comm.called_from(Location::caller());
        let route = Route {
            comm,
            shape: self.shape,
            ids: ids.contiguous()?,
            weights: weights.detach(),
        };
        let (transfer, x) = (
            Transfer {
                experts: self.clone(),
                route: Arc::new(route),
            },
            x.contiguous()?,
        );

        let [rows, ids, all_weights] = transfer.router().dispatch(&transfer.route, &x)?;
        let rows = x.apply_op1(Op(transfer.clone(), rows))?;
        let ids = x.apply_op1_no_bwd(&Op(transfer.clone(), ids))?;
        // Each weight reaches one rank, so this is an all-gather of which that rank keeps it.
        let (padded, call) = (
            weights
                .pad_with_zeros(0, 0, max_tokens - tokens)?
                .contiguous()?,
            Call::AllGather,
        );
        let all_weights = call
            .having_given(all_weights, call.gradient(), &transfer.route.comm, &padded)?
            .flatten(0, 1)?;
        let weights = ids
            .ne(NO_EXPERT)?
            .where_cond(&all_weights, &all_weights.zeros_like()?)?;
        Ok(Received {
            rows: without_junk(&rows, &ids)?,
            ids,
            weights,
            transfer,
        })
    }
}

impl Received {
    /// Adds up each token's results from the ranks that it went to, and gives `[tokens, hidden]`. Collective.
    ///
    /// `y` is laid out as [`rows`](Self::rows), and has the weighted sum of this rank's experts in each.
    ///
    /// # Errors
    /// If `y` has another shape, type or device, and those of [`nccl::Received::combine`].
    pub fn combine(self, y: &Tensor) -> Result<Tensor> {
        let (transfer, rows) = (self.transfer, self.ids.dim(0)?);
        require(
            "y",
            y,
            [rows, transfer.route.shape.hidden],
            transfer.experts.dtype,
            &self.ids,
        )?;
        let y = y.contiguous()?;
        let outcome = transfer.router().combine(&transfer.route, &y)?;
        // With these as inputs, a rank whose experts were idle makes the backward calls too, in the same order.
        self.rows
            .apply_op3(&self.weights, &y, Op(transfer, outcome))
    }
}

fn require(
    name: &str,
    tensor: &Tensor,
    dims: [usize; 2],
    dtype: DType,
    beside: &Tensor,
) -> Result<()> {
    if (tensor.dims(), tensor.dtype()) != (&dims[..], dtype) {
        bail!(
            "the experts need `{name}` as {dims:?} of {dtype:?}, but it is {:?} of {:?}",
            tensor.dims(),
            tensor.dtype()
        )
    }
    if !tensor.device().same_device(beside.device()) {
        bail!("`{name}` is on another device than the tokens. Move it with `to_device`")
    }
    Ok(())
}

/// A NaN in a row that is not for this rank would spoil its experts' gradients.
fn without_junk(rows: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let has_come = ids
        .min_keepdim(1)?
        .ne(NO_EXPERT)?
        .broadcast_as(rows.shape())?;
    has_come.where_cond(rows, &rows.zeros_like()?)
}

impl Transfer {
    fn router(&self) -> MutexGuard<'_, Box<dyn Router>> {
        self.experts
            .router
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// With one input it is a dispatch, and with three a combine.
struct Op(Transfer, Outcome);

impl CustomOp1 for Op {
    fn name(&self) -> &'static str {
        "dispatch"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.1.on_cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.1.on_gpu()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let gradient = gradient.contiguous()?;
        let outcome = self.0.router().combine(&self.0.route, &gradient)?;
        gradient
            .apply_op1_no_bwd(&Self(self.0.clone(), outcome))
            .map(Some)
    }
}

impl CustomOp3 for Op {
    fn name(&self) -> &'static str {
        "combine"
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
        self.1.on_cpu()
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
        self.1.on_gpu()
    }

    fn bwd(
        &self,
        rows: &Tensor,
        weights: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let gradient = gradient.contiguous()?;
        let [of_y, ids, _] = self.0.router().dispatch(&self.0.route, &gradient)?;
        let [of_y, ids] =
            [of_y, ids].map(|outcome| gradient.apply_op1_no_bwd(&Self(self.0.clone(), outcome)));
        Ok((
            Some(rows.zeros_like()?),
            Some(weights.zeros_like()?),
            Some(without_junk(&of_y?, &ids?)?),
        ))
    }
}

impl fmt::Debug for Experts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Experts")
            .field("shape", &self.shape)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Received")
            .field("rows", &self.rows)
            .finish_non_exhaustive()
    }
}
