//! A Llama whose attention heads and hidden units are divided among the ranks.

use candle_core::{DType, Error, Module, Result, Tensor, bail};
use candle_nn::{Activation, ops, rotary_emb};
use nccl::Comm;
use nccl_candle::{Checkpoint, ColumnParallelLinear as Column, RowParallelLinear as Row, Shard};

use crate::config::Config;
use crate::weights;

pub struct Llama {
    embedding: Tensor,
    first_norm: Tensor,
    layers: Vec<Layer>,
    head: Column,
    frequencies: Tensor,
    activation: Activation,
    eps: f32,
    position: usize,
}

struct Layer {
    attention: Attention,
    attention_output: Row,
    mlp_norm: Tensor,
    gate: Column,
    up: Column,
    down: Row,
    /// The next layer's first norm, or the model's last, which is fused with this one's all-reduce.
    next_norm: Tensor,
}

struct Attention {
    query: Column,
    key: Column,
    value: Column,
    head_dim: usize,
    /// The keys and values so far.
    cache: Option<(Tensor, Tensor)>,
}

/// What all layers need to know of the new tokens' places.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Llama {
    pub fn load(comm: &Comm, config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        weights::check(config, checkpoint)?;
        let (ranks, key_heads) = (comm.size(), config.key_value_heads());
        let (heads, hidden) = (config.num_attention_heads, config.intermediate_size);
        let fits = |&ranks: &usize| {
            heads.is_multiple_of(ranks)
                && hidden.is_multiple_of(ranks)
                && ranks.max(key_heads).is_multiple_of(ranks.min(key_heads))
        };
        if !fits(&ranks) {
            bail!(
                "{ranks} ranks cannot divide {heads} heads, {key_heads} key heads and {hidden} hidden units. \
                 Use --gpus to choose one of these numbers of ranks: {:?}",
                Vec::from_iter((1..=heads).filter(fits))
            )
        }
        let count = ranks.min(key_heads);
        let key_shard = Shard {
            dim: 0,
            index: comm.rank() * count / ranks,
            count,
        };
        let input_norm = |layer| match layer < config.num_hidden_layers {
            true => checkpoint.get(&format!("model.layers.{layer}.input_layernorm.weight")),
            false => checkpoint.get("model.norm.weight"),
        };
        let layer = |layer| {
            let name = |part| format!("model.layers.{layer}.{part}");
            let column = |part| Column::load(comm, checkpoint, &name(part));
            let shared = |part| Column::load_shard(comm, checkpoint, &name(part), key_shard);
            Ok(Layer {
                attention: Attention {
                    query: column("self_attn.q_proj")?,
                    key: shared("self_attn.k_proj")?,
                    value: shared("self_attn.v_proj")?,
                    head_dim: config.head_dim(),
                    cache: None,
                },
                attention_output: Row::load(comm, checkpoint, &name("self_attn.o_proj"))?,
                mlp_norm: checkpoint.get(&name("post_attention_layernorm.weight"))?,
                gate: column("mlp.gate_proj")?,
                up: column("mlp.up_proj")?,
                down: Row::load(comm, checkpoint, &name("mlp.down_proj"))?,
                next_norm: input_norm(layer + 1)?,
            })
        };
        let [embedding, head] = weights::ends(config, checkpoint);
        let embedding = checkpoint.get(&format!("{embedding}.weight"))?;
        Ok(Self {
            first_norm: input_norm(0)?,
            layers: (0..config.num_hidden_layers)
                .map(layer)
                .collect::<Result<_>>()?,
            head: Column::load_padded(comm, checkpoint, head)?,
            frequencies: Tensor::new(config.frequencies(), embedding.device())?,
            embedding,
            activation: config.activation,
            eps: config.rms_norm_eps,
            position: 0,
        })
    }

    /// The logits after each of `tokens`, which follow those of the earlier calls.
    pub fn forward(&mut self, tokens: &Tensor) -> Result<Tensor> {
        let (positions, eps) = (self.advance(tokens.dim(0)?)?, self.eps);
        let mut residual = self.embedding.index_select(tokens, 0)?;
        let mut x = ops::rms_norm(&residual, &self.first_norm, eps)?;
        for layer in &mut self.layers {
            let heads = layer.attention.forward(&x, &positions)?;
            (x, residual) = layer.attention_output.forward_add_rms_norm(
                &heads,
                &residual,
                &layer.mlp_norm,
                eps,
            )?;
            let gate = self.activation.forward(&layer.gate.forward(&x)?)?;
            let hidden = (gate * layer.up.forward(&x)?)?;
            (x, residual) =
                layer
                    .down
                    .forward_add_rms_norm(&hidden, &residual, &layer.next_norm, eps)?;
        }
        self.head.forward_gathered(&x)
    }

    /// Up to `most` greedy tokens after `prompt`. One of `end_tokens` is the last.
    ///
    /// All ranks have the same logits, so they stop together.
    pub fn generate(
        &mut self,
        comm: &Comm,
        prompt: &[u32],
        most: usize,
        end_tokens: &[u32],
        mut on_logits: impl FnMut(Tensor),
    ) -> Result<Vec<u32>> {
        let (mut input, mut tokens) = (prompt.to_vec(), Vec::new());
        while tokens.len() < most && tokens.last().is_none_or(|last| !end_tokens.contains(last)) {
            let logits = self.forward(&Tensor::new(&input[..], self.embedding.device())?)?;
            let logits = logits.to_dtype(DType::F32)?;
            // candle's own waits have no deadline, and cannot tell that a peer has died.
            (comm.synchronize()).map_err(|error| Error::Cuda(error.into()))?;
            input = vec![logits.get(input.len() - 1)?.argmax(0)?.to_scalar()?];
            tokens.extend_from_slice(&input);
            on_logits(logits);
        }
        Ok(tokens)
    }

    fn advance(&mut self, tokens: usize) -> Result<Positions> {
        let (device, dtype) = (self.embedding.device(), self.embedding.dtype());
        let (start, end) = (self.position, self.position + tokens);
        self.position = end;
        let places = Tensor::arange(start as f32, end as f32, device)?;
        let angles = places.unsqueeze(1)?.broadcast_mul(&self.frequencies)?;
        let row =
            |own| (0..end).map(move |other| if other > own { f32::NEG_INFINITY } else { 0.0 });
        Ok(Positions {
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            mask: Tensor::from_iter((start..end).flat_map(row), device)?.reshape((tokens, end))?,
        })
    }
}

