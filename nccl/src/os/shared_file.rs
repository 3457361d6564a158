//! A file in `/dev/shm` that has a name only while a host's processes find it.
//!
//! A process that is killed meanwhile leaves the name behind. So each holds a shared lock on the
//! file, and removes the files on which nobody holds one.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, FlockOperation, fallocate, flock};
use rustix::io::retry_on_intr;

use super::exit::TemporaryName;

/// The file keeps the lock.
pub(crate) type SharedName = (TemporaryName, File);

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "nccl-rs-board-";

/// Maps the file for `key`, which holds so many `bytes` and starts as zeros.
pub(crate) fn map(key: u128, bytes: usize) -> io::Result<(MmapRaw, SharedName)> {
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        if (entry.file_name().as_encoded_bytes()).starts_with(PREFIX.as_bytes()) {
            let _ = remove_if_abandoned(&entry.path());
        }
    }
    let path = Path::new(FOLDER).join(format!("{PREFIX}{key:032x}"));
    for _ in 0..8 {
        let file = options().write(true).create(true).mode(0o600).open(&path)?;
        retry_on_intr(|| flock(&file, FlockOperation::LockShared))?;
        // Otherwise another process has just taken it for abandoned.
        if is_named(&file, &path)? {
            let name = TemporaryName::new(path);
            // A page that a full folder has no room for would end the process when it is touched.
            retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, bytes as u64))?;
            return Ok((MmapOptions::new().len(bytes).map_raw(&file)?, (name, file)));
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
    let file = options().open(path)?;
    if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    if is_named(&file, path)? {
        fs::remove_file(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_nobody_holds_is_removed() {
        let key = |number| u128::from(std::process::id()) << 8 | number;
        let path = |number| Path::new(FOLDER).join(format!("{PREFIX}{:032x}", key(number)));
        let held = map(key(0), 8).unwrap();
        fs::write(path(1), "").unwrap();
        drop(map(key(2), 8).unwrap());
        assert_eq!(
            [0, 1, 2].map(|number| path(number).exists()),
            [true, false, false]
        );
        drop(held);
        assert!(!path(0).exists());
    }
}
