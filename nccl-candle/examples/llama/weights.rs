//! The tensors that a config calls for, and whether a checkpoint has just those.

use std::collections::BTreeMap;

use candle_core::{Result, bail};
use nccl_candle::Checkpoint;
use nccl_candle::safetensors::Dtype;

use crate::config::Config;

/// The layers that hold the embedding and the head.
///
/// As in transformers, tying only fills in the one that is not stored.
pub fn ends(config: &Config, checkpoint: &Checkpoint) -> [&'static str; 2] {
    let [embedding, head] = ["model.embed_tokens", "lm_head"];
    let is_missing = |name| !checkpoint.contains(&format!("{name}.weight"));
    match config.tie_word_embeddings {
        true if is_missing(head) => [embedding; 2],
        true if is_missing(embedding) => [head; 2],
        _ => [embedding, head],
    }
}

/// Refuses a tensor that the model would not read, or would misread.
pub fn check(config: &Config, checkpoint: &Checkpoint) -> Result<()> {
    let shapes = shapes(config, checkpoint);
    // Old releases of transformers saved `inv_freq`, which follows from the config.
    let is_unread =
        |name: &&str| !shapes.contains_key(*name) && !name.ends_with("rotary_emb.inv_freq");
    if let Some(name) = checkpoint.names().into_iter().find(is_unread) {
        bail!(
            "the Llama of config.json has no use for {name}. Use a checkpoint that is not \
             quantized, with its own config.json"
        )
    }
    for (name, shape) in &shapes {
        if !checkpoint.contains(name) {
            bail!(
                "config.json calls for {name}, which is not stored. Use the checkpoint's own config.json"
            )
        }
        let info = checkpoint.info(name)?;
        if !matches!(
            info.dtype,
            Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64
        ) {
            bail!(
                "{name} is {}. Use a checkpoint that is not quantized",
                info.dtype
            )
        }
        if info.shape != *shape {
            bail!(
                "{name} is {:?}, but config.json calls for {shape:?}. Use the checkpoint's own config.json",
                info.shape
            )
        }
    }
    Ok(())
}

fn shapes(config: &Config, checkpoint: &Checkpoint) -> BTreeMap<String, Vec<usize>> {
    let (width, hidden) = (config.hidden_size, config.intermediate_size);
    let queries = config.num_attention_heads * config.head_dim();
    let keys = config.key_value_heads() * config.head_dim();
    let mut shapes = BTreeMap::new();
    let mut add = |name: &str, shape: &[usize], has_bias: bool| {
        shapes.insert(format!("{name}.weight"), shape.to_vec());
        shapes.extend(has_bias.then(|| (format!("{name}.bias"), vec![shape[0]])));
    };
    for name in ends(config, checkpoint) {
        add(name, &[config.vocab_size, width], false);
    }
    add("model.norm", &[width], false);
    for layer in 0..config.num_hidden_layers {
        for (part, shape, has_bias) in [
            ("input_layernorm", &[width][..], false),
            ("self_attn.q_proj", &[queries, width], config.attention_bias),
            ("self_attn.k_proj", &[keys, width], config.attention_bias),
            ("self_attn.v_proj", &[keys, width], config.attention_bias),
            ("self_attn.o_proj", &[width, queries], config.attention_bias),
            ("post_attention_layernorm", &[width], false),
            ("mlp.gate_proj", &[hidden, width], config.mlp_bias),
            ("mlp.up_proj", &[hidden, width], config.mlp_bias),
            ("mlp.down_proj", &[width, hidden], config.mlp_bias),
        ] {
            add(&format!("model.layers.{layer}.{part}"), shape, has_bias);
        }
    }
    shapes
}
