//! Safe multi-GPU collectives: NVIDIA's NCCL over cudarc buffers.

pub use cudarc;
