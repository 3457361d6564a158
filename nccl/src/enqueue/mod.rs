//! The only code that launches.

mod buffers;
pub(crate) mod check;
pub(crate) mod entry;
mod inbox_order;
mod kept_graph;
pub(crate) mod launch;
mod profiling;
mod replays;
mod staging;
