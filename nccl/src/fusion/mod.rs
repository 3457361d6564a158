//! One call for many buffers: by packing them, or by allocating them together.
#![allow(unsafe_code)]

mod bucket;
mod collective;
mod fused;
mod packer;
mod plan;
mod rounds;

pub use bucket::Bucket;
pub(crate) use rounds::Fusion;
