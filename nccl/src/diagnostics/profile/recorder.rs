//! The events that time a communicator's launches, and the launches that have yet to be written.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use super::format::{FORMAT, Header, VERSION};
use super::launch::{Calls, Events, Timed};
use super::writer::Writer;
use crate::feature::Feature;
use crate::feature::entry::{Launch, Marker};
use crate::os::host;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::types::error::{Error, Result};

/// So many launches can wait to be written. Any more go untimed.
const CAPACITY: usize = 4096;

struct Lists {
    /// They stay in the order in which they were made. Shuffled, they cost a launch 0.5 µs more.
    spare: VecDeque<Events>,
    /// The batches of the launch that is being made, each with its events unless it goes untimed.
    begun: VecDeque<(Calls, Instant, Option<Events>)>,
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
    /// `state`'s context is current.
    pub(crate) fn new(dir: &Path, state: &CommState) -> Result<Self> {
        let failed =
            |cause| Error::system(format!("starting a profile in {}", dir.display()), cause);
        let header = Header {
            format: FORMAT.into(),
            version: VERSION,
            communicator: state.id(),
            name: state.params.name(),
            rank: state.rank,
            size: state.size,
            world_rank: state.world_rank(),
            host: host::name(),
            start: 0,
        };
        let mut spare = Events::several(1 + CAPACITY)?;
        let first = spare.next().expect("there are several");
        let writer = Writer::new(dir, header, first, state.private_stream()?).map_err(failed)?;
        Ok(Self {
            lists: Mutex::new(Lists {
                spare: spare.collect(),
                begun: VecDeque::new(),
                pending: VecDeque::with_capacity(CAPACITY),
                barriers: 0,
                untimed: 0,
            }),
            writer: Mutex::new(Some(writer)),
        })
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

impl Feature for Profile {
    fn before(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        let batch = launch.batch;
        if batch.is_capturing {
            return Ok(());
        }
        let (first, _) = launch.calls().next().expect("a batch has a call");
        let mut calls = Calls::starting_with(first.signature, first.location);
        (launch.calls())
            .for_each(|(entry, _)| calls.add(entry.signature, entry.operands, batch.state().size));
        let mut lists = lock(&self.lists);
        let events = lists.spare.pop_front();
        let begin = events.as_ref().map(|events| events.begin.clone());
        lists.begun.push_back((calls, Instant::now(), events));
        drop(lists);
        (begin.map_or(Ok(()), |begin| begin.get().record(batch.target.stream())))
            .map_err(|error| batch.failed(error))
    }

    fn mark(&self, marker: &mut Marker<'_, '_>) {
        let Some((calls, enqueued, events)) = lock(&self.lists).begun.pop_front() else {
            return;
        };
        let lent = events.as_ref().map(|events| &events.end);
        let placed = marker.has_launched.then(|| marker.place(lent));
        let lists = &mut *lock(&self.lists);
        lists.barriers += placed.map_or(0, |_| calls.barriers);
        match (placed, events) {
            (Some(Ok(number)), Some(events)) => lists.pending.push_back(Timed {
                barrier: lists.barriers * u64::from(calls.barriers > 0),
                untimed_before: std::mem::take(&mut lists.untimed),
                stream: marker.batch.target.stream().id(),
                marker: number,
                events,
                enqueued,
                calls,
            }),
            (Some(_), _) => lists.untimed = lists.untimed.saturating_add(1),
            (None, Some(events)) => lists.spare.push_front(events),
            (None, None) => {}
        }
    }

    unsafe fn release(&self, state: &CommState) {
        self.write_until(state.progress.passed());
    }
}
