//! Runs a Llama checkpoint tensor-parallel, and prints the tokens that greedy decoding gives.
#![forbid(unsafe_code)]

mod config;
mod model;
mod weights;

use std::path::PathBuf;

use candle_core::{DType, Tensor};
use clap::Parser;
use nccl::{Comm, DataType};
use nccl_candle::Checkpoint;

use config::Config;
use model::Llama;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs a Llama on every GPU, or as the ranks of a launcher.
#[derive(Parser)]
struct Options {
    /// The folder with config.json and the safetensors files
    model: PathBuf,
    /// The prompt's token ids
    #[arg(long, value_delimiter = ',', default_value = "1")]
    prompt: Vec<u32>,
    /// How many tokens to add
    #[arg(long, default_value_t = 32)]
    tokens: usize,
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

fn main() -> std::process::ExitCode {
    let Err(error) = start(&Options::parse()) else {
        return std::process::ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    std::process::ExitCode::FAILURE
}

fn start(options: &Options) -> Result {
    let config = Config::read(&options.model)?;
    if let Some(token) = (options.prompt.iter()).find(|&&token| token as usize >= config.vocab_size)
    {
        return Err(format!(
            "token {token} is not below the vocabulary's size, {}",
            config.vocab_size
        )
        .into());
    }
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    let (builder, rank) = (Comm::builder().low_latency(true), |comm| {
        decode(&comm, options, &config)
    });
    match &options.gpus[..] {
        [] => builder.spawn_processes(rank),
        gpus => builder.spawn_processes_on(gpus, rank),
    }
}

fn decode(comm: &Comm, options: &Options, config: &Config) -> Result {
    let (device, dtype) = (nccl_candle::device(comm)?, options.dtype.parse()?);
    let mut llama = Llama::load(
        comm,
        config,
        &Checkpoint::open(&options.model, dtype, &device)?,
    )?;

    let (mut input, mut tokens, mut all_logits) = (options.prompt.clone(), Vec::new(), Vec::new());
    for _ in 0..options.tokens {
        let logits = llama
            .forward(&Tensor::new(&input[..], &device)?)?
            .to_dtype(DType::F32)?;
        // candle's own waits have no deadline, and cannot tell that a peer has died.
        comm.synchronize()?;
        input = vec![logits.get(input.len() - 1)?.argmax(0)?.to_scalar()?];
        tokens.extend_from_slice(&input);
        all_logits.extend(options.logits.is_some().then_some(logits));
    }

    if comm.rank() == 0 {
        let data_type = match dtype {
            DType::F16 => DataType::F16,
            DType::BF16 => DataType::Bf16,
            _ => DataType::F32,
        };
        let path = (comm.all_reduce_paths()).path_with_norm(data_type, 1, config.hidden_size);
        println!(
            "ranks: {}\nall-reduce: {path}\ntokens: {tokens:?}",
            comm.size()
        );
        if let Some(file) = &options.logits {
            Tensor::cat(&all_logits, 0)?.save_safetensors("logits", file)?;
        }
    }
    Ok(())
}
