//! What a stream is given to do.

use std::sync::Arc;

use super::heap::{self, Span};
use super::marks;
use super::order::Order;
use super::races::Mode;
use crate::caller::Caller;

/// Runs on the stream's thread.
pub type Job = Box<dyn FnOnce() + Send>;

/// Takes its place in a stream's order and makes the job, each time that it enters a stream: once,
/// or at every launch of a graph.
pub type Work = Arc<dyn Fn(&mut Order) -> Job + Send + Sync>;

/// The memory that a job reads and writes.
pub type Uses = Vec<(Span, Mode)>;

pub fn by_this_call(uses: Uses) -> Vec<(Span, Mode, Caller)> {
    let mut caller = None;
    let add = |(span, mode)| (span, mode, caller.get_or_insert_with(Caller::here).clone());
    uses.into_iter().map(add).collect()
}

pub fn new(uses: Uses, job: impl Fn() + Send + Sync + 'static) -> Work {
    let (uses, job) = (by_this_call(uses), Arc::new(job));
    Arc::new(move |order| {
        heap::submit(&uses, order);
        let job = job.clone();
        Box::new(move || marks::track(&*job))
    })
}

pub fn copy(to: Span, from: Span) -> Work {
    let uses = vec![(from, Mode::Read), (to, Mode::Write)];
    new(uses, move || to.write(&from.read()))
}
