//! What is known of a communicator. Nothing here starts a thread, waits for a peer or launches.

pub(crate) mod comm_state;
mod current_launch;
pub(crate) mod health;
pub(crate) mod history;
pub(crate) mod host_scratch;
pub(crate) mod progress;
pub(crate) mod queue;
pub(crate) mod resources;
pub(crate) mod settings;
pub(crate) mod target;
