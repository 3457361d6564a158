//! A program that already uses MPI adds NCCL, and checks one sum against the other.
//!
//! `cargo build --example with_mpi --features mpi`, then `mpirun -n 2 with_mpi`.

use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};
use nccl::{Comm, ReduceOp};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let universe = mpi::initialize().ok_or("MPI is initialised already")?;
    let world = universe.world();
    if let Err(error) = compare_sums(&world) {
        // Returning would finalize MPI, which waits for ranks that are waiting for this one.
        eprintln!("rank {}: {error}", world.rank());
        world.abort(1);
    }
    Ok(())
}

fn compare_sums(world: &impl Communicator) -> Result<(), Box<dyn std::error::Error>> {
    let comm = Comm::from_mpi(world)?;
    let values = Vec::from_iter((0..4096).map(|i| i * (world.rank() + 1)));

    let mut on_gpu = comm.stream().clone_htod(&values)?;
    comm.all_reduce_in_place(&mut on_gpu, ReduceOp::Sum)?;
    comm.synchronize()?;

    let mut on_host = vec![0; values.len()];
    world.all_reduce_into(&values[..], &mut on_host[..], SystemOperation::sum());

    if comm.stream().clone_dtoh(&on_gpu)? != on_host {
        return Err("NCCL's sums differ from MPI's".into());
    }
    println!(
        "rank {} of {}: NCCL's sums equal MPI's",
        comm.rank(),
        comm.size()
    );
    Ok(())
}
