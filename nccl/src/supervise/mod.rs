//! Waiting for a communicator's work, watching it, and ending it.

pub(crate) mod abort;
mod awaited;
pub(crate) mod close;
pub(crate) mod completion;
pub(crate) mod diagnosis;
pub(crate) mod history_file;
mod history_format;
pub(crate) mod locking;
pub(crate) mod management;
pub(crate) mod peers;
pub(crate) mod polling;
pub(crate) mod progress_thread;
pub(crate) mod registry;
pub(crate) mod room;
pub(crate) mod scope;
pub(crate) mod supervisor;
pub(crate) mod wait;
mod watchdog;
