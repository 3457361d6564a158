//! Linear layers whose weights are divided among the ranks.
//!
//! Their gradients are those of one loss that every rank computes alike.

use std::panic::Location;
use std::sync::Arc;

use candle_core::{D, Module, Result, Shape, Tensor, bail};
use nccl::{Comm, ReduceOp::Sum};

use crate::checkpoint::{Checkpoint, Shard, is_plain_float};
use crate::collective::{Call, Gradient};
use crate::shared_rows::SharedRowsCheck;
use crate::tensor::{TensorExt, all_gather};

/// `x` times the transpose of `weight`, along `x`'s last dimension.
fn multiply(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (mut dims, inputs) = (x.dims().to_vec(), x.dim(D::Minus1)?);
    dims.pop();
    let rows = x.reshape((dims.iter().product::<usize>(), inputs))?;
    dims.push(weight.dim(0)?);
    rows.matmul(&weight.t()?)?.reshape(dims)
}

fn add_bias(y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    bias.map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
}

/// A handle whose calls give a line of the program's: the caller's, or `made_at` if candle is the
/// caller, as in `x.apply(&layer)`.
#[track_caller]
fn at_users_line(comm: &Comm, made_at: &'static Location<'static>) -> Comm {
    let caller = Location::caller();
    // A call through `dyn Module` gives the line where `forward` is defined.
    let files = [file!(), "candle-core", "candle-nn", "candle-transformers"];
    let is_library = files.iter().any(|file| caller.file().contains(file));
    comm.called_from(if is_library { made_at } else { caller })
}

/// The names of a layer's weight, and of its bias if it has one.
fn parameters(checkpoint: &Checkpoint, layer: &str) -> Result<(String, Option<String>)> {
    const FIX: &str =
        "Use a checkpoint that is not quantized, or decode the weight and pass it to `new`";
    let (weight, bias) = (format!("{layer}.weight"), format!("{layer}.bias"));
    let mut others = checkpoint.names_under(&format!("{layer}."));
    others.retain(|&name| name != weight && name != bias);
    if !checkpoint.contains(&weight) && !others.is_empty() {
        bail!("there is no {weight}, only {others:?}. {FIX}")
    }
    let bias = checkpoint.contains(&bias).then_some(bias);
    for name in std::iter::once(&weight).chain(&bias) {
        let dtype = checkpoint.info(name)?.dtype;
        if !is_plain_float(dtype) {
            bail!("{name} is {dtype}, and this layer neither unpacks nor scales. {FIX}")
        }
    }
    if !others.is_empty() {
        bail!(
            "{others:?} may change what {layer} computes, and this layer reads only a weight and a \
             bias. Apply them to the weight, and pass that to `new`"
        )
    }
    Ok((weight, bias))
}

/// A layer of which each rank has some outputs. All ranks give it the same input.
///
/// The backward pass sums the input's gradient over the ranks, for a loss that all compute alike.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear {
    weight: Tensor,
    bias: Option<Tensor>,
    comm: Comm,
    made_at: &'static Location<'static>,
    rows: Rows,
}

/// Which of the whole weight's rows a rank has.
#[derive(Clone, Debug)]
enum Rows {
    Own,
    /// The program has not said.
    Unknown(Arc<SharedRowsCheck>),
    /// Other ranks may have them too.
    Shared(Shard),
    /// The whole weight has so many, and zeros follow.
    Padded(usize),
}

impl ColumnParallelLinear {
    /// From this rank's rows of a `[outputs, inputs]` weight, and its part of the bias.
    ///
    /// If another rank has the same rows, use [`from_shard`](Self::from_shard). When the layer is
    /// trained, its first backward pass waits for the ranks, and fails if two of them have the same
    /// weight. It cannot tell for a weight that is all zeros.
    #[track_caller]
    pub fn new(comm: &Comm, weight: Tensor, bias: Option<Tensor>) -> Self {
        Self {
            rows: Rows::Unknown(Arc::new(SharedRowsCheck::new(&weight))),
            weight,
            bias,
            comm: comm.clone(),
            made_at: Location::caller(),
        }
    }

    /// As [`new`](Self::new), for a shard that several ranks may have, such as a key head. The
    /// backward pass sums the weight's and the bias's gradients over those ranks. With as many
    /// shards as ranks, each rank must have a different one, and nothing is summed.
    ///
    /// # Errors
    /// Unless the shard's `index` is below its `count`.
    #[track_caller]
    pub fn from_shard(
        comm: &Comm,
        weight: Tensor,
        bias: Option<Tensor>,
        shard: Shard,
    ) -> Result<Self> {
        if shard.index >= shard.count {
            bail!("{shard:?} is no part of a weight. Its index must be below its count")
        }
        let rows = match shard.count == comm.size() {
            true => Rows::Own,
            false => Rows::Shared(shard),
        };
        Ok(Self {
            rows,
            ..Self::new(comm, weight, bias)
        })
    }

    /// Reads this rank's shard of `NAME.weight`, and of `NAME.bias` if there is one.
    ///
    /// # Errors
    /// As [`Checkpoint::shard`], or if the layer is quantized or has other tensors, such as a scale.
    #[track_caller]
    pub fn load(comm: &Comm, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Self::load_shard(comm, checkpoint, name, Shard::of(comm, 0))
    }

    /// As [`load`](Self::load), with another shard: ranks that outnumber a model's key and value
    /// heads must share them. To train such a layer, make it with [`from_shard`](Self::from_shard).
    ///
    /// # Errors
    /// As [`load`](Self::load).
    #[track_caller]
    pub fn load_shard(
        comm: &Comm,
        checkpoint: &Checkpoint,
        name: &str,
        shard: Shard,
    ) -> Result<Self> {
        let (weight, bias) = parameters(checkpoint, name)?;
        let read = |name: String| checkpoint.shard(&name, shard);
        Self::from_shard(comm, read(weight)?, bias.map(read).transpose()?, shard)
    }

