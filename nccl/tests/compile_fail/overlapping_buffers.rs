//! No call or group writes what it also reads or writes elsewhere.
#![forbid(unsafe_code)]

use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, RecvFrom, ReduceOp, Result, SendTo};

fn input_is_output(comm: &Comm, mut buffer: CudaSlice<f32>) -> Result<()> {
    comm.all_reduce(&buffer.slice(..8), &mut buffer.slice_mut(4..12), ReduceOp::Sum) // E0502
}

fn received_twice(comm: &Comm, mut buffer: CudaSlice<f32>) -> Result<()> {
    nccl::group(|g| {
        g.add(comm, RecvFrom::new(&mut buffer, 0))?;
        g.add(comm, RecvFrom::new(&mut buffer, 1)) // E0499
    })
}

fn sent_and_received(comm: &Comm, mut buffer: CudaSlice<f32>) -> Result<()> {
    nccl::group(|g| {
        g.add(comm, RecvFrom::new(&mut buffer, 0))?;
        g.add(comm, SendTo::new(&buffer, 1)) // E0502
    })
}

fn main() {}
