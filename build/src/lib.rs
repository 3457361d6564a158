//! Finds CUDA and NCCL, or builds NCCL, for `nccl-sys`.
//!
//! This crate is a part of `nccl-sys`, which pins its exact version. It has no stable API.

#![forbid(unsafe_code)]

#[cfg(feature = "bindgen")]
pub mod bindings;
mod version;

pub use version::{ParseVersionError, Version};
