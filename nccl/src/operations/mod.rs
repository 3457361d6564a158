//! One value type for each operation. Its size rule and its C call are written there, once.
#![allow(unsafe_code)]

mod all_gather;
mod all_reduce;
mod all_to_all;
mod barrier;
mod broadcast;
pub(crate) mod call;
mod gather;
pub(crate) mod launch_args;
pub(crate) mod lower;
pub(crate) mod own_kernels;
pub(crate) mod own_messages;
mod point_to_point;
mod reduce;
mod reduce_scatter;
mod scatter;
pub(crate) mod signature;
mod uneven;
pub(crate) mod validator;

pub use all_gather::AllGather;
pub use all_reduce::AllReduce;
pub use all_to_all::AllToAll;
pub use barrier::Barrier;
pub use broadcast::Broadcast;
pub use gather::Gather;
pub use lower::Operation;
pub use point_to_point::{RecvFrom, SendRecv, SendTo};
pub use reduce::Reduce;
pub use reduce_scatter::ReduceScatter;
pub use scatter::Scatter;
pub use uneven::{AllGatherUneven, AllToAllUneven, ReduceScatterUneven};
