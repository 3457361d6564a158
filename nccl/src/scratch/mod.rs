//! Memory that this crate keeps for itself.
#![allow(unsafe_code)]

pub(crate) mod pool;
pub(crate) mod stream_memory;
pub(crate) mod words;
