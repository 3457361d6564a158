//! The call history file. `nccl-doctor` compiles this file too, to read it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "nccl-call-history";
/// Version 1 lacks the fields that have a default.
pub const VERSION: u64 = 2;

/// One rank's recent calls.
#[derive(Serialize, Deserialize)]
pub struct History {
    pub format: String,
    pub version: u64,
    /// The same text on all of its ranks.
    pub communicator: String,
    pub rank: usize,
    pub size: usize,
    #[serde(default)]
    pub device: usize,
    #[serde(default)]
    pub nccl_version: String,
    /// The builder's name for the communicator.
    #[serde(default)]
    pub name: Option<String>,
    #[serde(default)]
    pub world_rank: Option<usize>,
    #[serde(default)]
    pub host: Option<String>,
    /// When the file was written.
    #[serde(default)]
    pub time: Option<String>,
    /// For each peer, all sends to it and all receives from it. Null once one was in a graph.
    #[serde(default)]
    pub messages: Option<BTreeMap<usize, [u64; 2]>>,
    /// The error.
    pub reason: String,
    /// The `sequence` of the oldest call not known to have finished.
    pub first_unfinished: Option<u64>,
    pub calls: Vec<Call>,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    /// Counts this rank's calls from 1.
    pub sequence: u64,
    /// Its number among the collectives, which all ranks count alike from 1. Null for other calls.
    pub collective: Option<usize>,
    /// The `sequence` of the first call of its group.
    #[serde(default)]
    pub group: Option<u64>,
    /// When it was made, to within 50 ms.
    #[serde(default)]
    pub time: Option<String>,
    #[serde(rename = "call")]
    pub signature: String,
    /// This and the next are a message's peers.
    pub sends_to: Option<usize>,
    pub receives_from: Option<usize>,
    pub file: String,
    pub line: u32,
}
