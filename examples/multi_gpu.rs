//! One thread drives every visible GPU, and gathers each one's share on all of them.

use nccl::{AllGather, Comm};

const SHARE: usize = 1024;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    let comms = Comm::all_devices()?;
    let size = comms.len();
    let whole = Vec::from_iter(1..=(size * SHARE) as u32);

    let mut buffers = Vec::new();
    for (comm, share) in comms.iter().zip(whole.chunks(SHARE)) {
        buffers.push((
            comm.stream().clone_htod(share)?,
            comm.stream().alloc_zeros(whole.len())?,
        ));
    }

    // Outside a group, the first GPU's call would wait for calls that this thread has yet to make.
    nccl::group(|group| {
        for (comm, (share, gathered)) in comms.iter().zip(&mut buffers) {
            group.add(comm, AllGather::new(&*share, gathered))?;
        }
        Ok(())
    })?;

    for (comm, (_, gathered)) in comms.iter().zip(&buffers) {
        comm.synchronize()?;
        let rank = comm.rank();
        if comm.stream().clone_dtoh(gathered)? != whole {
            return Err(format!("rank {rank} has wrong values").into());
        }
        println!("rank {rank} of {size}: has all {} values", whole.len());
    }
    Ok(())
}
