//! What `config.json` says of a Llama.

use std::f64::consts::TAU;
use std::path::Path;

use candle_nn::Activation;
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default = "default_eps")]
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(skip)]
    pub activation: Activation,
    #[serde(skip)]
    rope: Rope,
}

fn default_eps() -> f32 {
    1e-6
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_theta: f64,
    #[serde(flatten)]
    scaling: Scaling,
}

#[derive(Default, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    #[default]
    Default,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: f64,
    },
}

type Keys = Map<String, Value>;
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A null says as little as a missing key.
fn given<'a>(keys: &'a Keys, key: &str) -> Option<&'a Value> {
    keys.get(key).filter(|value| !value.is_null())
}

/// Refuses the keys that change the arithmetic in ways that this example lacks.
fn refuse_unsupported(keys: &Keys) -> Result<()> {
    for (key, harmless) in [
        ("quantization_config", Value::Null),
        ("sliding_window", Value::Null),
        ("attention_chunk_size", Value::Null),
        ("is_causal", json!(true)),
        ("partial_rotary_factor", json!(1.0)),
    ] {
        let is_harmless = |value: &Value| {
            *value == harmless || value.as_f64().is_some_and(|value| harmless == value)
        };
        if given(keys, key).is_some_and(|value| !is_harmless(value)) {
            return Err(
                format!("this example does not compute `{key}`. Use a model without it").into(),
            );
        }
    }
    Ok(())
}

fn activation(keys: &Keys) -> Result<Activation> {
    let name = given(keys, "hidden_act").map_or(Some("silu"), Value::as_str);
    Ok(match name {
        Some("silu" | "swish") => Activation::Silu,
        Some("gelu") => Activation::Gelu,
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Activation::NewGelu,
        Some("relu") => Activation::Relu,
        Some("relu2") => Activation::Relu2,
        _ => {
            let name = &keys["hidden_act"];
            let fix = "Use a model with silu, gelu, gelu_new, relu or relu2";
            return Err(
                format!("this example does not compute the `hidden_act` {name}. {fix}").into(),
            );
        }
    })
}

/// Its keys have moved between releases of transformers. This ranks their places as that does.
fn rope(keys: &Keys) -> Result<Rope> {
    const CONTEXT: &str = "original_max_position_embeddings";
    let place = ["rope_scaling", "rope_parameters"]
        .into_iter()
        .find(|key| given(keys, key).is_some_and(|value| *value != json!({})));
    let invalid = |error: &dyn std::fmt::Display| {
        let place = place.unwrap_or("rope_theta");
        format!("`{place}`: {error}. Use a model with no scaling, or with linear or llama3")
    };
    let mut rope = (place.map_or(Ok(Keys::new()), |key| Keys::deserialize(&keys[key])))
        .map_err(|error| invalid(&error))?;
    if rope.values().any(Value::is_object) {
        return Err(invalid(&"it differs between layers").into());
    }
    refuse_unsupported(&rope)?;
    let first = |places: &[(&Keys, &str)], default| {
        let found = places.iter().find_map(|(keys, key)| given(keys, key));
        found.cloned().unwrap_or(default)
    };
    let kind = first(&[(&rope, "rope_type"), (&rope, "type")], json!("default"));
    let theta = first(
        &[(&rope, "rope_theta"), (keys, "rope_theta")],
        json!(10_000),
    );
    let context = [
        (keys, CONTEXT),
        (&rope, CONTEXT),
        (keys, "max_position_embeddings"),
    ];
    let context = first(&context, json!(2048));
    let settled = [
        ("rope_type", kind),
        ("rope_theta", theta),
        (CONTEXT, context),
    ];
    rope.extend(settled.map(|(key, value)| (key.to_owned(), value)));
    Ok(Rope::deserialize(rope).map_err(|error| invalid(&error))?)
}

impl Config {
    /// Of the model in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        if folder.join("adapter_config.json").exists() {
            let fix = "Merge it into the weights, or move it away";
            return Err(format!(
                "{folder:?} holds an adapter, which this example does not apply. {fix}"
            )
            .into());
        }
        let path = folder.join("config.json");
        Self::parse(&path).map_err(|error| format!("{}: {error}", path.display()).into())
    }

    fn parse(path: &Path) -> Result<Self> {
        let text = std::fs::read(path)?;
        let (config, keys): (Self, Keys) = (
            serde_json::from_slice(&text)?,
            serde_json::from_slice(&text)?,
        );
        if config.model_type != "llama"
            || config.num_attention_heads == 0
            || config.key_value_heads() == 0
        {
            return Err("it describes no Llama".into());
        }
        refuse_unsupported(&keys)?;
        Ok(Self {
            activation: activation(&keys)?,
            rope: rope(&keys)?,
            ..config
        })
    }

    pub fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        (self.head_dim).unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The angle by which each pair of a head's elements turns from one position to the next.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair| {
            let plain = (self.rope.rope_theta).powf(-2.0 * pair as f64 / self.head_dim() as f64);
            match self.rope.scaling {
                Scaling::Default => plain,
                Scaling::Linear { factor } => plain / factor,
                // Pairs that turned only a few times in the original context are slowed down.
                Scaling::Llama3 {
                    factor,
                    low_freq_factor: low,
                    high_freq_factor: high,
                    original_max_position_embeddings: context,
                } => {
                    let kept = ((context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    plain * (kept + (1.0 - kept) / factor)
                }
            }
        };
        (0..self.head_dim() / 2)
            .map(|pair| frequency(pair) as f32)
            .collect()
    }
}
