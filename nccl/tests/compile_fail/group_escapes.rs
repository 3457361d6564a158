//! A group cannot be forgotten or kept, so it always ends.
#![forbid(unsafe_code)]

use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, RecvFrom, Result};

fn forgotten(comm: &Comm, buffer: &mut CudaSlice<f32>) -> Result<()> {
    nccl::group(|g| {
        g.add(comm, RecvFrom::new(buffer, 0))?;
        std::mem::forget(*g); // E0507
        Ok(())
    })
}

fn kept() -> Result<()> {
    let mut kept = Vec::new();
    nccl::group(|g| Ok(kept.push(g))) // E0521
}

fn main() {}
