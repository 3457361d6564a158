#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod broadcast;
mod checkpoint;
mod collective;
mod data_parallel;
mod experts;
mod folder;
mod linear;
mod norm;
mod order;
mod routing;
mod shared_rows;
mod storage;
mod tensor;

pub use candle_core;
pub use candle_nn;
pub use nccl;
pub use safetensors;

pub use broadcast::broadcast_tensors;
pub use checkpoint::{Checkpoint, Shard};
pub use data_parallel::DataParallel;
pub use experts::{Experts, NO_EXPERT, Received};
pub use linear::{ColumnParallelLinear, RowParallelLinear};
pub use storage::device;
pub use tensor::{TensorExt, recv};
