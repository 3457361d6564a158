//! Moving bytes between processes: sockets, stores and the launchers' own channels. Nothing here
//! knows of GPUs, or of what the bytes mean.

pub(crate) mod folder;
pub(crate) mod os;
pub(crate) mod pmi;
pub(crate) mod pmix;
pub(crate) mod signing;
pub(crate) mod socket;
pub(crate) mod store;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod torch;
