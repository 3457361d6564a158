//! The events that time a communicator's launches, and the launches that have yet to be written.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use super::format::Header;
use super::launch::{Begun, Calls, Events, Timed};
use super::writer::Writer;
use crate::ffi::cuda::StreamRef;
use crate::os::mutex::lock;
use crate::types::error::{Error, Result};

/// So many launches can wait to be written. Any more go untimed.
const CAPACITY: usize = 4096;

struct Lists {
    /// They stay in the order in which they were made. Shuffled, they cost a launch 0.5 µs more.
    spare: VecDeque<Events>,
    pending: VecDeque<Timed>,
    barriers: u64,
    untimed: u32,
}

/// Its context must outlive it.
pub(crate) struct Profile {
    /// Never held across a driver call.
    lists: Mutex<Lists>,
    /// `None` after an error.
    writer: Mutex<Option<Writer>>,
}

impl Profile {
    /// `idle` is a stream of the current context.
    pub(crate) fn new(dir: &Path, header: Header, idle: StreamRef<'_>) -> Result<Self> {
        let failed =
            |cause| Error::system(format!("starting a profile in {}", dir.display()), cause);
        let mut spare = Events::several(1 + CAPACITY)?;
        let first = spare.next().expect("there are several");
        let writer = Writer::new(dir, header, first, idle).map_err(failed)?;
        Ok(Self {
            lists: Mutex::new(Lists {
                spare: spare.collect(),
                pending: VecDeque::with_capacity(CAPACITY),
                barriers: 0,
                untimed: 0,
            }),
            writer: Mutex::new(Some(writer)),
        })
    }

    /// Comes just before a launch's kernels. `None` if it goes untimed.
    #[inline]
    pub(crate) fn begin(&self, stream: StreamRef<'_>) -> Option<Begun> {
        let (events, enqueued) = (lock(&self.lists).spare.pop_front()?, Instant::now());
        events.begin.get().record(stream).ok()?;
        Some(Begun { events, enqueued })
    }

    /// `marker` follows the kernels, and has the launch's end event if it is timed.
    #[inline]
    pub(crate) fn end(
        &self,
        begun: Option<Begun>,
        calls: Calls,
        stream: StreamRef<'_>,
        marker: u64,
    ) {
        let lists = &mut *lock(&self.lists);
        lists.barriers += calls.barriers;
        let Some(begun) = begun else {
            return lists.untimed = lists.untimed.saturating_add(1);
        };
        lists.pending.push_back(Timed {
            barrier: if calls.barriers > 0 {
                lists.barriers
            } else {
                0
            },
            untimed_before: std::mem::take(&mut lists.untimed),
            stream: stream.id(),
            marker,
            begun,
            calls,
        });
    }

    /// For a launch that was refused, and whose end event no marker has.
    pub(crate) fn cancel(&self, begun: Begun) {
        lock(&self.lists).spare.push_front(begun.events);
    }

    /// Writes the launches up to marker `passed` to the file. The context must be current.
    pub(crate) fn write_until(&self, passed: u64) {
        let mut writer = lock(&self.writer);
        let Some(Err(error)) = writer.as_mut().map(|writer| self.drain(writer, passed)) else {
            return;
        };
        log::error!("the profile ends here: {error}");
        *writer = None;
    }

    fn drain(&self, writer: &mut Writer, passed: u64) -> io::Result<()> {
        let next = || {
            let pending = &mut lock(&self.lists).pending;
            pending.front().filter(|launch| launch.marker <= passed)?;
            pending.pop_front()
        };
        for launch in std::iter::from_fn(next) {
            let free = writer.write(launch)?;
            lock(&self.lists).spare.push_back(free);
        }
        writer.flush()
    }
}
