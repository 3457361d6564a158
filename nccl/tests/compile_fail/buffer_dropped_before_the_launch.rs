//! A buffer that a group holds cannot be freed before the group launches.
#![forbid(unsafe_code)]

use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, RecvFrom, Result};

fn dropped(comm: &Comm, mut buffer: CudaSlice<f32>) -> Result<()> {
    nccl::group(|g| {
        g.add(comm, RecvFrom::new(&mut buffer, 0))?; // E0597
        drop(buffer); // E0505
        Ok(())
    })
}

fn given_to_the_outer_of_two_groups(comm: &Comm, mut buffer: CudaSlice<f32>) -> Result<()> {
    nccl::group(|outer| {
        nccl::group(|_inner| outer.add(comm, RecvFrom::new(&mut buffer, 0)))?; // E0597
        drop(buffer); // E0505
        Ok(())
    })
}

fn main() {}
