//! Decodes through a mixture of experts, with a graph for each batch size. Each rank's batch changes at
//! every step, and its results are checked against one rank that holds all the experts.

mod kernel;

use kernel::Kernel;
use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, ExpertShape, Experts, Graph, SharedBuffers};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SHAPE: ExpertShape = ExpertShape {
    experts: 24,
    top_k: 3,
    hidden: 32,
    max_tokens: 4,
};
const STEPS: usize = 12;

/// The experts' matrices, and the grouped rows before and after them.
type Network = (CudaSlice<f32>, CudaSlice<f32>, CudaSlice<f32>);
/// The tokens, their ids and weights, and their results.
type Batch = (
    CudaSlice<f32>,
    CudaSlice<i32>,
    CudaSlice<f32>,
    CudaSlice<f32>,
);
type Shared = SharedBuffers<(Experts<f32>, Network, Batch)>;

/// All of the communication.
fn record(graph: &mut Graph<Shared>, kernel: &Kernel, tokens: usize) -> nccl::Result<()> {
    graph.record(|recorder, shared| {
        let mut guard = shared.lock()?;
        let (mut experts, (matrices, mut rows, y), (x, ids, weights, mut out)) = guard.views_mut();
        let (len, choices) = (..tokens * SHAPE.hidden, ..tokens * SHAPE.top_k);
        let (x, ids, weights) = (x.slice(len), ids.slice(choices), weights.slice(choices));
        let grouped = (experts.on(recorder).dispatch(&x, &ids, &weights)?).group(1, &mut rows)?;
        let addresses = [
            recorder.address(&rows)?,
            recorder.address(&grouped.offsets())?,
            recorder.address(&matrices)?,
            recorder.address(&y)?,
        ];
        // SAFETY: these are the kernel's arrays, and `decode` keeps it longer than the graphs.
        unsafe { kernel.record(recorder, addresses, rows.len() / SHAPE.hidden) }?;
        grouped.combine(&y, &mut out.slice_mut(len))
    })
}

/// Returns the results of all steps for the batches of rank `seed`.
fn decode(comm: &Comm, seed: usize) -> Result<Vec<f32>> {
    let (stream, kernel, experts) = (comm.stream(), Kernel::load(comm)?, comm.experts(SHAPE)?);
    let ExpertShape {
        top_k,
        hidden,
        max_tokens,
        ..
    } = SHAPE;
    let matrices = Vec::from_iter(
        experts
            .own_experts()
            .flat_map(|expert| noise(expert, hidden * hidden)),
    );
    let zeros = |len| stream.alloc_zeros::<f32>(len);
    let (grouped, rows, choices) = (
        experts.grouped_rows(1)? * hidden,
        max_tokens * hidden,
        max_tokens * top_k,
    );
    let network = (
        stream.clone_htod(&matrices)?,
        zeros(grouped)?,
        zeros(grouped)?,
    );
    let batch = (
        zeros(rows)?,
        stream.alloc_zeros(choices)?,
        zeros(choices)?,
        zeros(rows)?,
    );
    let shared = Shared::new((experts, network, batch));
    let mut graphs = Vec::new();
    for tokens in 0..=max_tokens {
        graphs.push(Graph::new(comm, shared.clone()));
        record(&mut graphs[tokens], &kernel, tokens)?;
    }

    let mut results = Vec::new();
    for step in 0..STEPS {
        let (tokens, seed) = (
            (step + seed) % (max_tokens + 1),
            100 * (1 + seed * STEPS + step),
        );
        let to_id = |value: f32| ((value + 0.5) * SHAPE.experts as f32) as i32;
        {
            let mut guard = shared.lock()?;
            let (_, _, (mut x, mut ids, mut weights, _)) = guard.views_mut();
            stream.memcpy_htod(&noise(seed, rows), &mut x)?;
            stream.memcpy_htod(
                &Vec::from_iter(noise(seed + 1, choices).into_iter().map(to_id)),
                &mut ids,
            )?;
            stream.memcpy_htod(&noise(seed + 2, choices), &mut weights)?;
        }
        graphs[tokens].replay()?;
        comm.synchronize()?;
        results.extend(&stream.clone_dtoh(&shared.lock()?.2.3)?[..tokens * hidden]);
    }
    Ok(results)
}

fn decode_and_check(comm: Comm) -> Result {
    let (rank, size) = (comm.rank(), comm.size());
    let alone = comm.split(Some(rank), 0)?.ok_or("no communicator")?;
    let (actual, expected) = (decode(&comm, rank)?, decode(&alone, rank)?);
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5;
    if !actual.iter().zip(&expected).all(is_close) || actual.iter().all(|value| *value == 0.0) {
        return Err(format!("rank {rank} differs from one rank").into());
    }
    println!(
        "rank {rank} of {size}: {} tokens match one rank's",
        actual.len() / SHAPE.hidden
    );
    Ok(())
}

/// Repeatable numbers from -1/2 to below 1/2.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let number = |index| {
        let mixed = ((seed << 24 | index) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as f32 / 256.0 - 0.5
    };
    (0..len).map(number).collect()
}

fn main() -> Result {
    // Only so that the example runs anywhere.
    nccl_emulator::install_if_no_gpu();
    kernel::describe_to_the_emulator();
    Comm::builder()
        .low_latency(true)
        .spawn_processes(decode_and_check)
}
