//! How far a communicator's work has come, and for how long it has stood still.
//!
//! A *marker* is an event recorded behind some work. Markers are numbered from 1. Their lock is
//! never held across a driver call, since any of those can block behind a full launch queue.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::CudaStream;
use smallvec::SmallVec;

use super::current_launch::CurrentLaunch;
use super::queue::Count;
use crate::control::Unfinished;
use crate::ffi::cuda::{DriverResult, Event, SharedEvent, StreamId, StreamRef, beside_captures};
use crate::os::clock::Moment;
use crate::os::helper::calling_thread;
use crate::os::mutex::lock;

/// Events are made and reclaimed this many at a time, since a query costs as much as a record.
const BATCH: usize = 256;

/// Launches leave so many events to waits, which could block if they had to make one.
const RESERVE: usize = 8;

/// More than the driver lets a host run ahead, so that the lists need not grow in a call.
const CAPACITY: usize = 2048;

struct Marker {
    event: SharedEvent,
    /// The event is a profile's, which records it again only once this marker has passed.
    is_lent: bool,
    /// Markers with the same stream fire in the order of their numbers. A wait's has none, because
    /// no lock orders its record with the others.
    stream: Option<StreamId>,
    /// The first call of its launch, unless that was refused.
    sequence: Option<u64>,
    /// The launch's place among those of its GPU.
    ticket: u64,
    /// What its launch has taken of the stream's queue.
    places: usize,
    /// The thread that made it, if it has no deadline.
    idler: Option<usize>,
}

/// What the work is standing at.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Marker(u64),
    Launch(u64),
}

#[derive(Default)]
struct Markers {
    /// All up to this number have fired.
    passed: u64,
    pending: VecDeque<Marker>,
    /// The driver is fastest if events are always used in the same order.
    spare: VecDeque<SharedEvent>,
    /// Each stream with its last marker, until that fires. cudarc stops ordering frees once a
    /// context's last extra stream is dropped, work pending or not.
    streams: Vec<(Arc<CudaStream>, u64)>,
    first_seen: Option<(Obstacle, Moment)>,
    /// The last marker that another thread's call has given a deadline.
    hurried: u64,
}

impl Markers {
    fn placed(&self) -> u64 {
        self.passed + self.pending.len() as u64
    }

    fn push(&mut self, marker: Marker) -> u64 {
        self.pending.push_back(marker);
        self.placed()
    }

    fn marked_call(&self) -> Option<u64> {
        self.pending.iter().find_map(|marker| marker.sequence)
    }
}

#[derive(Default)]
pub(crate) struct Progress {
    markers: Mutex<Markers>,
    device: usize,
    pub launch: CurrentLaunch,
    /// Some marker has had no deadline.
    has_idled: AtomicBool,
    /// A framework captured calls, and may replay them unseen.
    is_captured: AtomicBool,
    /// The communicator is closing or has lost a rank, so all of its work has a deadline.
    may_not_idle: AtomicBool,
}

impl Progress {
    pub(super) fn new(device: usize) -> DriverResult<Self> {
        let progress = Self {
            device,
            ..Self::default()
        };
        lock(&progress.markers).pending.reserve(CAPACITY);
        lock(&progress.markers).spare.reserve(CAPACITY);
        progress.replenish().map(|()| progress)
    }

    pub(crate) fn note_capture(&self) {
        self.is_captured.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.is_captured.load(Ordering::Relaxed)
    }

