//! Raw bindings to NVIDIA's NCCL.