    /// As [`load`](Self::load), for outputs that the ranks need not divide, such as a vocabulary.
    /// `forward` pads the last ranks' outputs with zeros, and
    /// [`forward_gathered`](Self::forward_gathered) drops those.
    ///
    /// # Errors
    /// As [`Checkpoint::get`], or if the layer is quantized or has other tensors, such as a scale.
    #[track_caller]
    pub fn load_padded(comm: &Comm, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        let (weight, bias) = parameters(checkpoint, name)?;
        let (outputs, _) = Shape::from_dims(&checkpoint.info(&weight)?.shape).dims2()?;
        let each = outputs.div_ceil(comm.size());
        let [start, end] = [comm.rank(), comm.rank() + 1].map(|rank| outputs.min(rank * each));
        let read = |name: String| {
            let dims = &checkpoint.info(&name)?.shape;
            if dims.first() != Some(&outputs) {
                bail!("{name} is {dims:?}, but its layer has {outputs} outputs")
            }
            if start == end {
                // candle's kernels take no empty tensor.
                let row = checkpoint.part(&name, 0, 0..outputs.min(1))?;
                return Tensor::zeros([&[each], &dims[1..]].concat(), row.dtype(), row.device());
            }
            (checkpoint.part(&name, 0, start..end)?).pad_with_zeros(0, 0, each - (end - start))
        };
        Ok(Self {
            rows: Rows::Padded(outputs),
            ..Self::new(comm, read(weight)?, bias.map(read).transpose()?)
        })
    }

    /// All of the outputs, where `forward` gives this rank's. Collective.
    ///
    /// # Errors
    /// As [`TensorExt::all_gather`], or if there are fewer shards than ranks.
    #[track_caller]
    pub fn forward_gathered(&self, x: &Tensor) -> Result<Tensor> {
        if let Rows::Shared(Shard { count, .. }) = self.rows
            && count < self.comm.size()
        {
            bail!(
                "forward_gathered: {} ranks share {count} shard(s), so outputs would repeat. Load \
                 the layer with `load_padded`, or `all_gather` what `forward` gives",
                self.comm.size()
            )
        }
        let all = all_gather(&self.forward(x)?, &self.comm, D::Minus1, Gradient::OwnPart)?;
        match self.rows {
            Rows::Padded(outputs) => all.narrow(D::Minus1, 0, outputs)?.contiguous(),
            _ => Ok(all),
        }
    }
}

impl Module for ColumnParallelLinear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let comm = at_users_line(&self.comm, self.made_at);
        let with_gradient = |x: &Tensor, gradient| match x.track_op() {
            true => Call::Copy.apply_with(gradient, &comm, x),
            false => Ok(x.clone()),
        };
        let x = with_gradient(x, Gradient::Call(Call::AllReduce(Sum)))?;
        let parameter = |own: &Tensor| match self.rows {
            Rows::Shared(shard) => with_gradient(own, Gradient::Shared(shard)),
            Rows::Unknown(ref check) if !check.has_passed() => {
                with_gradient(own, Gradient::Unshared(check.clone()))
            }
            _ => Ok(own.clone()),
        };
        let bias = self.bias.as_ref().map(parameter).transpose()?;
        add_bias(multiply(&x, &parameter(&self.weight)?)?, bias.as_ref())
    }
}

/// A layer of which each rank has some inputs, as a [`ColumnParallelLinear`] gives them. `forward`
/// is collective, and gives every rank the whole output.
#[derive(Clone, Debug)]
pub struct RowParallelLinear {
    weight: Tensor,
    bias: Option<Tensor>,
    comm: Comm,
    made_at: &'static Location<'static>,
}

impl RowParallelLinear {
    /// From this rank's columns of a `[outputs, inputs]` weight, and the whole bias.
    #[track_caller]
    pub fn new(comm: &Comm, weight: Tensor, bias: Option<Tensor>) -> Self {
        Self {
            weight,
            bias,
            comm: comm.clone(),
            made_at: Location::caller(),
        }
    }

    /// Reads this rank's shard of `NAME.weight`, and `NAME.bias` if there is one.
    ///
    /// # Errors
    /// As [`Checkpoint::shard`], or if the layer is quantized or has other tensors, such as a scale.
    #[track_caller]
    pub fn load(comm: &Comm, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        let (weight, bias) = parameters(checkpoint, name)?;
        let bias = bias.map(|bias| checkpoint.get(&bias)).transpose()?;
        Ok(Self::new(
            comm,
            checkpoint.shard(&weight, Shard::of(comm, 1))?,
            bias,
        ))
    }

    /// `forward`, fused with what follows it in a decoder, as in
    /// [`TensorExt::all_reduce_add_rms_norm`]. Collective.
    ///
    /// # Errors
    /// As that.
    #[track_caller]
    pub fn forward_add_rms_norm(
        &self,
        x: &Tensor,
        residual: &Tensor,
        weight: &Tensor,
        eps: f32,
    ) -> Result<(Tensor, Tensor)> {
        let bias = self.bias.as_ref().filter(|_| self.comm.rank() == 0);
        add_bias(multiply(x, &self.weight)?, bias)?
            .all_reduce_add_rms_norm(&self.comm, residual, weight, eps)
    }
}

impl Module for RowParallelLinear {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let part = multiply(x, &self.weight)?;
        let comm = at_users_line(&self.comm, self.made_at);
        let sum = Call::AllReduce(Sum).apply_with(Gradient::Same, &comm, &part)?;
        add_bias(sum, self.bias.as_ref())
    }
}
