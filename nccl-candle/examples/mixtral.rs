//! Mixtral's block of experts, with the experts and the tokens shared out among the ranks.
//!
//! The input file has the block's weights as `transformers` names them, and the tokens as `x`. The output
//! file gets the result `y`, and the gradients of the sum of its squares.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::path::PathBuf;

use candle_core::{D, DType, Tensor, Var};
use clap::Parser;
use nccl::{Comm, ExpertShape, ReduceOp};
use nccl_candle::{Checkpoint, Experts, Shard, TensorExt};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Options {
    /// A safetensors file
    input: PathBuf,
    output: PathBuf,
    /// How many experts a token chooses
    #[arg(long, default_value = "2")]
    top_k: usize,
    /// The GPU of each rank, which may repeat
    #[arg(long, value_delimiter = ',', default_value = "0")]
    gpus: Vec<usize>,
}

/// `gate_up` and `down` have only this rank's experts.
fn forward(
    experts: &Experts,
    top_k: usize,
    [x, gate, gate_up, down]: [&Tensor; 4],
) -> Result<Tensor> {
    let scores = candle_nn::ops::softmax(&x.matmul(&gate.t()?)?, D::Minus1)?;
    let ids = scores
        .arg_sort_last_dim(false)?
        .narrow(1, 0, top_k)?
        .contiguous()?;
    let weights = scores.gather(&ids, 1)?;
    let received = experts.dispatch(x, &ids, &weights.broadcast_div(&weights.sum_keepdim(1)?)?)?;

    // For brevity every expert takes every row, with the weight 0 for those that did not choose it.
    let mut y = received.rows.zeros_like()?;
    for (index, id) in experts.own_experts().enumerate() {
        let halves = received
            .rows
            .matmul(&gate_up.get(index)?.t()?)?
            .chunk(2, 1)?;
        let result = (halves[0].silu()? * &halves[1])?.matmul(&down.get(index)?.t()?)?;
        let weight = (received.ids.eq(id as u32)?.to_dtype(DType::F32)? * &received.weights)?;
        y = (y + result.broadcast_mul(&weight.sum_keepdim(1)?)?)?;
    }
    Ok(received.combine(&y)?)
}

fn run(comm: &Comm, options: &Options) -> Result {
    let checkpoint = Checkpoint::open(&options.input, DType::F32, &nccl_candle::device(comm)?)?;
    let names = [
        "x",
        "gate.weight",
        "experts.gate_up_proj",
        "experts.down_proj",
    ];
    let shard = |name| Var::from_tensor(&checkpoint.shard(name, Shard::of(comm, 0))?);
    let (x, gate) = (
        shard(names[0])?,
        Var::from_tensor(&checkpoint.get(names[1])?)?,
    );
    let variables: [&Tensor; 4] = [&x, &gate, &*shard(names[2])?, &*shard(names[3])?];
    let ((max_tokens, hidden), top_k) = (x.dims2()?, options.top_k);
    let experts = Experts::new(
        comm,
        ExpertShape {
            experts: gate.dim(0)?,
            top_k,
            hidden,
            max_tokens,
        },
        DType::F32,
    )?;

    let y = forward(&experts, top_k, variables)?;
    let gradients = y.sqr()?.sum_all()?.backward()?;
    let mut results = HashMap::from([("y", y.detach().all_gather(comm, 0)?)]);
    for (name, variable) in names.into_iter().zip(variables) {
        let (gradient, comm) = (
            gradients.get(variable).ok_or("no gradient")?,
            &comm.labelled(name),
        );
        let whole = match name {
            "gate.weight" => gradient.all_reduce(comm, ReduceOp::Sum)?,
            _ => gradient.all_gather(comm, 0)?,
        };
        results.insert(name, whole);
    }
    comm.synchronize()?;
    if comm.rank() == 0 {
        candle_core::safetensors::save(&results, &options.output)?;
    }
    Ok(())
}

fn main() -> Result {
    let options = Options::parse();
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    (Comm::builder().low_latency(true))
        .spawn_processes_on(&options.gpus, |comm| run(&comm, &options))
}
