//! How a feature joins a communicator's launches, its waits and its end.

pub(crate) mod entry;
mod interface;
pub(crate) mod temporaries;

pub(crate) use interface::{Checked, Feature, Features, Joined};
