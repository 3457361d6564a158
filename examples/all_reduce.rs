//! Sums a buffer over all ranks.
//!
//! Alone it uses every visible GPU. Under mpirun, srun or torchrun, each process is one rank.

use nccl::launch::{Launch, Launcher};
use nccl::{AllReduce, Comm, ReduceOp};

const LEN: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let comms = match Launch::detect()?.launcher() {
        Launcher::Alone => Comm::all_devices()?,
        _ => vec![Comm::from_env()?],
    };

    let values = |rank: usize| Vec::from_iter((0..LEN).map(|i| (i + rank + 1) as f32));
    let mut buffers = Vec::new();
    for comm in &comms {
        buffers.push(comm.stream().clone_htod(&values(comm.rank()))?);
    }

    // One thread that drives several ranks must launch their calls together.
    nccl::group(|group| {
        for (comm, buffer) in comms.iter().zip(&mut buffers) {
            group.add(comm, AllReduce::in_place(buffer, ReduceOp::Sum))?;
        }
        Ok(())
    })?;

    for (comm, buffer) in comms.iter().zip(&buffers) {
        comm.synchronize()?;
        let (rank, size) = (comm.rank(), comm.size());
        let sums = comm.stream().clone_dtoh(buffer)?;
        if (0..LEN).any(|i| sums[i] != (size * i + size * (size + 1) / 2) as f32) {
            return Err(format!("rank {rank} has wrong sums").into());
        }
        println!(
            "rank {rank} of {size}: all {LEN} sums are right, starting {:?}",
            &sums[..3]
        );
    }
    Ok(())
}
