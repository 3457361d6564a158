//! The profile file, which has a JSON value on each line. `nccl-doctor` compiles this file too.

use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "nccl-profile";
pub const VERSION: u64 = 1;

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct Header {
    pub format: String,
    pub version: u64,
    pub communicator: String,
    pub name: Option<String>,
    pub rank: usize,
    pub size: usize,
    pub world_rank: usize,
    pub host: String,
    /// In nanoseconds since 1970.
    pub start: u64,
}

/// What launches have in common. Each later object is one, and they are numbered from 0.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub call: String,
    pub file: String,
    pub line: u32,
    pub bytes: u64,
    pub bus_bytes: u64,
}

/// Each array is a launch: its site, its stream, its number among the calls that wait for all ranks
/// or else 0, and how many launches went untimed before it. Then come the nanoseconds from the start
/// at which it was enqueued, began and ended.
pub type Row = (u32, u32, u64, u32, i64, i64, i64);
