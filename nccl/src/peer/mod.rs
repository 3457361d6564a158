//! This crate's own kernels: the mapped memory that they share, a file for each algorithm, and the
//! set-up in which the ranks test and time them, and agree on the sizes that take them.
#![allow(unsafe_code)]

mod conditions;
mod distance;
mod feature;
mod inboxes;
mod launcher;
mod local;
mod methods;
mod norm;
mod order;
mod ordered;
mod ordered_gather;
mod ordered_parts;
mod self_test;
mod set_up;
mod side_streams;
mod sizes;
#[cfg(test)]
mod tests;
mod timing;
mod trial;
mod windows;

pub(crate) use feature::Peer;
pub(crate) use inboxes::{COUNTERS_BYTES, Peers};
pub(crate) use launcher::{
    PIECE_BYTES, STRIPE_BYTES, WARP, grid_for_packets, packet_bytes, threads_for_pieces,
    type_number,
};
pub use norm::AllReduceAddRmsNorm;
pub(crate) use set_up::{load, set_up};
