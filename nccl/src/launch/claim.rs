//! Keeping a rank's child processes, which inherit its variables, from meeting in its place.
//!
//! A process that goes to meet keeps an empty file in memory open, named after its rank and job.
//! Its descendants find that name under `/proc`. A wrapper script or a supervisor holds none.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::net::os::ancestors;
use crate::os::mutex::lock;
use crate::types::digest::Digest;
use crate::types::launch_error::LaunchError;

static HELD: Mutex<BTreeMap<String, OwnedFd>> = Mutex::new(BTreeMap::new());

/// One rank of one job.
pub(super) struct Claim(String);

impl Claim {
    /// Takes the values that tell this rank from all others.
    pub fn of<'a>(values: impl IntoIterator<Item = Option<&'a str>>) -> Self {
        let add = |digest: Digest, value: Option<&str>| {
            let value = value.unwrap_or_default();
            digest.number(value.len()).bytes(value.as_bytes())
        };
        let digest = values.into_iter().fold(Digest::of(&[]), add);
        Self(format!("nccl-rs-rank-{:032x}", digest.value()))
    }

    /// Holds the rank, unless an ancestor does.
    pub fn take(self) -> Result<(), LaunchError> {
        let mut same_job = ancestors().take_while(|&process| !is_hydra(process));
        if let Some(process) = same_job.find(|&process| self.is_held_by(process)) {
            return Err(LaunchError::environment(format!(
                "this process inherited its rank from process {process}, which has already joined \
                 as that rank. Start it with NCCL_RS_LAUNCHER=none to run alone, or with an \
                 NCCL_RS_JOB of their own if every rank's child is to join a second job"
            )));
        }
        self.hold();
        Ok(())
    }

    /// Holds the rank until the process ends. If that fails, only the check is lost.
    pub fn hold(self) {
        let mut held = lock(&HELD);
        if !held.contains_key(&self.0)
            && let Ok(file) = memfd_create(&self.0, MemfdFlags::CLOEXEC)
        {
            held.insert(self.0, file);
        }
    }

    fn is_held_by(&self, process: u32) -> bool {
        let files = fs::read_dir(format!("/proc/{process}/fd"));
        let mut targets = (files.into_iter().flatten().flatten())
            .filter_map(|file| fs::read_link(file.path()).ok());
        targets.any(|target| target.to_string_lossy().contains(&self.0))
    }
}

/// Hydra gives no job id, so the ranks of an mpiexec that a rank runs look like the outer ones.
fn is_hydra(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/comm")).is_ok_and(|name| name.contains("pmi_proxy"))
}
