//! Every way to make a communicator.

mod features;
mod from_raw;
mod grow;
mod id;
mod init;
mod mesh;
mod neighbours;
mod pending;
mod precautions;
mod second;
mod shrink;
mod split;
mod start;
mod used_ids;

pub use mesh::Mesh;
