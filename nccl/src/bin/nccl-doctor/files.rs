//! Finding the files that a job has left.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use walkdir::{DirEntry, WalkDir};

use super::report::Check;

#[derive(Default)]
pub struct Files {
    pub histories: BTreeSet<PathBuf>,
    pub profiles: BTreeSet<PathBuf>,
    pub problems: Vec<Check>,
    /// Links can give one file several paths.
    identities: BTreeSet<(u64, u64)>,
}

pub fn unreadable(path: &Path, why: impl Display) -> Check {
    let fix =
        "give the files that the job wrote to the folder in NCCL_RS_HISTORY_DIR or NCCL_RS_PROFILE";
    Check::new("file", path.display()).problem(why, fix)
}

/// The file's text, without a byte-order mark.
pub fn open(path: &Path) -> io::Result<impl Read> {
    File::open(path).map(DecodeReaderBytes::new)
}

impl Files {
    /// Each of `paths` is a file, or a folder that is searched to any depth and through links.
    pub fn at(paths: &[PathBuf]) -> Self {
        let mut files = Self::default();
        for path in paths {
            let mut has_any = false;
            for entry in WalkDir::new(path).follow_links(true).sort_by_file_name() {
                match entry.and_then(|entry| files.add(&entry)) {
                    Ok(is_ours) => has_any |= is_ours,
                    // The folder that it leads back to is being searched.
                    Err(error) if error.loop_ancestor().is_some() => {}
                    Err(error) => {
                        let check = unreachable(error.path().unwrap_or(path), &error);
                        has_any |= check.has_problem();
                        files.problems.push(check);
                    }
                }
            }
            if !has_any {
                let why = "it holds no nccl-history-*.json or nccl-profile-*.jsonl";
                files.problems.push(unreadable(path, why));
            }
        }
        files
    }

    pub fn contains(&self, path: &Path) -> bool {
        (path.metadata()).is_ok_and(|file| self.identities.contains(&identity(&file)))
    }

    /// Returns whether it is one of ours. A file that the user has named may be called anything.
    fn add(&mut self, entry: &DirEntry) -> walkdir::Result<bool> {
        let has_named = entry.depth() == 0;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is = |start, end| (has_named || name.starts_with(start)) && name.ends_with(end);
        let kind = if entry.file_type().is_dir() {
            return Ok(false);
        } else if is("nccl-profile-", ".jsonl") {
            &mut self.profiles
        } else if has_named || is("nccl-history-", ".json") {
            &mut self.histories
        } else {
            return Ok(false);
        };
        if self.identities.insert(identity(&entry.metadata()?)) {
            kind.insert(entry.path().into());
        }
        Ok(true)
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

/// A broken link in a folder may have been a host's files, or nothing of ours.
fn unreachable(path: &Path, error: &walkdir::Error) -> Check {
    if error.depth() > 0 && path.is_symlink() && !path.exists() {
        let fix = "if it stands for a host's files, mount or copy them, or their ranks seem silent";
        Check::new("file", path.display()).warning("this link leads nowhere", fix)
    } else {
        unreadable(path, error)
    }
}
