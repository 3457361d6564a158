//! [`Comm`], its builder, and its calls.

mod abort_handle;
mod builder;
mod collectives;
mod communicator;
pub(crate) mod config;
mod connect;
mod group;
mod host_values;
mod options;
mod raw;
mod suspend;
mod uneven;

pub use abort_handle::AbortHandle;
pub use builder::CommBuilder;
pub use communicator::Comm;
pub use config::{CtaPolicy, GraphUsage, HostCftMode, NvlsHostMode};
pub use connect::{connect, connect_with};
pub use group::{Group, group};
pub use suspend::MemoryStats;
