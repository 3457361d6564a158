//! CUDA graphs: recording calls once and launching them all again at the cost of one, and what any
//! capture needs of a communicator.
#![allow(unsafe_code)]

mod buffers;
mod capture;
mod feature;
mod kept;
mod recorder;
mod recording;
mod replay;
mod shared;

pub use buffers::GraphBuffers;
pub(crate) use feature::Graphs;
pub use recorder::Recorder;
pub use replay::Graph;
pub use shared::{SharedBuffers, SharedBuffersGuard};
