//! A file in `/dev/shm` that has a name only while a host's processes find it.
//!
//! A process that is killed meanwhile leaves the name behind. So each holds a shared lock on the
//! file, and removes the files on which nobody holds one.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

use super::exit::TemporaryName;
use crate::types::digest::Digest;

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "nccl-rs-";

/// Each process appends this, so the first byte exists and has a line to itself. The word tells the
/// file from those of releases that take no lock.
const GREETING: &[u8] = b"\n\nlocked\n";

/// Opens the file for `key`, to read and to append to. Processes that NCCL is told to take for
/// several hosts get a file each.
pub(crate) fn open(key: Digest) -> io::Result<(File, TemporaryName)> {
    let host = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
    let key = key.bytes(host.as_encoded_bytes()).value();
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        if (entry.file_name().as_encoded_bytes()).starts_with(PREFIX.as_bytes()) {
            let _ = remove_if_abandoned(&entry.path());
        }
    }
    let path = Path::new(FOLDER).join(format!("{PREFIX}{key:032x}"));
    for _ in 0..8 {
        let mut file = options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        let is_locked = retry_on_intr(|| flock(&file, FlockOperation::LockShared)).is_ok();
        // Otherwise another process has just taken it for abandoned.
        if is_named(&file, &path)? {
            let name = TemporaryName::new(path);
            file.write_all(if is_locked { GREETING } else { &GREETING[..2] })?;
            return Ok((file, name));
        }
    }
    Err(io::Error::other("another program keeps removing the file"))
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    (options.read(true)).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn is_named(file: &File, path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        named => Ok(named?.ino() == file.metadata()?.ino()),
    }
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let (file, mut start) = (options().open(path)?, [0; GREETING.len()]);
    if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    file.read_exact_at(&mut start, 0)?;
    if start[1..] == GREETING[1..] && is_named(&file, path)? {
        fs::remove_file(path)?;
    }
    Ok(())
}
