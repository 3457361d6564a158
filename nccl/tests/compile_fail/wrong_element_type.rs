//! An element is one of NCCL's own types, and the same throughout a call.

use nccl::cudarc::driver::{CudaSlice, DeviceRepr, ValidAsZeroBits};
use nccl::{Comm, DataType, PreMulSum, ReduceOp};

#[derive(Clone, Copy)]
struct Byte(u8);

unsafe impl DeviceRepr for Byte {}
unsafe impl ValidAsZeroBits for Byte {}

impl nccl::Element for Byte { // E0277
    const DATA_TYPE: DataType = DataType::F64;
}

fn not_every_bit_pattern_is_valid(comm: &Comm, flags: &mut CudaSlice<bool>, text: &mut CudaSlice<char>) {
    let _ = comm.recv(flags, 0); // E0277
    let _ = comm.recv(text, 0); // E0277
}

fn mixed(comm: &Comm, narrow: &mut CudaSlice<f32>, wide: &CudaSlice<f64>) {
    let _ = comm.all_reduce::<f64>(wide, narrow, ReduceOp::Sum); // E0277
    let _ = comm.all_reduce_in_place::<f32>(narrow, PreMulSum(0.5_f64)); // E0277
}

fn read_only(comm: &Comm, shared: &CudaSlice<f32>) {
    let _ = comm.recv::<f32>(&mut shared.as_view(), 0); // E0277
}

fn main() {}
