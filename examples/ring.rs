//! Passes every rank's buffer once around a ring: `mpirun -n 4 ring`.

use nccl::Comm;

const LEN: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let comm = Comm::from_env()?;
    let (rank, size, stream) = (comm.rank(), comm.size(), comm.stream());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    let values = |rank: usize| Vec::from_iter((0..LEN).map(|i| (rank * LEN + i) as u64));
    let mut outgoing = stream.clone_htod(&values(rank))?;
    let mut incoming = stream.alloc_zeros(LEN)?;

    for hop in 1..=size {
        // With a `send` and then a `recv`, every rank would wait for the next one to receive.
        comm.send_recv(&outgoing, &mut incoming, next, previous)?;
        comm.synchronize()?;
        if stream.clone_dtoh(&incoming)? != values((rank + size - hop) % size) {
            return Err(format!("rank {rank} has wrong values after hop {hop}").into());
        }
        std::mem::swap(&mut outgoing, &mut incoming);
    }
    println!("rank {rank} of {size}: has seen every rank's values, and has its own back");
    Ok(())
}
