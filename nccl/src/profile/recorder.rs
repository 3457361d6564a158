//! The events that time a communicator's launches, and the thread that reads them.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};

use super::format::Header;
use super::launch::{Begun, Calls, Timed};
use super::writer::Writer;
use crate::ffi::cuda::{self, DriverResult, Event, StreamRef};
use crate::os::mutex::lock;
use crate::os::{exit, helper};
use crate::types::error::{Error, Result};

/// So many launches can await the thread. Any more go untimed.
const CAPACITY: usize = 4096;

const INTERVAL: Duration = Duration::from_millis(5);

/// Writing to memory that the thread has read holds a launch up, so launches do it in batches.
const BATCH: usize = 64;

#[derive(Default)]
struct Lists {
    spare: Vec<[Event; 2]>,
    /// These come after `pending`.
    recent: Vec<Timed>,
    pending: VecDeque<Timed>,
    barriers: u64,
    untimed: u32,
}

impl Lists {
    fn hand_over(&mut self) {
        self.pending.extend(self.recent.drain(..));
    }
}

pub(crate) struct Profile {
    /// Never held across a driver call.
    lists: Mutex<Lists>,
    /// `None` after an error.
    writer: Mutex<Option<Writer>>,
    /// Last, so that it outlives the events.
    context: Arc<CudaContext>,
}

impl Profile {
    /// `idle` is a stream of `context`, which is current.
    pub(crate) fn start(
        dir: &Path,
        header: Header,
        context: &Arc<CudaContext>,
        idle: StreamRef<'_>,
    ) -> Result<Arc<Self>> {
        let failed =
            |cause| Error::system(format!("starting a profile in {}", dir.display()), cause);
        let writer = Writer::new(dir, header, idle).map_err(failed)?;
        let pairs = (0..CAPACITY).map(|_| Ok([Event::timed()?, Event::timed()?]));
        let profile = Arc::new(Self {
            lists: Mutex::new(Lists {
                spare: pairs.collect::<DriverResult<_>>()?,
                recent: Vec::with_capacity(BATCH),
                pending: VecDeque::with_capacity(CAPACITY),
                ..Lists::default()
            }),
            writer: Mutex::new(Some(writer)),
            context: Arc::clone(context),
        });
        let own = Arc::downgrade(&profile);
        helper::spawn("nccl-profile", move || {
            while exit::unless_exiting(|| own.upgrade().map(|own| own.write_ended()))
                .flatten()
                .is_some()
            {
                std::thread::sleep(INTERVAL);
            }
        })?;
        Ok(profile)
    }

    /// Comes just before a launch's kernels. `None` if it goes untimed.
    pub(crate) fn begin(&self, stream: StreamRef<'_>) -> Option<Begun> {
        let (events, enqueued) = (lock(&self.lists).spare.pop()?, Instant::now());
        events[0].get().record(stream).ok()?;
        Some(Begun { events, enqueued })
    }

    /// Comes just after them.
    pub(crate) fn end(&self, begun: Option<Begun>, calls: Calls, stream: StreamRef<'_>) {
        let begun = begun.filter(|begun| begun.events[1].get().record(stream).is_ok());
        let lists = &mut *lock(&self.lists);
        lists.barriers += calls.barriers;
        let Some(begun) = begun else {
            return lists.untimed = lists.untimed.saturating_add(1);
        };
        if lists.recent.len() == BATCH {
            lists.hand_over();
        }
        lists.recent.push(Timed {
            barrier: if calls.barriers > 0 {
                lists.barriers
            } else {
                0
            },
            untimed_before: std::mem::take(&mut lists.untimed),
            stream: stream.id(),
            begun,
            calls,
        });
    }

    /// Writes the launches that have ended to the file.
    pub(crate) fn write_ended(&self) {
        let mut writer = lock(&self.writer);
        let Some(Err(error)) = writer.as_mut().map(|writer| self.drain(writer)) else {
            return;
        };
        log::error!("the profile ends here: {error}");
        *writer = None;
    }

    fn drain(&self, writer: &mut Writer) -> io::Result<()> {
        cuda::bind(&self.context).map_err(io::Error::other)?;
        lock(&self.lists).hand_over();
        let next = || lock(&self.lists).pending.pop_front();
        for mut launch in std::iter::from_fn(next).take(CAPACITY) {
            // A query would hold the driver's lock ten times as long, and so hold up the launches.
            let [begin, end] = &launch.begun.events;
            let duration = end.get().nanoseconds_since(begin.get());
            if duration == Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) {
                lock(&self.lists).pending.push_front(launch);
                break;
            }
            writer.write(&mut launch, duration.map_err(io::Error::other)?)?;
            lock(&self.lists).spare.push(launch.begun.events);
        }
        writer.flush()
    }
}
