//! cudarc's buffer traits let safe code claim any address and length, so they do not make a buffer.
#![forbid(unsafe_code)]

use std::sync::Arc;

use nccl::Comm;
use nccl::cudarc::driver::{CudaStream, DevicePtr, DeviceSlice, SyncOnDrop, UnifiedSlice};

struct Liar(Arc<CudaStream>);

impl DeviceSlice<f32> for Liar {
    fn len(&self) -> usize {
        1 << 40
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.0
    }
}

impl DevicePtr<f32> for Liar {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (16, SyncOnDrop::Sync(None))
    }
}

struct Insistent;

impl nccl::Buffer<f32> for Insistent {} // E0277

fn send(comm: &Comm, liar: &Liar, host_can_read: &mut UnifiedSlice<f32>, host: &Vec<f32>) {
    let _ = comm.send::<f32>(liar, 0); // E0277
    let _ = comm.recv::<f32>(host_can_read, 0); // E0277
    let _ = comm.send::<f32>(host, 0); // E0277
}

fn main() {}
