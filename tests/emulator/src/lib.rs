//! The CUDA driver and NCCL calls that nccl uses, on host memory.
