//! Turning a launch's events into a line of the file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Instant, SystemTime};

use serde::Serialize;

use super::format::{Header, Row, Site};
use super::launch::{Events, Timed};
use crate::ffi::cuda::{SharedEvent, StreamId, StreamRef};

/// Beyond so many, sites and streams that come again are given new numbers.
const MOST_REMEMBERED: usize = 4096;

pub(super) struct Writer {
    file: BufWriter<File>,
    start: Instant,
    /// The last launch's events, and when it began. The next is timed from there, since the driver
    /// gives intervals as an `f32`, which is precise only while they are short.
    last: (Events, i64),
    sites: Numbers<Site>,
    streams: Numbers<StreamId>,
}

struct Numbers<T>(HashMap<T, u32>, u32);

impl<T: Clone + Eq + std::hash::Hash> Numbers<T> {
    /// Also tells whether it is new.
    fn of(&mut self, value: &T) -> (u32, bool) {
        if let Some(&number) = self.0.get(value) {
            return (number, false);
        }
        if self.0.len() == MOST_REMEMBERED {
            self.0.clear();
        }
        self.0.insert(value.clone(), self.1);
        self.1 += 1;
        (self.1 - 1, true)
    }
}

impl Writer {
    /// `idle` is a stream of the current context. The header's `start` is filled in.
    pub(super) fn new(
        dir: &Path,
        mut header: Header,
        events: Events,
        idle: StreamRef<'_>,
    ) -> io::Result<Self> {
        let name = format!(
            "nccl-profile-{}-rank{}.jsonl",
            header.communicator, header.rank
        );
        let file = fs::create_dir_all(dir).and_then(|()| File::create(dir.join(name)))?;
        let recorded = events.begin.get().record(idle);
        (recorded.and_then(|()| idle.synchronize())).map_err(io::Error::other)?;
        let mut writer = Self {
            file: BufWriter::new(file),
            start: Instant::now(),
            last: (events, 0),
            sites: Numbers(HashMap::new(), 0),
            streams: Numbers(HashMap::new(), 0),
        };
        header.start = (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |time| time.as_nanos() as u64);
        writer.write_line(&header).map(|()| writer)
    }

    fn write_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.file, value)?;
        self.file.write_all(b"\n")
    }

    /// The launch has ended. Returns the events of the one before it.
    pub(super) fn write(&mut self, launch: Timed) -> io::Result<Events> {
        let between = |start: &SharedEvent, end: &SharedEvent| {
            (end.get().nanoseconds_since(start.get())).map_err(io::Error::other)
        };
        let (events, calls) = (launch.events, launch.calls);
        let offset = between(&self.last.0.begin, &events.begin)?;
        let duration = between(&events.begin, &events.end)?;
        let on_host = |time: Instant| (time - self.start).as_nanos() as i64;
        // The GPU's clock drifts from the host's, which bounds it on both sides.
        let (enqueued, latest) = (on_host(launch.enqueued), on_host(Instant::now()) - duration);
        let began = (self.last.1 + offset).min(latest).max(enqueued);
        let (free, _) = std::mem::replace(&mut self.last, (events, began));

        let site = Site {
            call: match calls.count {
                1 => calls.first.to_string(),
                count => format!("{} and {} more in a group", calls.first, count - 1),
            },
            file: calls.location.file().into(),
            line: calls.location.line(),
            bytes: calls.bytes,
            bus_bytes: calls.bus_bytes,
        };
        let ((number, is_new), (stream, _)) =
            (self.sites.of(&site), self.streams.of(&launch.stream));
        if is_new {
            self.write_line(&site)?;
        }
        let row: Row = (
            number,
            stream,
            launch.barrier,
            launch.untimed_before,
            enqueued,
            began,
            began + duration,
        );
        self.write_line(&row).map(|()| free)
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