    /// Whether no call can be running. It does not ask the driver, so it errs towards `false`.
    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished_call().is_none() && !self.is_captured()
    }

    pub(crate) fn placed(&self) -> u64 {
        lock(&self.markers).placed()
    }

    pub(crate) fn passed(&self) -> u64 {
        lock(&self.markers).passed
    }

    pub(crate) fn has_passed(&self, marker: u64) -> bool {
        self.passed() >= marker
    }

    pub(crate) fn has_marked_calls(&self) -> bool {
        lock(&self.markers).marked_call().is_some()
    }

    /// The oldest call not known to have finished.
    pub(crate) fn unfinished_call(&self) -> Option<u64> {
        let launching = self.launch.call();
        lock(&self.markers).marked_call().or(launching)
    }

    /// As of the last refresh.
    pub(crate) fn unfinished(&self) -> Unfinished {
        let (is_launching, markers) = (self.launch.is_under_way(), lock(&self.markers));
        let oldest = markers.pending.iter().find(|it| it.sequence.is_some());
        Unfinished {
            oldest: oldest.map(|marker| marker.ticket),
            is_launching,
            is_overtaken: false,
        }
    }

    /// Whether a launch has finished although an earlier marker, on another stream, has not fired.
    pub(crate) fn is_overtaken(&self) -> DriverResult<bool> {
        let (markers, mut firsts) = (lock(&self.markers), Vec::new());
        for (number, marker) in (markers.passed + 1..).zip(&markers.pending) {
            if marker.sequence.is_some() && firsts.iter().all(|&(it, _)| it != marker.stream) {
                firsts.push((marker.stream, number));
            }
        }
        drop(markers);
        (firsts.into_iter()).try_fold(false, |any, (_, number)| Ok(any || self.has_fired(number)?))
    }

    /// A pending marker on `stream` that was recorded after marker `earlier` was the newest.
    pub(crate) fn marker_since(&self, earlier: u64, stream: StreamId) -> Option<u64> {
        let markers = lock(&self.markers);
        (markers.passed + 1..)
            .zip(&markers.pending)
            .filter(|(number, marker)| *number > earlier && marker.stream == Some(stream))
            // The first may have been recorded before, and only listed after.
            .nth(1)
            .map(|(number, _)| number)
    }

    /// How long the work has been seen at the same point, if there is any.
    pub(crate) fn stalled_for(&self) -> Option<Duration> {
        let mut markers = lock(&self.markers);
        let obstacle = match markers.pending.is_empty() {
            true => Obstacle::Launch(self.launch.call()?),
            false => Obstacle::Marker(markers.passed + 1),
        };
        let first_seen = &mut markers.first_seen;
        first_seen.take_if(|(seen, _)| *seen != obstacle);
        let (_, since) = first_seen.get_or_insert_with(|| (obstacle, Moment::now()));
        Some(since.elapsed())
    }

    /// As [`stalled_for`](Self::stalled_for), unless that work has no deadline.
    pub(crate) fn late_for(&self) -> Option<Duration> {
        let markers = lock(&self.markers);
        let (passed, oldest) = (markers.passed, markers.pending.front());
        let of_launch = || self.launch.has_deadline();
        let counts = oldest.map_or_else(of_launch, |marker| marker.idler.is_none());
        drop(markers);
        let stalled = self.stalled_for();
        // The oldest may have changed between the two looks.
        let is_same = self.passed() == passed;
        stalled.filter(|_| is_same && (counts || self.may_not_idle.load(Ordering::Relaxed)))
    }

    /// Whether any work is pending that has no deadline.
    pub(crate) fn may_idle(&self) -> bool {
        let is_launching = self.launch.is_under_way() && !self.launch.has_deadline();
        is_launching || (lock(&self.markers).pending.iter()).any(|marker| marker.idler.is_some())
    }

    /// Gives all work a deadline. Work that had none gets the whole of it.
    pub(crate) fn end_idling(&self) {
        if self.may_idle() && !self.may_not_idle.load(Ordering::Relaxed) {
            self.restart_clock();
        }
        self.may_not_idle.store(true, Ordering::Relaxed);
    }

    /// This thread makes a call that has a deadline, and cannot finish before the work so far. So what
    /// other threads have left idling gets one too.
    #[inline(always)]
    pub(crate) fn end_others_idling(&self) {
        if self.has_idled.load(Ordering::Relaxed) {
            let (markers, own) = (&mut *lock(&self.markers), calling_thread());
            let idlers = markers.pending.iter_mut().map(|marker| &mut marker.idler);
            if idlers.filter_map(|it| it.take_if(|it| *it != own)).count() > 0 {
                (markers.first_seen, markers.hurried) = (None, markers.placed());
            }
        }
    }

    /// Whether the oldest work has a deadline only for that reason.
    pub(crate) fn is_hurried(&self) -> bool {
        let markers = lock(&self.markers);
        markers.passed < markers.hurried
    }

    fn idler(&self, has_deadline: bool) -> Option<usize> {
        (!has_deadline).then(|| {
            self.has_idled.store(true, Ordering::Relaxed);
            calling_thread()
        })
    }

    /// How many places it has taken in `stream` as of the last refresh, and the marker of the first.
    pub(crate) fn queued(&self, stream: StreamId) -> (usize, Option<u64>) {
        let markers = lock(&self.markers);
        let numbered = (markers.passed + 1..).zip(&markers.pending);
        let own = numbered.filter(|(_, marker)| marker.stream == Some(stream));
        own.fold((0, None), |(places, first), (number, marker)| {
            (places + marker.places, first.or(Some(number)))
        })
    }

    /// Whether a launch may be waiting for room in its queue, or be about to.
    pub(crate) fn may_be_blocked(&self) -> bool {
        let is_crowded = lock(&self.markers).pending.len() > CAPACITY / 4;
        is_crowded
            || self.launch.is_under_way()
            || self.stalled_for() > Some(Duration::from_millis(5))
    }

    pub(crate) fn restart_clock(&self) {
        lock(&self.markers).first_seen = None;
    }

    /// Follows what a launch has queued with a marker, and returns its number. The marker uses
    /// `lent`, if that is an event. The handle must be locked.
    #[inline]
    pub(crate) fn mark_launch(
        &self,
        stream: StreamRef<'_>,
        keep: &Arc<CudaStream>,
        (sequence, places): (Option<u64>, usize),
        lent: Option<&SharedEvent>,
    ) -> DriverResult<u64> {
        let event = match lent {
            Some(event) => event.get().record(stream).map(|()| event.clone())?,
            None => self.record(stream, RESERVE)?,
        };
        Count::of(self.device, stream.id()).add(places);
        let (stream, mut markers) = (Some(stream.id()), lock(&self.markers));
        let number = markers.push(Marker {
            event,
            is_lent: lent.is_some(),
            stream,
            sequence,
            ticket: self.launch.ticket(),
            places,
            idler: self.idler(self.launch.has_deadline()),
        });
        match (markers.streams.iter_mut()).find(|(kept, _)| Arc::ptr_eq(kept, keep)) {
            Some((_, last)) => *last = number,
            None => markers.streams.push((Arc::clone(keep), number)),
        }
        Ok(number)
    }

    /// Makes `stream` wait for all launches so far. The handle must be locked.
    pub(crate) fn follow_launches(&self, stream: StreamRef<'_>) -> DriverResult<()> {
        let mut last: SmallVec<[(StreamId, SharedEvent); 4]> = SmallVec::new();
        for marker in lock(&self.markers).pending.iter().rev() {
            if let Some(id) = marker
                .stream
                .filter(|id| last.iter().all(|(known, _)| known != id))
            {
                last.push((id, marker.event.clone()));
            }
        }
        last.iter()
            .try_for_each(|(_, event)| stream.wait(event.get()))
    }

    /// Places a marker for a wait behind all that `stream` holds, and returns its number.
    pub(crate) fn mark_stream(
        &self,
        stream: StreamRef<'_>,
        has_deadline: bool,
    ) -> DriverResult<u64> {
        let marker = Marker {
            event: self.record(stream, 0)?,
            is_lent: false,
            stream: None,
            sequence: None,
            ticket: 0,
            places: 0,
            idler: self.idler(has_deadline),
        };
        Ok(lock(&self.markers).push(marker))
    }

    #[inline(always)]
    fn record(&self, stream: StreamRef<'_>, reserve: usize) -> DriverResult<SharedEvent> {
        loop {
            let mut markers = lock(&self.markers);
            let event = (markers.spare.len() > reserve).then(|| markers.spare.pop_front());
            drop(markers);
            match event.flatten() {
                Some(event) => return event.get().record(stream).map(|()| event),
                None => self.replenish()?,
            }
        }
    }

    fn replenish(&self) -> DriverResult<()> {
        self.refresh()?;
        let missing = BATCH.saturating_sub(lock(&self.markers).spare.len());
        if missing > 0 {
            let events = SharedEvent::several(missing, Event::new)?;
            lock(&self.markers).spare.extend(events);
        }
        Ok(())
    }

    /// Asks about one marker, and takes no note of the answer.
    pub(crate) fn has_fired(&self, marker: u64) -> DriverResult<bool> {
        let markers = lock(&self.markers);
        let Some(index) = marker.checked_sub(markers.passed + 1) else {
            return Ok(true);
        };
        // If it is reused meanwhile the marker has passed, which the next look shows.
        let event = markers.pending[index as usize].event.clone();
        drop(markers);
        beside_captures(|| event.get().has_fired())
    }

    /// Takes note that `stream` has reached `marker`, if all markers up to that one are in it.
    pub(crate) fn pass_on(&self, stream: StreamId, marker: u64) -> bool {
        let markers = lock(&self.markers);
        let count = marker.saturating_sub(markers.passed) as usize;
        let are_in_it = (markers.pending.iter().take(count)).all(|it| it.stream == Some(stream));
        drop(markers);
        if are_in_it {
            self.pass(marker);
        }
        are_in_it
    }

    /// Takes note of the markers that have fired.
    pub(super) fn refresh(&self) -> DriverResult<()> {
        while let Some((first, len)) = self.oldest_run() {
            let fired = count_fired(len, |index| self.has_fired(first + index as u64))?;
            self.pass(first - 1 + fired as u64);
            if fired < len {
                break;
            }
        }
        Ok(())
    }

    /// The oldest pending marker, and how many from there on fire in order.
    fn oldest_run(&self) -> Option<(u64, usize)> {
        let markers = lock(&self.markers);
        let stream = markers.pending.front()?.stream;
        let in_order = |marker: &&Marker| stream.is_some() && marker.stream == stream;
        let len = markers.pending.iter().take_while(in_order).count();
        Some((markers.passed + 1, len.max(1)))
    }

    fn pass(&self, marker: u64) {
        let mut guard = lock(&self.markers);
        let markers = &mut *guard;
        let count = marker.saturating_sub(markers.passed);
        let mut fired = markers.pending.range(..count as usize).peekable();
        while let Some(&Marker { stream, places, .. }) = fired.next() {
            let run = std::iter::from_fn(|| fired.next_if(|marker| marker.stream == stream));
            let places = run.fold(places, |sum, marker| sum + marker.places);
            stream.inspect(|&stream| Count::of(self.device, stream).remove(places));
        }
        let fired = markers.pending.drain(..count as usize);
        let own = fired.filter(|marker| !marker.is_lent);
        markers.spare.extend(own.map(|marker| marker.event));
        markers.passed += count;
        let is_done = |(_, last): &mut (_, u64)| *last <= marker;
        let streams: SmallVec<[_; 8]> = markers.streams.extract_if(.., is_done).collect();
        // Dropping a stream is a driver call.
        drop(guard);
        drop(streams);
    }
}

/// Bisects `len` events that fire in order, trying the last one first.
fn count_fired(len: usize, has_fired: impl Fn(usize) -> DriverResult<bool>) -> DriverResult<usize> {
    let (mut fired, mut unfired, mut probe) = (0, len, len - 1);
    while fired < unfired {
        if has_fired(probe)? {
            fired = probe + 1;
        } else {
            unfired = probe;
        }
        probe = fired.midpoint(unfired);
    }
    Ok(fired)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bisection_finds_every_boundary() {
        for len in 1..20 {
            for fired in 0..=len {
                assert!(
                    count_fired(len, |index| Ok(index < fired)) == Ok(fired),
                    "{fired} of {len}"
                );
            }
        }
    }
}
