//! Telling the ranks on this host that a rank's kernels were cancelled.
//!
//! A cancelled kernel stops waiting but goes on writing to its neighbours' memory, so their
//! kernels can finish on garbage and report success. A rank therefore posts a notice before it
//! cancels, and a wait reads the notices after its kernels have ended. A rank that closes in
//! good health posts its totals, from which the others can tell whether they wait for it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use crate::os::exit::TemporaryName;
use crate::os::shared_file;
use crate::types::digest::Digest;

const CLOSED: &str = "closed ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoticeKind {
    /// It aborted with no work in flight, so it spoiled nothing.
    Left,
    Revoked,
    Aborted,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub kind: NoticeKind,
    pub rank: usize,
    pub reason: String,
}

/// A file that all of a communicator's ranks on one host hold open. NCCL writes straight into a
/// peer's memory only where the two share `/dev/shm`, or over multi-node NVLink.
#[derive(Debug)]
pub(crate) struct PeerAbortFile {
    file: File,
    /// The file's first byte, so that a wait sees that there is no notice without a system call.
    flag: MmapRaw,
}

impl PeerAbortFile {
    const KINDS: [NoticeKind; 3] = [NoticeKind::Left, NoticeKind::Revoked, NoticeKind::Aborted];
    const REASON_CHARS: usize = 200;
    const LARGEST: u64 = 1 << 20;
    const FLAG_SET: u8 = b'!';

    /// Drop the name once every rank has opened the file, which is so when the communicator is ready.
    pub(crate) fn open(identity: Digest) -> Option<(Self, TemporaryName)> {
        let opened = shared_file::open(identity).and_then(|(file, name)| {
            let flag = MmapOptions::new().len(1).map_raw(&file)?;
            Ok((Self { file, flag }, name))
        });
        let warn = |error: &io::Error| {
            log::warn!("ranks on this host will not hear of each other's aborts: /dev/shm: {error}")
        };
        opened.inspect_err(warn).ok()
    }

    fn flag(&self) -> &AtomicU8 {
        // SAFETY: the mapping lives as long as `self`, and the file is only ever appended to.
        unsafe { AtomicU8::from_ptr(self.flag.as_mut_ptr()) }
    }

    pub(crate) fn post(&self, kind: NoticeKind, rank: usize, reason: &str) {
        let reason: String = reason
            .chars()
            .take_while(|&c| c != '\n')
            .take(Self::REASON_CHARS)
            .collect();
        self.append(&format!("{} {rank} {reason}\n", kind as u8));
    }

    /// Communicators that share resources share the file, so `id` names one.
    pub(crate) fn post_closed(&self, id: &str, rank: usize, totals: &str) {
        self.append(&format!("{CLOSED}{id} {rank} {totals}\n"));
    }

    fn append(&self, line: &str) {
        if let Err(error) = (&self.file).write_all(line.as_bytes()) {
            log::warn!("the other ranks on this host could not be told of an abort: {error}");
        }
        self.flag().store(Self::FLAG_SET, Ordering::SeqCst);
    }

    /// Its whole lines, if it has any notice.
    fn read(&self) -> Option<String> {
        if self.flag().load(Ordering::SeqCst) != Self::FLAG_SET {
            return None;
        }
        let mut text = vec![0; self.file.metadata().ok()?.len().min(Self::LARGEST) as usize];
        self.file.read_exact_at(&mut text, 0).ok()?;
        text.truncate(text.iter().rposition(|&byte| byte == b'\n')?);
        Some(String::from_utf8_lossy(&text).into_owned())
    }

    /// The first of the worst notices.
    pub(crate) fn worst(&self) -> Option<Notice> {
        let text = self.read()?;
        let notices = text.lines().rev().filter_map(Self::parse);
        notices.max_by_key(|notice| notice.kind)
    }

    /// The first rank that has closed with totals that `is_wanted`.
    pub(crate) fn find_closed(
        &self,
        id: &str,
        is_wanted: impl Fn((usize, &str)) -> bool,
    ) -> Option<usize> {
        self.read()?.lines().find_map(|line| {
            let (rank, totals) = line
                .strip_prefix(CLOSED)?
                .strip_prefix(id)?
                .trim_start()
                .split_once(' ')?;
            rank.parse().ok().filter(|&rank| is_wanted((rank, totals)))
        })
    }

    fn parse(line: &str) -> Option<Notice> {
        let mut fields = line.splitn(3, ' ');
        let kind = *Self::KINDS.get(fields.next()?.parse::<usize>().ok()?)?;
        Some(Notice {
            kind,
            rank: fields.next()?.parse().ok()?,
            reason: fields.next()?.to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_outlives_its_name_and_its_author() {
        let identity = Digest::of(b"notice test").number(std::process::id() as usize);
        let (author, _name) = PeerAbortFile::open(identity).unwrap();
        let (reader, _) = PeerAbortFile::open(identity).unwrap();
        assert_eq!(rustix::fs::fstat(&reader.file).unwrap().st_nlink, 0);
        assert_eq!(reader.worst(), None);

        author.post(NoticeKind::Left, 3, "done");
        author.post(NoticeKind::Aborted, 1, "timed out\n2 9 not a notice");
        author.post(NoticeKind::Aborted, 2, "followed");
        drop(author);
        assert_eq!(
            reader.worst(),
            Some(Notice {
                kind: NoticeKind::Aborted,
                rank: 1,
                reason: "timed out".into()
            })
        );
    }
}
