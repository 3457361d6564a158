//! The Llama example reads each key and tensor that changes its result, or refuses it.
//!
//! Two processes share the first GPU. `scripts/check-candle` compares the results with transformers.

mod common;
#[path = "../examples/llama/config.rs"]
mod config;
#[path = "../examples/llama/model.rs"]
mod model;
#[path = "../examples/llama/text.rs"]
mod text;
#[path = "../examples/llama/weights.rs"]
mod weights;

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use nccl::Comm;
use nccl_candle::Checkpoint;
use serde_json::{Value, json};

use common::{Result, assert_fails};
use config::Config;

type Tensors = HashMap<String, Tensor>;

/// Two ranks do not divide it.
const VOCABULARY: usize = 7;
const WIDTH: usize = 8;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn main() -> Result {
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    let builder = Comm::builder().timeout(std::time::Duration::from_secs(60));
    builder.spawn_processes_on(&[0; 2], |comm| {
        let device = nccl_candle::device(&comm)?;
        let rank = Rank { comm, device };
        for test in [
            activations,
            tying,
            rope,
            refused_keys,
            refused_tensors,
            stopping,
            prompts,
        ] {
            test(&rank)?;
        }
        println!("rank {} passed on {:?}", rank.comm.rank(), rank.device);
        Ok(())
    })
}

fn tensors() -> Result<Tensors> {
    let mut shapes = vec![
        (EMBEDDING.to_owned(), vec![VOCABULARY, WIDTH]),
        (HEAD.to_owned(), vec![VOCABULARY, WIDTH]),
        ("model.norm.weight".to_owned(), vec![WIDTH]),
    ];
    let name = |part: &str| format!("model.layers.0.{part}.weight");
    for norm in ["input_layernorm", "post_attention_layernorm"] {
        shapes.push((name(norm), vec![WIDTH]));
    }
    let attention = ["q", "k", "v", "o"].map(|part| format!("self_attn.{part}_proj"));
    let mlp = ["gate", "up", "down"].map(|part| format!("mlp.{part}_proj"));
    shapes.extend(
        attention
            .iter()
            .chain(&mlp)
            .map(|part| (name(part), vec![WIDTH; 2])),
    );
    let noise = |(seed, (name, dims)): (usize, (String, Vec<usize>))| {
        let values =
            (0..dims.iter().product()).map(|at: usize| ((at * at + seed * 101) as f32).sin());
        Ok((
            name,
            Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?,
        ))
    };
    shapes.into_iter().enumerate().map(noise).collect()
}

struct Rank {
    comm: Comm,
    device: Device,
}

impl Rank {
    fn logits(&self, keys: Value) -> Result<Vec<Vec<f32>>> {
        self.logits_of(keys, &tensors()?)
    }

    fn load(&self, keys: Value, tensors: &Tensors) -> Result<model::Llama> {
        let folder = tempfile::tempdir()?;
        let mut config = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH,
            "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2,
        });
        for (key, value) in keys.as_object().ok_or("no keys")? {
            config[key] = value.clone();
        }
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        candle_core::safetensors::save(tensors, folder.path().join("model.safetensors"))?;
        let checkpoint = Checkpoint::open(&folder, DType::F32, &self.device)?;
        Ok(model::Llama::load(
            &self.comm,
            &Config::read(folder.path())?,
            &checkpoint,
        )?)
    }

    fn logits_of(&self, keys: Value, tensors: &Tensors) -> Result<Vec<Vec<f32>>> {
        let mut llama = self.load(keys, tensors)?;
        let logits = llama.forward(&Tensor::new(&[1_u32, 6, 3], &self.device)?)?;
        self.comm.synchronize()?;
        assert_eq!(logits.dims(), [3, VOCABULARY]);
        Ok(logits.to_vec2()?)
    }
}

fn activations(rank: &Rank) -> Result {
    let mut seen = vec![rank.logits(json!({}))?];
    assert_eq!(rank.logits(json!({"hidden_act": "silu"}))?, seen[0]);
    for name in ["gelu", "gelu_new", "relu", "relu2"] {
        let logits = rank.logits(json!({"hidden_act": name}))?;
        assert!(!seen.contains(&logits), "{name} is taken for another");
        seen.push(logits);
    }
    Ok(())
}

fn tying(rank: &Rank) -> Result {
    let tied = || json!({"tie_word_embeddings": true});
    assert_eq!(rank.logits(tied())?, rank.logits(json!({}))?);
    for (kept, other) in [(EMBEDDING, HEAD), (HEAD, EMBEDDING)] {
        let mut tensors = tensors()?;
        tensors.insert(other.into(), tensors[kept].clone());
        let expected = rank.logits_of(json!({}), &tensors)?;
        tensors.remove(other);
        assert_eq!(rank.logits_of(tied(), &tensors)?, expected);
        assert_fails(rank.logits_of(json!({}), &tensors), other);
    }
    Ok(())
}

