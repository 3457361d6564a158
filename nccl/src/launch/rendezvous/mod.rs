//! The ways in which ranks share an id.
//!
//! PMI and PMIx have a barrier of their own. Over TCP, files and torchrun's store, one rank is the
//! server and the others are its clients: `attendance` tracks who came, and `wire` has the messages.

pub(super) mod agent_store;
pub(super) mod attendance;
pub(super) mod file;
mod kv_store;
mod launcher_channel;
pub(super) mod meeting;
pub(super) mod pmi;
pub(super) mod pmix;
pub(super) mod tcp;
mod tcp_server;
pub(super) mod torch;
pub(super) mod wire;
