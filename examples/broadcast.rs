//! Copies the last rank's buffer to all ranks.
//!
//! Alone it uses every visible GPU. Under mpirun, srun or torchrun, each process is one rank.

use nccl::launch::{Launch, Launcher};
use nccl::{Broadcast, Comm};

const LEN: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let comms = match Launch::detect()?.launcher() {
        Launcher::Alone => Comm::all_devices()?,
        _ => vec![Comm::from_env()?],
    };
    let size = comms[0].size();
    let root = size - 1;

    let values = |rank: usize| Vec::from_iter((0..LEN).map(|i| (rank * LEN + i) as u64));
    let mut buffers = Vec::new();
    for comm in &comms {
        buffers.push(comm.stream().clone_htod(&values(comm.rank()))?);
    }

    // One thread that drives several ranks must launch their calls together.
    nccl::group(|group| {
        for (comm, buffer) in comms.iter().zip(&mut buffers) {
            group.add(comm, Broadcast::in_place(buffer, root))?;
        }
        Ok(())
    })?;

    for (comm, buffer) in comms.iter().zip(&buffers) {
        comm.synchronize()?;
        let rank = comm.rank();
        if comm.stream().clone_dtoh(buffer)? != values(root) {
            return Err(format!("rank {rank} has wrong values").into());
        }
        println!("rank {rank} of {size}: has all {LEN} values of rank {root}");
    }
    Ok(())
}
