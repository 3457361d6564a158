//! Trains a small network with each rank on its own share of the batch, and checks the weights
//! against one rank training on all of it. Run it under mpirun, srun or torchrun; it needs a GPU.

mod network;

use nccl::{Comm, ReduceOp, UniqueId};
use network::{Network, WIDTHS, noise};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROWS_PER_RANK: usize = 64;
const STEPS: usize = 60;

fn main() -> Result {
    let comm = Comm::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    let batch = noise(999, size * ROWS_PER_RANK * WIDTHS[0]);
    let share = batch
        .chunks(ROWS_PER_RANK * WIDTHS[0])
        .nth(rank)
        .ok_or("no share")?;
    let (weights, [first_loss, last_loss]) = train(&comm, share)?;

    let alone = Comm::new(comm.stream().clone(), &UniqueId::new()?, 0, 1)?;
    let (expected, _) = train(&alone, &batch)?;
    let is_close = weights
        .iter()
        .zip(&expected)
        .all(|(a, b)| (a - b).abs() < 1e-4);
    if !(is_close && last_loss < first_loss / 2.0) {
        return Err(format!(
            "rank {rank}: loss {first_loss} to {last_loss}; weights match one rank's: {is_close}"
        )
        .into());
    }
    println!(
        "rank {rank} of {size}: loss {first_loss:.4} to {last_loss:.4}, and all {} weights match one rank's",
        weights.len()
    );
    Ok(())
}

/// Returns the weights, and the loss at the first and last step.
fn train(comm: &Comm, batch: &[f32]) -> Result<(Vec<f32>, [f32; 2])> {
    let side = comm.on(&comm.stream().context().new_stream()?);
    let targets: Vec<_> = batch
        .chunks(WIDTHS[0] / WIDTHS[3])
        .map(|x| (x[0] - x[1] + x[2] * x[3]) / 4.0)
        .collect();
    let mut network = Network::new(comm, comm.rank(), batch, &targets)?;
    comm.broadcast_fused(
        network.layers.iter_mut().map(|layer| &mut layer.parameters),
        0,
    )?;

    let mut losses = [0.0; 2];
    for step in 0..STEPS {
        network.forward()?;
        for layer in (0..network.layers.len()).rev() {
            network.backward(layer)?;
            // This runs beside the next layer's kernels. cudarc's events order it with its own.
            side.all_reduce_in_place(&mut network.layers[layer].gradients, ReduceOp::Avg)?;
        }
        network.descend(0.2)?;
        if step == 0 || step == STEPS - 1 {
            comm.synchronize()?;
            losses[usize::from(step > 0)] =
                comm.all_reduce_scalar(network.loss()?, ReduceOp::Avg)?;
        }
    }
    let mut weights = Vec::new();
    for layer in &network.layers {
        weights.extend(comm.stream().clone_dtoh(&layer.parameters.as_view())?);
    }
    Ok((weights, losses))
}
