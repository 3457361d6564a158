//! Runs a Llama checkpoint tensor-parallel, and prints the text or tokens that greedy decoding gives.
#![forbid(unsafe_code)]

mod config;
mod model;
mod text;
mod weights;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_core::{DType, Tensor};
use clap::Parser;
use nccl::{Comm, DataType};
use nccl_candle::Checkpoint;

use config::Config;
use model::Llama;
use text::Text;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs a Llama on every GPU, or as the ranks of a launcher.
#[derive(Parser)]
struct Options {
    /// The folder with config.json and the safetensors files
    model: PathBuf,
    /// The text to continue, for which the folder needs tokenizer.json
    #[arg(long, conflicts_with = "prompt", allow_hyphen_values = true)]
    text: Option<String>,
    /// Token ids to continue, in place of text. It then prints ids
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = token)]
    prompt: Vec<u32>,
    /// The most tokens to add. It stops earlier at the model's end token
    #[arg(long, default_value = "32")]
    tokens: NonZeroUsize,
    /// The type of the weights and the activations
    #[arg(long, default_value = "f32", value_parser = ["f32", "f16", "bf16"])]
    dtype: String,
    /// The GPU of each rank, which may repeat [default: each GPU once]
    #[arg(long, value_delimiter = ',')]
    gpus: Vec<usize>,
    /// Save the logits of every position to this safetensors file
    #[arg(long)]
    logits: Option<PathBuf>,
}

fn token(word: &str) -> std::result::Result<u32, &'static str> {
    (word.parse()).map_err(|_| "it is no token id. Give text with --text")
}

/// What every rank needs, read before any starts so that an error is printed once.
struct Job {
    config: Config,
    text: Option<Text>,
    prompt: Vec<u32>,
    end_tokens: Vec<u32>,
}

fn main() -> std::process::ExitCode {
    let Err(error) = start(&Options::parse()) else {
        return std::process::ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    std::process::ExitCode::FAILURE
}

fn start(options: &Options) -> Result {
    let config = Config::read(&options.model)?;
    let (text, prompt) = match &options.text {
        Some(words) => {
            let text = Text::read(&options.model)?;
            let prompt = text.encode(words)?;
            (Some(text), prompt)
        }
        None => (None, options.prompt.clone()),
    };
    if let Some(token) = prompt
        .iter()
        .find(|&&token| token as usize >= config.vocab_size)
    {
        return Err(format!(
            "token {token} is not below the vocabulary's size, {}",
            config.vocab_size
        )
        .into());
    }
    let job = Job {
        config,
        text,
        prompt,
        end_tokens: text::end_tokens(&options.model)?,
    };
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    let (builder, rank) = (Comm::builder().low_latency(true), |comm| {
        decode(&comm, options, &job)
    });
    match &options.gpus[..] {
        [] => builder.spawn_processes(rank),
        gpus => builder.spawn_processes_on(gpus, rank),
    }
}

fn decode(comm: &Comm, options: &Options, job: &Job) -> Result {
    let (device, dtype) = (nccl_candle::device(comm)?, options.dtype.parse()?);
    let checkpoint = Checkpoint::open(&options.model, dtype, &device)?;
    let mut llama = Llama::load(comm, &job.config, &checkpoint)?;

    let (most, mut all_logits) = (options.tokens.get(), Vec::new());
    let tokens = llama.generate(comm, &job.prompt, most, &job.end_tokens, |logits| {
        all_logits.extend(options.logits.is_some().then_some(logits));
    })?;
    if comm.rank() != 0 {
        return Ok(());
    }

    if let Some(text) = &job.text {
        let is_text = |token: &u32| !job.end_tokens.contains(token);
        println!(
            "{}",
            text.decode(&Vec::from_iter(tokens.into_iter().filter(is_text)))?
        );
    } else {
        let data_type = match dtype {
            DType::F16 => DataType::F16,
            DType::BF16 => DataType::Bf16,
            _ => DataType::F32,
        };
        let path = (comm.all_reduce_paths()).path_with_norm(data_type, 1, job.config.hidden_size);
        println!(
            "ranks: {}\nall-reduce: {path}\ntokens: {tokens:?}",
            comm.size()
        );
    }
    if let Some(file) = &options.logits {
        Tensor::cat(&all_logits, 0)?.save_safetensors("logits", file)?;
    }
    Ok(())
}
