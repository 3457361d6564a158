use nccl::ReduceOp;

fn main() -> nccl::Result<()> {
    // Starts a process for each GPU, or joins those of mpirun, srun or torchrun.
    nccl::spawn_processes(|comm| {
        let stream = comm.stream();
        let mut x = stream.clone_htod(&[comm.rank() as f32; 1024])?;
        comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
        comm.synchronize()?; // `Ok` means that the data is right
        println!("rank {} of {}: {}", comm.rank(), comm.size(), stream.clone_dtoh(&x)?[0]);
        Ok(())
    })
}
