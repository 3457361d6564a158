//! Waiting for a communicator's work, watching it, and ending it.

pub(crate) mod abort;
pub(crate) mod close;
pub(crate) mod completion;
pub(crate) mod diagnosis;
pub(crate) mod history_file;
mod history_format;
pub(crate) mod history_keeper;
pub(crate) mod locking;
pub(crate) mod management;
pub(crate) mod polling;
pub(crate) mod profile_keeper;
pub(crate) mod registry;
pub(crate) mod scope;
pub(crate) mod wait;
pub(crate) mod watchdog;
