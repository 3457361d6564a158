//! NCCL's faults, and which of them a communicator must work around.

mod table;
#[cfg(test)]
mod tests;
pub(crate) mod variables;

pub(crate) use table::{Fault, Setup, Workarounds};