fn rope(rank: &Rank) -> Result {
    let linear = json!({"rope_type": "linear", "factor": 4, "rope_theta": 50});
    let expected = rank.logits(json!({"rope_parameters": linear}))?;
    assert_ne!(rank.logits(json!({"rope_theta": 50}))?, expected);
    for keys in [
        json!({"rope_parameters": linear, "rope_scaling": null}),
        json!({"rope_parameters": null, "rope_scaling": linear}),
        json!({"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 4}}),
        json!({"rope_theta": 50, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 4}}),
        json!({"rope_parameters": linear, "partial_rotary_factor": 1, "sliding_window": null}),
    ] {
        assert_eq!(rank.logits(keys.clone())?, expected, "{keys}");
    }
    Ok(())
}

fn refused_keys(rank: &Rank) -> Result {
    for (keys, cause) in [
        (json!({"hidden_act": "xielu"}), "xielu"),
        (
            json!({"quantization_config": {"quant_method": "fp8"}}),
            "quantization_config",
        ),
        (json!({"sliding_window": 2}), "sliding_window"),
        (json!({"is_causal": false}), "is_causal"),
        (
            json!({"rope_scaling": {"type": "yarn", "factor": 2}}),
            "yarn",
        ),
        (
            json!({"rope_parameters": {"partial_rotary_factor": 0.5}}),
            "partial_rotary_factor",
        ),
        (
            json!({"rope_parameters": {"full_attention": {}}}),
            "between layers",
        ),
        (json!({"mlp_bias": true}), "down_proj.bias"),
        (json!({"num_hidden_layers": 0}), "no use for model.layers.0"),
        (json!({"head_dim": 2}), "calls for [4, 8]"),
        (json!({"num_attention_heads": 1}), "numbers of ranks: [1]"),
    ] {
        assert_fails(rank.logits(keys), cause);
    }
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("adapter_config.json"), "{}")?;
    assert_fails(Config::read(folder.path()), "holds an adapter");
    Ok(())
}

fn refused_tensors(rank: &Rank) -> Result {
    let with = |name: &str, dtype| {
        let mut tensors = tensors()?;
        tensors.insert(name.into(), Tensor::zeros(WIDTH, dtype, &Device::Cpu)?);
        rank.logits_of(json!({}), &tensors)
    };
    for part in [
        "mlp.up_proj.weight_scale",
        "mlp.up_proj.bias",
        "self_attn.q_norm.weight",
    ] {
        assert_fails(with(&format!("model.layers.0.{part}"), DType::F32), part);
    }
    assert_fails(with("model.norm.weight", DType::F8E4M3), "not quantized");
    let derived = "model.layers.0.self_attn.rotary_emb.inv_freq";
    assert_eq!(with(derived, DType::F32)?, rank.logits(json!({}))?);
    Ok(())
}

fn stopping(rank: &Rank) -> Result {
    let generate = |end_tokens: &[u32]| -> Result<_> {
        let mut llama = rank.load(json!({}), &tensors()?)?;
        Ok(llama.generate(&rank.comm, &[4], 6, end_tokens, drop)?)
    };
    let all = generate(&[])?;
    assert_eq!(all.len(), 6);
    let second = all[..5].iter().position(|&token| token != all[0]);
    let second = second.ok_or("the model repeats one token")?;
    assert_eq!(generate(&[99, all[second]])?, all[..=second]);

    let folder = tempfile::tempdir()?;
    let with = |file: &str, tokens: Value| {
        let keys = json!({"eos_token_id": tokens});
        std::fs::write(folder.path().join(file), keys.to_string())?;
        text::end_tokens(folder.path())
    };
    assert!(with("config.json", Value::Null)?.is_empty());
    assert_eq!(with("config.json", json!(2))?, [2]);
    assert_eq!(with("generation_config.json", Value::Null)?, [2]);
    assert_eq!(with("generation_config.json", json!([3, 4]))?, [3, 4]);
    assert_fails(
        with("generation_config.json", json!("</s>")),
        "must be a token id",
    );
    Ok(())
}

fn prompts(_: &Rank) -> Result {
    let folder = tempfile::tempdir()?;
    assert_fails(text::Text::read(folder.path()), "tokenizer.json");
    let tokenizer = json!({
        "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "one": 1, "two": 2}, "unk_token": "?"},
    });
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    let text = text::Text::read(folder.path())?;
    assert_eq!(text.encode("two one two")?, [2, 1, 2]);
    assert_eq!(text.decode(&[1, 2])?, "one two");
    assert_fails(text.encode(" "), "no tokens");
    Ok(())
}
