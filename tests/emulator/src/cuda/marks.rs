//! Which bytes of an allocation are garbage, and how a job passes that on to what it writes.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

/// Why some bytes cannot be trusted, whatever they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Garbage {
    /// They depend on a kernel that was cancelled.
    Cancelled = 1,
    /// They depend on a call that the ranks made differently.
    CallsDiffered = 2,
}

impl fmt::Display for Garbage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled => "garbage from a cancelled kernel",
            Self::CallsDiffered => "garbage from calls that differed",
        })
    }
}

thread_local!(static READ: Cell<Option<Garbage>> = const { Cell::new(None) });

/// Runs `job` so that what it writes is marked once it has read any garbage.
pub fn track<R>(job: impl FnOnce() -> R) -> R {
    let outer = READ.take();
    let result = job();
    READ.set(outer);
    result
}

/// Says that the running job has read `garbage`.
pub fn note(garbage: Option<Garbage>) {
    READ.set(READ.get().or(garbage));
}

/// The first garbage that the running job has read.
pub fn noted() -> Option<Garbage> {
    READ.get()
}

/// The marked offsets of one allocation.
#[derive(Default)]
pub struct Marks(Vec<(Range<usize>, Garbage)>);

impl Marks {
    pub fn get(&self, offsets: Range<usize>) -> Option<Garbage> {
        let overlaps = |old: &Range<usize>| old.start < offsets.end && offsets.start < old.end;
        let found = self.0.iter().find(|(old, _)| overlaps(old));
        found.map(|(_, garbage)| *garbage)
    }

    pub fn set(&mut self, offsets: Range<usize>, garbage: Option<Garbage>) {
        for (old, why) in std::mem::take(&mut self.0) {
            let before = old.start..old.end.min(offsets.start);
            let after = old.start.max(offsets.end)..old.end;
            let kept = [before, after].into_iter().filter(|part| !part.is_empty());
            self.0.extend(kept.map(|part| (part, why)));
        }
        self.0.extend(garbage.map(|garbage| (offsets, garbage)));
    }
}
