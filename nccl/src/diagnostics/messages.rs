//! Checking mode for sends and receives.
//!
//! Each message starts with a header, which the receiver's stream copies to the host for its next
//! wait to compare. A header in a message of its own could deadlock, and asking the peer would make
//! the host wait.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use crate::feature::entry::{Entry, Launch};
use crate::feature::temporaries::{Buffers, Copies};
use crate::ffi::cuda::DriverResult;
use crate::ffi::memory::{download_word, write_u64};
use crate::memory::{Memory, is_direct};
use crate::operations::call::Staging;
use crate::operations::signature::Signature;
use crate::os::mutex::lock;
use crate::scratch::words::{self, Words};
use crate::types::error::{Error, Origin, Result};

/// What both ends of a message must agree on. It is never zero.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Header(u64);

impl Header {
    fn of(entry: &Entry<'_, '_>, index: usize) -> Self {
        let (target, buffer) = (entry.target, &entry.operands[index]);
        let regions = &Memory::of(&target.state).regions;
        let is_direct = target.is_zero_copy && is_direct(target, regions, buffer) == Some(true);
        Self((buffer.bytes() as u64) << 2 | u64::from(is_direct) << 1 | 1)
    }

    /// The bytes before the data and after it. Those make two ends that differ take one protocol, so
    /// that the header arrives.
    fn padding(self) -> [usize; 2] {
        const OFFSET: usize = 16;
        let end = OFFSET + (self.0 >> 2) as usize;
        [OFFSET, end.next_multiple_of(32 << 10) - end]
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = if self.0 & 2 == 0 {
            ""
        } else {
            " with zero copies"
        };
        write!(f, "{} bytes{how}", self.0 >> 2)
    }
}

/// A receive that has been launched.
struct Expected {
    header: Header,
    /// The first is zero while the header has yet to arrive.
    words: Words,
    signature: Signature,
    location: &'static Location<'static>,
    /// It is in a graph, so its header comes again with each replay.
    is_recorded: bool,
}

impl Expected {
    fn received(&self) -> Header {
        Header(self.words[0].load(Ordering::Acquire))
    }
}

#[derive(Default)]
pub(super) struct Messages(Mutex<Vec<Expected>>);

impl Messages {
    /// Gives NCCL, for each buffer of a message, memory that starts with a header.
    pub(super) fn add_headers(call: &mut Buffers<'_, '_, '_>) -> DriverResult<()> {
        let entry = call.entry;
        for index in (0..entry.operands.len()).filter(|_| entry.plan.staging == Staging::Message) {
            let header = Header::of(entry, index);
            if index > 0 || !entry.plan.has_input {
                return call.replace(index, Copies::Out, Some(header.padding()));
            }
            call.replace(index, Copies::In, Some(header.padding()))?;
            // SAFETY: the new memory has room for the header.
            unsafe { write_u64(call.spans()[index].address, header.0, entry.target.stream()) }?;
        }
        Ok(())
    }

    /// Queues the copies of the headers that a launch receives.
    pub(super) fn expect_headers(&self, launch: &Launch<'_, '_, '_>) -> DriverResult<()> {
        for (entry, buffers) in launch.calls() {
            let (target, is_recorded) = (entry.target, entry.target.recording.is_some());
            // A framework's replays are not seen here, so neither would its headers be.
            if entry.signature.receives().is_none() || launch.batch.is_capturing && !is_recorded {
                continue;
            }
            let (output, words) = (
                buffers.len() - 1,
                words::take(&target.state.context, || self.reclaim())?,
            );
            lock(&self.0).push(Expected {
                header: Header::of(entry, output),
                words,
                signature: *entry.signature,
                location: entry.location,
                is_recorded,
            });
            // SAFETY: the words are pinned. The output starts with a header, and is freed later in
            // this stream.
            unsafe { download_word(&words[0], buffers[output].address, target.stream()) }?;
        }
        Ok(())
    }

    /// Forgets the receives whose header was right. The others' words may yet be written, so they
    /// are never reused.
    fn reclaim(&self) {
        let is_done = |one: &mut Expected| !one.is_recorded && one.received() == one.header;
        (lock(&self.0).extract_if(.., is_done)).for_each(|done| words::give_back(done.words));
    }

    /// Reports the first message that was not what this rank expected.
    pub(super) fn verify(&self, origin: Origin) -> Result<()> {
        self.reclaim();
        let rank = origin.rank.unwrap_or_default();
        let calls = lock(&self.0).iter().find_map(|expected| {
            let (Expected { header, signature, location, .. }, sent) = (expected, expected.received());
            let (peer, _) = signature.receives().filter(|_| sent.0 != 0 && sent != *header)?;
            Some(format!(
                "  rank {peer} sent {sent}\n  rank {rank} expected {header} in {signature} at {location}"
            ))
        });
        calls.map_or(Ok(()), |calls| Err(Error::Mismatch { origin, calls }))
    }
}
