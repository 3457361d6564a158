//! Thin wrappers that turn NCCL's and the CUDA driver's status codes into [`Error`](crate::Error).
#![allow(unsafe_code)]

pub(crate) mod comm;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod early_launch;
pub(crate) mod graph;
#[cfg(test)]
pub(crate) mod layout;
pub(crate) mod mapping;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod nccl;
pub(crate) mod nvml;
pub(crate) mod pool;
pub(crate) mod queue;
