//! A folder as a store.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::os::nonce;
use super::store::KvStore;

/// No message of ours is longer.
const READ_LIMIT: u64 = 4096;

/// A folder in which no other user can read, write or create a file.
pub(crate) struct PrivateFolder {
    path: PathBuf,
    messages_sent: u32,
}

impl PrivateFolder {
    pub fn within(parent: &Path) -> io::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let path = parent.join(format!("nccl-rs-{user}"));
        create_like_parent(parent)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        let found = fs::symlink_metadata(&path)?;
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            let path = path.display();
            return Err(io::Error::other(format!(
                "{path} is not a folder private to this user. Remove it, or choose another"
            )));
        }
        Ok(Self {
            path,
            messages_sent: 0,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails with `AlreadyExists` for all callers but the first.
    pub fn create(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.path.join(name))?
            .write_all(contents)
    }

    pub fn read_up_to(&self, name: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        // Opening the folder makes an NFS client forget that the file was not there last time.
        File::open(&self.path)?;
        let mut contents = Vec::new();
        match File::open(self.path.join(name))
            .and_then(|file| file.take(limit).read_to_end(&mut contents))
        {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                Ok(None)
            }
            read => read.map(|_| Some(contents)),
        }
    }

    fn messages_in(&self, inbox: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            names.extend(
                entry?
                    .file_name()
                    .into_string()
                    .ok()
                    .filter(|name| name.starts_with(inbox)),
            );
        }
        names.sort();
        Ok(names)
    }
}

/// A new folder gets the mode of the one that it is in, so whoever could make it can use it.
fn create_like_parent(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else {
        return Ok(());
    };
    create_like_parent(parent)?;
    match fs::create_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => {
            made.and_then(|()| fs::set_permissions(&folder, fs::metadata(parent)?.permissions()))
        }
    }
}

impl KvStore for PrivateFolder {
    fn set(&mut self, name: &str, value: &[u8]) -> io::Result<()> {
        let temporary = format!("draft.{:032x}", nonce()?);
        let written = self
            .create(&temporary, value)
            .and_then(|()| fs::rename(self.path.join(&temporary), self.path.join(name)));
        written.inspect_err(|_| self.remove(&temporary))
    }

    fn get(&mut self, name: &str) -> io::Result<Option<Vec<u8>>> {
        self.read_up_to(name, READ_LIMIT)
    }

    fn remove(&mut self, name: &str) {
        let _ = fs::remove_file(self.path.join(name));
    }

    fn send(&mut self, inbox: &str, message: &[u8]) -> io::Result<()> {
        self.messages_sent += 1;
        self.set(
            &format!("{inbox}.{:08x}.{:032x}", self.messages_sent, nonce()?),
            message,
        )
    }

    fn receive(&mut self, inbox: &str) -> io::Result<Vec<Vec<u8>>> {
        let mut messages = Vec::new();
        for name in self.messages_in(inbox)? {
            if let Some(message) = self.get(&name)? {
                messages.push(message);
                self.remove(&name);
            }
        }
        Ok(messages)
    }

    fn remove_inbox(&mut self, inbox: &str) {
        for name in self.messages_in(inbox).unwrap_or_default() {
            self.remove(&name);
        }
    }
}
