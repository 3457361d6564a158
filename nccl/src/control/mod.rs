//! What a communicator's ranks tell each other on the host, so that a wait can be trusted.
//! `docs/control.md` explains the protocol. Nothing here calls NCCL or the driver.

mod board;
mod call;
mod channel;
mod connecting;
mod connections;
mod ends;
mod failing;
mod gpu;
mod id;
mod joining;
mod lanes;
mod launching;
mod leaving;
mod links;
mod node;
mod nodes;
mod notes;
mod process;
mod query;
mod registering;
mod registrar;
mod roster;
mod shared;
mod sockets;
mod stalls;
#[cfg(test)]
mod tests;
mod wire;
mod word;

pub(crate) use call::{Call, Label, Place};
pub(crate) use channel::Channel;
pub(crate) use gpu::Unfinished;
pub(crate) use joining::{Joining, open_registrar};
pub(crate) use lanes::LaneId;
pub(crate) use launching::{Calls, Launching};
pub(crate) use roster::{Gpu, Own};
pub(crate) use stalls::Need;
pub(crate) use wire::{End, Failure, FailureKind};
