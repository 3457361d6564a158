//! A question that a rank has yet to answer, and its own part in the answer.

use std::collections::BTreeMap;
use std::time::Instant;

use super::lanes::VERDICT;
use super::shared::Shared;
use super::wire::{Cause, Question, Summary};

#[derive(Clone, Copy)]
pub(super) enum Asker {
    Neighbour(usize, Question),
    /// The number of a *round*, in which this rank asks all others, and whether it asks a second time.
    Own(u64, bool),
}

/// The process's other ranks, by their ids.
pub(super) trait Others {
    fn shared(&self, id: u64) -> Option<&Shared>;
    /// Returns the round's number.
    fn start_round(&mut self, id: u64, depth: u16) -> Option<u64>;
    fn round(&self, id: u64, depth: u16, number: u64) -> Option<&Summary>;
    /// Has that rank confirm what has finished.
    fn hurry(&mut self, id: u64);
    /// Whether it still collects the calls of a mismatch.
    fn is_describing(&self, id: u64) -> bool;
}

/// How far the question has come with a communicator whose calls came before this one's.
#[derive(Clone, Copy)]
enum Step {
    Look(u64),
    Round(u64),
    Done,
}

pub(super) struct Query {
    pub asker: Asker,
    pub depth: u16,
    since: Instant,
    /// For each neighbour that has yet to answer: its first question that will do, and the round
    /// trips so far.
    pub awaited: BTreeMap<usize, (u64, u32)>,
    pub summary: Summary,
    /// The launch that was under way when it came.
    launch: Option<u64>,
    earlier: BTreeMap<u64, Step>,
    pub has_own_part: bool,
}

impl Query {
    pub fn new(asker: Asker, depth: u16, shared: &Shared) -> Self {
        Self {
            asker,
            depth,
            since: Instant::now(),
            awaited: BTreeMap::new(),
            summary: Summary::default(),
            launch: shared.lanes().first_launch.map(|launch| launch.number),
            earlier: BTreeMap::new(),
            has_own_part: false,
        }
    }

    /// NCCL cancels a communicator's earlier kernels by itself if it cannot connect, and only then
    /// returns the error. So the answer waits for that.
    pub fn waits_for_launch(&mut self, shared: &Shared) -> bool {
        if self.launch.is_some() {
            let confirmed = shared.order().work(shared.id).confirmed;
            let is_captured = shared.order().work(shared.id).is_captured;
            let mut lanes = shared.lanes();
            let launch = (lanes.first_launch.as_mut()).filter(|it| Some(it.number) == self.launch);
            let launch = launch.filter(|launch| match launch.previous {
                Some(ticket) if ticket >= confirmed || is_captured => {
                    self.since.elapsed() < VERDICT
                }
                // Until then its calls are not shared.
                _ => launch.since.elapsed() < VERDICT,
            });
            self.launch = launch.map(|launch| {
                launch.is_awaited = true;
                launch.number
            });
        }
        self.launch.is_some()
    }

    /// Follows this rank's calls back to those of its other communicators. Returns whether all that
    /// they could have read is accounted for, or the failure that has spoiled them.
    pub fn follow_back(
        &mut self,
        shared: &Shared,
        others: &mut impl Others,
    ) -> Result<bool, Cause> {
        // Before the results are looked at, so that they are at least as new.
        let has_looked = |(&id, step): (&u64, &Step)| match (step, others.shared(id)) {
            (&Step::Look(number), Some(other)) if other.has_looked(number) => Some(id),
            _ => None,
        };
        let looked = Vec::from_iter(self.earlier.iter().filter_map(has_looked));
        let earlier = Vec::from_iter(shared.order().earlier(shared.id).map(|work| {
            let failure = work.failure.as_ref().filter(|_| work.is_spoiled);
            (
                work.id,
                work.may_have_results(),
                failure.map(|it| it.0.clone()),
            )
        }));
        let mut is_done = true;
        for (id, has_results, spoiled) in earlier {
            let step = self.earlier.get(&id).copied();
            let Some(other) = others.shared(id) else {
                spoiled.map_or(Ok(()), Err)?;
                continue;
            };
            let next = match (step, spoiled) {
                (Some(Step::Done), _) => Step::Done,
                // What still runs has given nothing to the calls that have finished.
                (None, _) if !has_results => Step::Look(other.want_look()),
                (Some(Step::Look(_)), _) if !has_results && looked.contains(&id) => Step::Done,
                (Some(look @ Step::Look(_)), _) if !has_results => look,
                // A mismatch has yet to be put into words.
                (_, Some(_)) if others.is_describing(id) => return Ok(false),
                (_, Some(cause)) => return Err(cause),
                (_, None) if self.depth == 0 => {
                    self.summary.needed.insert(other.name as u64);
                    Step::Done
                }
                (Some(Step::Round(number)), None) => others
                    .round(id, self.depth - 1, number)
                    .map_or(Step::Round(number), |it| {
                        self.summary.asked.extend(&it.asked);
                        self.summary.needed.extend(&it.needed);
                        Step::Done
                    }),
                (_, None) => {
                    (others.start_round(id, self.depth - 1)).map_or(Step::Done, Step::Round)
                }
            };
            is_done &= matches!(next, Step::Done);
            self.earlier.insert(id, next);
        }
        Ok(is_done)
    }
}