impl Attention {
    /// The outputs of this rank's heads, side by side.
    fn forward(&mut self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let (tokens, head_dim) = (x.dim(0)?, self.head_dim);
        let heads = |layer: &Column| {
            layer
                .forward(x)?
                .reshape((1, tokens, (), head_dim))?
                .transpose(1, 2)?
                .contiguous()
        };
        let turned = |layer| rotary_emb::rope(&heads(layer)?, &positions.cos, &positions.sin);
        let (query, mut keys, mut values) = (
            turned(&self.query)?,
            turned(&self.key)?,
            heads(&self.value)?,
        );
        if let Some((earlier_keys, earlier_values)) = &self.cache {
            keys = Tensor::cat(&[earlier_keys, &keys], 2)?;
            values = Tensor::cat(&[earlier_values, &values], 2)?;
        }
        // The queries of the heads that share a key are the rows of one matrix.
        let (_, key_heads, seen, _) = keys.dims4()?;
        let scores = query
            .reshape((1, key_heads, (), head_dim))?
            .matmul(&keys.t()?)?;
        let scores = (scores.to_dtype(DType::F32)? / (head_dim as f64).sqrt())?;
        let masked = scores
            .reshape(((), tokens, seen))?
            .broadcast_add(&positions.mask)?;
        let weights = ops::softmax_last_dim(&masked)?.to_dtype(x.dtype())?;
        let mixed = weights.reshape((1, key_heads, (), seen))?.matmul(&values)?;
        self.cache = Some((keys, values));
        mixed
            .reshape(((), tokens, head_dim))?
            .transpose(0, 1)?
            .reshape((tokens, ()))
    }
}
