//! Device memory that NCCL knows in advance, and can therefore use without copies.
#![allow(unsafe_code)]

mod allocation;
pub(crate) mod block;
mod buffer;
mod feature;
mod one_sided;
mod regions;
mod registration;
mod staging;
mod window;

pub use block::MemoryKind;
pub use buffer::CommBuffer;
pub(crate) use feature::Memory;
pub use registration::RegisteredMemory;
