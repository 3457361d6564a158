//! Reading call history files.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::format::{Call, History};
use super::files::{self, unreadable};
use super::report::Check;

#[path = "../../supervise/history_format.rs"]
mod format;

/// A full ring takes under a megabyte.
const LARGEST_FILE: u64 = 16 << 20;
const MOST_RANKS: usize = 1 << 20;

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.signature, self.file, self.line)
    }
}

impl History {
    /// The oldest unfinished call and the others of its group, as far as the ring still has them.
    pub fn stuck_calls(&self) -> &[Call] {
        let Some(first) = self.first_unfinished else {
            return &[];
        };
        let group_of = |call: &Call| call.group.unwrap_or(call.sequence);
        // A long group may have pushed its own start out of the ring.
        let oldest = self.calls.iter().find(|call| call.sequence >= first);
        let group = oldest.map(group_of).filter(|&group| group <= first);
        (self.calls.chunk_by(|a, b| group_of(a) == group_of(b)))
            .find(|calls| Some(group_of(&calls[0])) == group)
            .unwrap_or_default()
    }

    pub fn stuck_call(&self) -> Option<&Call> {
        self.stuck_calls().first()
    }

    /// Orders one rank's histories. Version 1 has no time, and two may share a millisecond.
    pub fn moment(&self) -> impl Ord + use<> {
        let made = self.calls.last().map(|call| call.sequence);
        let finished = self.first_unfinished.unwrap_or(u64::MAX);
        (self.time.clone(), made, finished)
    }

    /// Where it ran, if the file says.
    pub fn place(&self) -> Option<String> {
        let (rank, host) = (self.world_rank?, self.host.as_ref()?);
        Some(format!(
            "rank {} is world rank {rank}, on {host}, and saved this at {}",
            self.rank,
            self.time.as_ref()?
        ))
    }

    /// How many collectives it has made, unless messages have pushed them all out of the ring.
    pub fn collectives(&self) -> Option<usize> {
        let is_whole = self.calls.first().is_none_or(|call| call.sequence == 1);
        let last = self.calls.iter().rev().find_map(|call| call.collective);
        last.or(is_whole.then_some(0))
    }

    fn read(path: &Path) -> Result<Self, String> {
        let mut bytes = Vec::new();
        files::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(format!(
                "no call history is over {} MiB",
                LARGEST_FILE >> 20
            ));
        }
        let document: Value = serde_json::from_slice(&bytes)
            .map_err(|error| format!("it is not whole JSON: {error}"))?;
        if document["format"] != format::FORMAT {
            return Err("it is not a call history".into());
        }
        if !(1..=format::VERSION).any(|known| document["version"] == known) {
            let version = &document["version"];
            return Err(format!(
                "its format has version {version}, which takes a newer nccl-doctor"
            ));
        }
        let history: Self = serde_json::from_slice(&bytes).map_err(|error| error.to_string())?;
        if history.rank >= history.size || history.size > MOST_RANKS {
            return Err(format!(
                "no communicator has a rank {} of {}",
                history.rank, history.size
            ));
        }
        Ok(history)
    }
}

/// The histories in these files, and a problem for each that cannot be read.
pub fn read_all(files: &BTreeSet<PathBuf>) -> (Vec<History>, Vec<Check>) {
    let (mut histories, mut problems) = (Vec::new(), Vec::new());
    for file in files {
        match History::read(file) {
            Ok(history) => histories.push(history),
            Err(why) => problems.push(unreadable(file, why)),
        }
    }
    (histories, problems)
}
