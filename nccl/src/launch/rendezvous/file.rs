//! Meeting in a shared folder.

use std::fmt;
use std::path::PathBuf;

use super::attendance::{Participant, Sealed};
use super::kv_store;
use super::meeting::{Meeting, Rendezvous};
use crate::net::folder::PrivateFolder;
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

/// Meets in a folder that every rank can write to, as the same user.
///
/// The files lie in a subfolder that only that user can open. Those that a killed job left are
/// never taken, so one folder serves run after run. Jobs that use it at the same time each need a
/// [name](Self::job).
///
/// Files have mode 600, in a subfolder of mode 700 whose owner is checked. A missing folder is made with the
/// mode of the one above it. The files can be deleted when no job is running.
#[derive(Clone, Debug)]
pub struct FileRendezvous {
    folder: PathBuf,
    job: String,
}

impl FileRendezvous {
    /// Meets in `folder`, which is created when it is first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            job: String::new(),
        }
    }

    /// Names the job. Ranks that give another name are never seen.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = name.into();
        self
    }

    pub(crate) fn open(&self) -> Result<PrivateFolder> {
        Ok(PrivateFolder::within(&self.folder)
            .map_err(|error| LaunchError::channel(self, error))?)
    }
}

impl Sealed for FileRendezvous {
    fn attend(&self, participant: &Participant<'_>) -> Result<UniqueId> {
        kv_store::meet(&mut self.open()?, self, &self.job, participant)
    }

    fn record_folder(&self) -> PathBuf {
        self.folder.clone()
    }
}

impl Rendezvous for FileRendezvous {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        self.attend(&Participant::new(meeting, make_id))
    }
}

impl fmt::Display for FileRendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the folder {}", self.folder.display())
    }
}
