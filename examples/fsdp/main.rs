//! Trains on a 2 × 2 mesh: the weights are sharded along one axis and replicated along the other,
//! and each layer is gathered while the one before it computes. It checks the result against one
//! rank that trains on the whole batch. Then it shards four ways with `reproducible`, twice and on
//! different paths, and checks that both runs give the same bits.
//!
//! It starts four processes, which share the GPUs if there are fewer.

mod network;

use nccl::cudarc::driver::CudaSlice;
use nccl::{Bucket, Comm, MemoryKind::Plain, Mesh, ReduceOp::Avg};
use network::{LAYERS, Network, TENSORS};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const STEPS: usize = 20;

/// All of the communication. Returns this rank's shard of each layer, and each step's loss.
fn train(world: &Comm, mesh: &Mesh) -> Result<(Vec<CudaSlice<f32>>, Vec<f32>)> {
    let (mut network, side) = (Network::new(world), world.stream().fork()?);
    let (sharded, replicas) = (mesh["shard"].on(&side), mesh["replica"].on(&side));
    // Two buckets, since a gather into one half of a bucket would wait for work on the other.
    let bucket = || mesh["shard"].alloc_sharded_bucket::<f32>(&TENSORS, Plain);
    let (mut weights, mut gradients) = ([bucket()?, bucket()?], [bucket()?, bucket()?]);
    let mut shards = network.first_shards(&mut weights[0])?;
    let (mut averages, mut losses) = (shards.clone(), Vec::new());

    for _ in 0..STEPS {
        let fetch = |layer: usize, weights: &mut [Bucket<f32>; 2]| {
            sharded.all_gather(&shards[layer], &mut weights[layer % 2])
        };
        fetch(0, &mut weights)?;
        for layer in 0..LAYERS {
            if layer + 1 < LAYERS {
                fetch(layer + 1, &mut weights)?;
            }
            network.forward(&weights[layer % 2])?;
        }
        let loss = network.loss();
        for layer in (0..LAYERS).rev() {
            if layer > 0 {
                fetch(layer - 1, &mut weights)?;
            }
            network.backward(&weights[layer % 2], &mut gradients[layer % 2])?;
            sharded.reduce_scatter(&gradients[layer % 2], &mut averages[layer], Avg)?;
            replicas.all_reduce_in_place(&mut averages[layer], Avg)?;
        }
        mesh.axes().try_for_each(|(_, comm)| comm.synchronize())?;
        network.update(&mut shards, &averages)?;
        losses.push(world.all_reduce_scalar(loss, Avg)?);
    }
    Ok((shards, losses))
}

/// Returns the bits of this rank's weights.
fn train_reproducibly(world: &Comm, low_latency: bool) -> Result<Vec<u32>> {
    let options = Comm::builder().reproducible(true).low_latency(low_latency);
    let comm = options.split(world, Some(0), 0)?.ok_or("no communicator")?;
    let (shards, _) = train(&comm, &comm.mesh(&[("replica", 1), ("shard", 4)])?)?;
    let mut bits = Vec::new();
    for shard in &shards {
        bits.extend(
            comm.stream()
                .clone_dtoh(shard)?
                .into_iter()
                .map(f32::to_bits),
        );
    }
    Ok(bits)
}

fn train_and_check(world: Comm) -> Result {
    let mesh = world.mesh(&[("replica", 2), ("shard", 2)])?;
    let (shards, losses) = train(&world, &mesh)?;
    let alone = world
        .split(Some(world.rank()), 0)?
        .ok_or("no communicator")?;
    let (whole, _) = train(&alone, &alone.mesh(&[("replica", 1), ("shard", 1)])?)?;

    let (rank, stream) = (world.rank(), world.stream());
    for (shard, whole) in shards.iter().zip(&whole) {
        let (shard, whole) = (stream.clone_dtoh(shard)?, stream.clone_dtoh(whole)?);
        let expected = &whole[mesh["shard"].rank() * shard.len()..];
        if !shard
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-5)
        {
            return Err(format!("rank {rank}: the weights differ from one rank's").into());
        }
    }
    let (first, last) = (losses[0], losses[STEPS - 1]);
    if last > first / 2.0 {
        return Err(format!("rank {rank}: the loss only went from {first} to {last}").into());
    }
    if train_reproducibly(&world, true)? != train_reproducibly(&world, false)? {
        return Err(format!("rank {rank}: two reproducible runs differ").into());
    }
    println!(
        "rank {rank} of 4: loss {first:.4} to {last:.4}, its shards match one rank's weights, and \
         two reproducible runs have the same bits"
    );
    Ok(())
}

fn main() -> Result {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let gpus = nccl::device_count()?;
    Comm::builder().spawn_processes_on(&[0, 1, 2, 3].map(|rank| rank % gpus), train_and_check)
}
