//! The accesses to one allocation that may still be running, and the check of the next against them.

use std::fmt;
use std::ops::Range;

use super::order::{Clock, Step};
use crate::boundary::violation;
use crate::caller::Caller;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Read,
    Write,
    /// A stream-ordered allocation, which every use must come after.
    Allocate,
    /// It must come after every use.
    Free,
}

#[derive(Clone)]
pub struct Access {
    /// The operation's name.
    pub what: &'static str,
    pub mode: Mode,
    pub addresses: Range<u64>,
    /// `None` for the host, which has finished when its call returns.
    pub step: Option<Step>,
    pub caller: Caller,
}

#[derive(Default)]
pub struct AccessLog(Vec<Access>);

impl AccessLog {
    /// Ends the process unless `clock` is after every access that `new` conflicts with.
    pub fn add(&mut self, new: Access, clock: &Clock) {
        self.0.retain(|old| {
            if old.mode == Mode::Free {
                end_with("use after free:", &new, "was submitted after", old);
            }
            let Some(step) = old.step.as_ref().filter(|step| !step.is_awaited()) else {
                return false;
            };
            if !new.overlaps(old) {
                return true;
            }
            let is_ordered = clock.is_after(step);
            if !is_ordered && (old.mode, new.mode) != (Mode::Read, Mode::Read) {
                report(old, &new);
            }
            !(is_ordered && new.supersedes(old))
        });
        self.0.push(new);
    }
}

fn report(old: &Access, new: &Access) -> ! {
    let kind = match (old.mode, new.mode) {
        (_, Mode::Free) => "use after free",
        (Mode::Allocate, _) => "use before allocation",
        _ => "data race",
    };
    end_with(&format!("{kind}: nothing orders"), new, "after", old)
}

fn end_with(start: &str, new: &Access, relation: &str, old: &Access) -> ! {
    let sources = [("later", new), ("earlier", old)].map(|(which, access)| {
        let mut text = format!("\n  the {which}: {} {}", access.what, access.caller);
        if let Some(step) = &access.step
            && let Some(maker) = step.stream_maker()
        {
            text += &format!("\n    on {step}, made {maker}");
        }
        text
    });
    violation!("{start} {new} {relation} {old}{}", sources.concat())
}

impl Access {
    fn overlaps(&self, other: &Self) -> bool {
        self.addresses.start < other.addresses.end && other.addresses.start < self.addresses.end
    }

    /// Whether all that conflicts with `old` conflicts with this too.
    fn supersedes(&self, old: &Self) -> bool {
        self.addresses.start <= old.addresses.start
            && old.addresses.end <= self.addresses.end
            && (self.mode != Mode::Read || old.mode == Mode::Read)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.mode {
            Mode::Read => "read",
            Mode::Write => "write",
            Mode::Allocate => "allocation",
            Mode::Free => "free",
        };
        let (what, Range { start, end }) = (self.what, &self.addresses);
        write!(
            f,
            "the {verb} of {} bytes at {start:#x} by {what}",
            end - start
        )?;
        match &self.step {
            Some(stream) => write!(f, " on {stream}"),
            None => Ok(()),
        }
    }
}
