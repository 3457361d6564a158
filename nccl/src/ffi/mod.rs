//! Thin wrappers that turn NCCL's and the CUDA driver's status codes into [`Error`](crate::Error).
#![allow(unsafe_code)]

pub(crate) mod comm;
pub(crate) mod cuda;
pub(crate) mod device;
mod early_launch;
pub(crate) mod graph;
pub(crate) mod local_kernels;
pub(crate) mod mapping;
pub(crate) mod memory;
mod module;
pub(crate) mod nccl;
pub(crate) mod packer;
pub(crate) mod peer_kernels;
pub(crate) mod pool;
pub(crate) mod stream_memory;
