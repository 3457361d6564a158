//! Reading a profile file, and finding the same call in several.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

pub use self::format::Site;
use self::format::{Header, Row};
use super::super::files;

#[path = "../../../diagnostics/profile/format.rs"]
mod format;

const LONGEST_LINE: u64 = 1 << 16;

pub struct Profile {
    pub header: Header,
    pub sites: Vec<Site>,
    pub launches: Vec<Launch>,
    pub untimed: u64,
}

/// Its times are microseconds from the header's start.
pub struct Launch {
    pub site: u32,
    pub stream: u32,
    /// Its number among the calls that wait for all ranks, or 0.
    pub barrier: u64,
    pub enqueued: f64,
    pub began: f64,
    pub ended: f64,
}

impl Launch {
    pub fn duration(&self) -> f64 {
        self.ended - self.began
    }
}

impl Site {
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

impl Profile {
    pub fn read(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let (mut file, mut line) = (BufReader::new(files::open(path)?), Vec::new());
        let mut number = 0_u64;
        // Reads the next line that is not blank, and gives its number.
        let mut next = |line: &mut Vec<u8>| loop {
            line.clear();
            number += 1;
            match (&mut file).take(LONGEST_LINE).read_until(b'\n', line)? as u64 {
                0 => return Ok(None),
                LONGEST_LINE => return Err(std::io::Error::other("no profile has so long a line")),
                _ if line.trim_ascii().is_empty() => {}
                _ => return Ok(Some(number)),
            }
        };
        next(&mut line)?;
        let first: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        if first["format"] != format::FORMAT {
            return Err("it is not a profile".into());
        } else if first["version"] != format::VERSION {
            let version = &first["version"];
            return Err(format!(
                "its format has version {version}, which takes a newer nccl-doctor"
            )
            .into());
        }
        let mut profile = Self {
            header: serde_json::from_value(first)?,
            sites: Vec::new(),
            launches: Vec::new(),
            untimed: 0,
        };
        while let Some(number) = next(&mut line)? {
            let Err(why) = profile.add(line.trim_ascii()) else {
                continue;
            };
            // A job that was killed may have left half of its last line.
            let is_cut = why.downcast_ref().is_some_and(serde_json::Error::is_eof);
            if !is_cut || next(&mut line)?.is_some() {
                return Err(format!("line {number}: {why}").into());
            }
        }
        profile.launches.shrink_to_fit();
        Ok(profile)
    }

    fn add(&mut self, line: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
        if line.starts_with(b"{") {
            self.sites.push(serde_json::from_slice(line)?);
            return Ok(());
        }
        let (site, stream, barrier, untimed, enqueued, began, ended): Row =
            serde_json::from_slice(line)?;
        if site as usize >= self.sites.len() {
            return Err(format!("no site {site} comes before it").into());
        }
        let [enqueued, began, ended] = [enqueued, began, ended].map(|time| time as f64 / 1e3);
        self.untimed += u64::from(untimed);
        self.launches.push(Launch {
            site,
            stream,
            barrier,
            enqueued,
            began,
            ended,
        });
        Ok(())
    }

    pub fn site(&self, launch: &Launch) -> &Site {
        &self.sites[launch.site as usize]
    }

    /// The communicator's.
    pub fn label(&self) -> String {
        let Header {
            communicator, name, ..
        } = &self.header;
        (name.as_ref()).map_or_else(
            || communicator.clone(),
            |name| format!("{communicator} ({name:?})"),
        )
    }
}

/// Visits each call that waits for all ranks and that all of `ranks` have timed, with their launches.
pub fn each_barrier<'p>(ranks: &'p [Profile], mut visit: impl FnMut(&[&'p Launch])) {
    let barriers = |rank: &'p Profile| rank.launches.iter().filter(|launch| launch.barrier > 0);
    let mut cursors = Vec::from_iter(ranks.iter().map(|rank| barriers(rank).peekable()));
    let mut launches = Vec::new();
    for &Launch { barrier, .. } in barriers(&ranks[0]) {
        launches.clear();
        launches.extend(cursors.iter_mut().map_while(|cursor| {
            while cursor.next_if(|launch| launch.barrier < barrier).is_some() {}
            cursor.next_if(|launch| launch.barrier == barrier)
        }));
        if launches.len() == ranks.len() {
            visit(&launches);
        }
    }
}

/// Of an even number of values, the greater of the middle two. It reorders them.
pub fn median(values: &mut [f64]) -> f64 {
    *values
        .select_nth_unstable_by(values.len() / 2, f64::total_cmp)
        .1
}
