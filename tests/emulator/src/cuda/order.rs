//! Which work is ordered before which, as vector clocks.
//!
//! Clocks advance when work is submitted, not when it runs, so timing does not affect them.
//! What any thread has waited for counts as finished for all of them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::caller::Caller;

/// One stream's steps, which are numbered from 1.
pub struct Timeline {
    name: String,
    maker: Option<Caller>,
    /// The host has waited for this many.
    awaited: AtomicU64,
}

/// One step of a stream.
#[derive(Clone)]
pub struct Step {
    timeline: Arc<Timeline>,
    number: u64,
}

/// The latest step of each stream that some moment comes after. Awaited steps are left out.
#[derive(Clone, Default)]
pub struct Clock(Vec<Step>);

/// Where the work that has been submitted to a stream stands.
pub struct Order {
    latest: Step,
    pub clock: Clock,
    /// The addresses that the latest step writes.
    pub writes: Vec<Range<u64>>,
    is_kernel: bool,
}

impl Step {
    pub fn is_awaited(&self) -> bool {
        self.timeline.awaited.load(Ordering::SeqCst) >= self.number
    }

    /// The call that made its stream, unless that is a default one.
    pub fn stream_maker(&self) -> Option<&Caller> {
        self.timeline.maker.as_ref()
    }

    fn shares_stream(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.timeline.name)
    }
}

impl Clock {
    pub fn is_after(&self, step: &Step) -> bool {
        let covers = |own: &Step| own.shares_stream(step) && own.number >= step.number;
        self.0.iter().any(covers) || step.is_awaited()
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|step| self.add(step));
        self.0.retain(|step| !step.is_awaited());
    }

    fn add(&mut self, step: &Step) {
        match self.0.iter_mut().find(|own| own.shares_stream(step)) {
            Some(own) => own.number = own.number.max(step.number),
            None => self.0.push(step.clone()),
        }
    }

    /// The host has waited for this moment, so whatever it submits from now on comes after.
    pub fn mark_awaited(&self) {
        for Step { timeline, number } in &self.0 {
            timeline.awaited.fetch_max(*number, Ordering::SeqCst);
        }
    }
}

impl Order {
    /// `name` and `maker` identify the stream in a report.
    pub fn new(name: String, maker: Option<Caller>) -> Self {
        let timeline = Arc::new(Timeline {
            name,
            maker,
            awaited: AtomicU64::new(0),
        });
        Self {
            latest: Step {
                timeline,
                number: 0,
            },
            clock: Clock::default(),
            writes: Vec::new(),
            is_kernel: false,
        }
    }

    /// Starts the stream's next step.
    pub fn advance(&mut self) -> Step {
        self.latest.number += 1;
        self.clock.add(&self.latest);
        self.writes.clear();
        self.is_kernel = false;
        self.latest.clone()
    }

    /// The latest step is a kernel, which one that is launched early can overlap.
    pub fn mark_kernel(&mut self) {
        self.is_kernel = true;
    }

    /// Whether a kernel that is launched early now can miss a write to `addresses`.
    pub fn may_miss(&self, addresses: Range<u64>) -> bool {
        let overlaps = |own: &Range<u64>| own.start < addresses.end && addresses.start < own.end;
        self.is_kernel && !self.latest.is_awaited() && self.writes.iter().any(overlaps)
    }
}
