//! The order of the launches on one GPU, which tells whose garbage a call could carry on.
//!
//! Each launch and each wait takes a *ticket*. A call can have read another communicator's result only
//! if it has a later ticket, that call has finished, and the program had not been given its error.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::board::Board;
use super::wire::Cause;
use crate::os::clock::Moment;
use crate::os::fork::Process;
use crate::os::mutex::lock;

const NEVER: u64 = u64::MAX;

/// What the driver says of a communicator's launches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unfinished {
    /// The ticket of the oldest that has not finished.
    pub oldest: Option<u64>,
    pub is_launching: bool,
    /// A later one has, on another stream.
    pub is_overtaken: bool,
}

/// The first and the last of some tickets that are not confirmed.
#[derive(Clone, Copy, Default)]
struct Tickets(Option<(u64, u64)>);

impl Tickets {
    #[inline(always)]
    fn add(&mut self, first: u64, last: u64) {
        let (earlier, later) = self.0.unwrap_or((first, last));
        self.0 = Some((earlier.min(first), later.max(last)));
    }

    fn confirm(&mut self, below: u64) {
        let left = self.0.filter(|&(_, last)| last >= below);
        self.0 = left.map(|(first, last)| (first.max(below), last));
    }
}

/// One rank's work on one communicator.
#[derive(Default)]
pub(super) struct Work {
    pub id: u64,
    /// The communicator that the job began with, and this rank's number there.
    job: (u128, usize),
    board: Option<Arc<Board>>,
    born: u64,
    /// The last launch's ticket.
    pub launched: u64,
    /// All tickets below these have finished, and are known to be right.
    pub finished: u64,
    pub confirmed: u64,
    is_overtaken: bool,
    /// Launches whose results stay on the GPU, and those with the waits, which may use others' results.
    sources: Tickets,
    dependents: Tickets,
    /// A framework replays calls unseen.
    pub is_captured: bool,
    /// The last replay that held several communicators, whose markers say nothing of its parts.
    mixed: Option<u64>,
    /// The last launch that the board could not compare.
    uncompared: Option<u64>,
    has_doubt: bool,
    /// With the next ticket at its first cause, and the time.
    pub failure: Option<(Cause, u64, Moment)>,
    pub is_spoiled: bool,
    /// The next ticket when the program was given the error, and the ids of those that followed by then.
    told: Option<(u64, Vec<u64>)>,
    pub has_ended: bool,
    is_dropped: bool,
}

impl Work {
    /// Whether `later` would be spoiled by this one's unconfirmed calls, if it had work with these tickets.
    #[inline(always)]
    fn could_spoil(&self, later: &Self, (first, last): (u64, u64)) -> bool {
        // Ranks of one job that share a GPU do not share their buffers.
        let is_same_rank = self.job.0 != later.job.0 || self.job.1 == later.job.1;
        // A communicator that is made after the failure is the program's recovery from it.
        let is_older = (self.failure.as_ref()).is_none_or(|(_, failed, _)| later.born < *failed);
        self.sources.0.is_some_and(|(source, _)| source < last)
            && (self.told.as_ref())
                .is_none_or(|(told, ids)| first < *told && ids.contains(&later.id))
            && self.id != later.id
            && !later.has_ended
            && is_same_rank
            && is_older
    }

    #[inline(always)]
    fn precedes(&self, later: &Self) -> bool {
        (later.dependents.0).is_some_and(|tickets| self.could_spoil(later, tickets))
    }

    /// Whether an unconfirmed call has finished, as of the last look.
    pub fn may_have_results(&self) -> bool {
        let is_unseen = self.is_captured || self.mixed.is_some() || self.has_ended;
        is_unseen || self.is_overtaken || self.sources.0.is_some_and(|it| it.0 < self.finished)
    }

    /// It changes with each launch, and as launches finish.
    pub fn stage(&self) -> (u64, u64) {
        (self.launched, self.finished.min(self.launched + 1))
    }

    pub fn has_finished(&self) -> bool {
        self.launched < self.finished
    }

    pub fn was_told(&self) -> bool {
        self.told.is_some()
    }

    /// Whether a confirmation has covered all that had a ticket by the last look.
    pub fn is_settled(&self) -> bool {
        self.launched < self.confirmed && self.finished <= self.confirmed
    }

    pub fn is_confirmed(&self) -> bool {
        self.launched < self.confirmed && !self.is_captured
    }

    /// The family that counts its doubts, if all of them are counted. A cancel that all were
    /// ready for is none, though a late rank can still launch into its garbage.
    #[inline(always)]
    fn family(&self) -> Option<u64> {
        let board =
            (self.board.as_ref()).filter(|board| board.is_whole() && self.failure.is_none());
        board.map(|board| board.family.id())
    }
}

/// Locked last.
pub(super) struct Order {
    next: u64,
    all: Vec<Work>,
}

impl Order {
    pub fn of(uuid: [u8; 16]) -> Arc<Mutex<Self>> {
        type ByProcessAndDevice = BTreeMap<(u32, [u8; 16]), Arc<Mutex<Order>>>;
        static ALL: Mutex<ByProcessAndDevice> = Mutex::new(BTreeMap::new());
        let (next, all, key) = (1, Vec::new(), (Process::current().number(), uuid));
        let new = || Arc::new(Mutex::new(Self { next, all }));
        Arc::clone(lock(&ALL).entry(key).or_insert_with(new))
    }

    pub fn add(&mut self, id: u64, job: (u128, usize), board: Option<Arc<Board>>) {
        self.all.push(Work {
            id,
            job,
            board,
            born: self.next,
            finished: self.next,
            confirmed: self.next,
            ..Work::default()
        });
        self.next += 1;
    }

    /// Its channel keeps it in the list.
    #[inline(always)]
    pub fn work(&mut self, id: u64) -> &mut Work {
        let work = self.all.iter_mut().find(|work| work.id == id);
        work.expect("it is removed with its channel")
    }

    /// Returns the launch's ticket, and the one before it if that is not confirmed.
    #[inline(always)]
    pub fn launch(&mut self, id: u64, is_on_device: bool, is_mixed: bool) -> (u64, Option<u64>) {
        let ticket = self.next;
        self.next += 1;
        let work = self.work(id);
        let previous = (!work.is_confirmed()).then_some(work.launched);
        work.launched = ticket;
        if is_mixed {
            work.mixed = Some(ticket);
        }
        // A host value is sent after a wait, and read after another.
        if is_on_device {
            // Others are in doubt for its first unconfirmed call, and it for calls before its last.
            let follows_itself = work.sources.0.is_some_and(|(_, last)| last == ticket - 1);
            let changes_nothing =
                !is_mixed && (follows_itself || work.has_doubt && work.sources.0.is_some());
            work.sources.add(if is_mixed { 0 } else { ticket }, ticket);
            work.dependents.add(ticket, ticket);
            if !changes_nothing {
                self.count_doubts();
            }
        }
        (ticket, previous)
    }

    /// A wait answers for all that its stream held, whichever communicator launched it.
    pub fn wait(&mut self, id: u64) {
        let ticket = self.next;
        self.next += 1;
        self.work(id).dependents.add(ticket, ticket);
        self.count_doubts();
    }

    pub fn capture(&mut self, id: u64) {
        let work = self.work(id);
        work.is_captured = true;
        work.sources.add(0, NEVER);
        work.dependents.add(0, NEVER);
        self.count_doubts();
    }

    pub fn note_uncompared(&mut self, id: u64) {
        let work = self.work(id);
        work.uncompared = Some(work.launched);
        self.count_doubts();
    }

    /// To give to [`looked`](Self::looked), from before the look.
    pub fn before_look(&mut self, id: u64) -> (u64, u64) {
        (self.next, self.work(id).launched)
    }

    pub fn looked(&mut self, id: u64, (next, launched): (u64, u64), seen: Unfinished) {
        let (work, most) = (
            self.work(id),
            if seen.is_launching { launched } else { next },
        );
        work.finished = work.finished.max(seen.oldest.unwrap_or(most).min(most));
        work.is_overtaken = seen.oldest.is_some() && (seen.is_overtaken || work.is_overtaken);
    }

    pub fn confirm(&mut self, id: u64, below: u64) {
        let work = self.work(id);
        work.confirmed = work.confirmed.max(below);
        if !work.is_captured {
            work.sources.confirm(below);
            work.dependents.confirm(below);
        }
        work.mixed.take_if(|ticket| *ticket < below);
        work.uncompared.take_if(|ticket| *ticket < below);
        self.count_doubts();
    }

    /// Keeps a doubt in the family of each communicator whose board cannot speak for its work.
    fn count_doubts(&mut self) {
        for index in 0..self.all.len() {
            let work = &self.all[index];
            let Some(board) = work.board.as_ref().filter(|board| board.is_local) else {
                continue;
            };
            let is_unseen = |it: &Work| it.precedes(work) && it.family() != Some(board.family.id());
            let has_doubt = work.uncompared.is_some() || self.all.iter().any(is_unseen);
            match (work.has_doubt, has_doubt) {
                (false, true) => board.family.add_doubt(),
                // What it has sent stays in doubt.
                (true, false) if !work.has_ended => board.family.remove_doubt(),
                _ => continue,
            }
            self.all[index].has_doubt = has_doubt;
        }
    }

    /// The communicators with unconfirmed calls that this one's may follow.
    pub fn earlier(&self, id: u64) -> impl Iterator<Item = &Work> {
        let own = self.all.iter().find(|work| work.id == id);
        (self.all.iter()).filter(move |work| own.is_some_and(|own| work.precedes(own)))
    }

    /// Those that a cancel of this one could spoil, by their calls so far or their next.
    pub fn at_risk(&self, id: u64) -> impl Iterator<Item = &Work> {
        let own = self.all.iter().find(|work| work.id == id);
        let could = |own: &Work, it| own.precedes(it) || own.could_spoil(it, (self.next, NEVER));
        (self.all.iter()).filter(move |work| own.is_some_and(|own| could(own, work)))
    }

    /// A failure of at least that `age`, whose calls may hold up this one's calls or its wait.
    pub fn failure_before(&self, id: u64, age: Duration, is_waiting: bool) -> Option<Cause> {
        let own = self.all.iter().find(|work| work.id == id)?;
        let holds_up = |work: &&Work| {
            work.precedes(own) || is_waiting && work.could_spoil(own, (self.next, NEVER))
        };
        let failures = (self.all.iter().filter(holds_up)).filter_map(|work| work.failure.as_ref());
        let old = failures.filter(|(.., since)| since.elapsed() >= age);
        old.min_by_key(|(_, ticket, _)| *ticket)
            .map(|it| it.0.clone())
    }

    /// This rank's communicators that have failed, the first one first.
    pub fn failures_beside(&self, id: u64) -> Vec<(u64, Cause)> {
        let own = self.all.iter().find(|work| work.id == id);
        let is_own =
            |work: &&Work| own.is_some_and(|own| own.job.1 == work.job.1 && own.id != work.id);
        let failed = (self.all.iter().filter(is_own))
            .filter_map(|work| Some((work.id, work.failure.as_ref()?)))
            .filter(|(_, (_, ticket, _))| own.is_some_and(|own| own.born < *ticket));
        let mut failed = Vec::from_iter(failed);
        failed.sort_by_key(|(_, (_, ticket, _))| *ticket);
        Vec::from_iter(failed.into_iter().map(|(id, it)| (id, it.0.clone())))
    }

    pub fn fail(&mut self, id: u64, cause: &Cause) {
        // It dates from the error that the program was given, so that what was made since is exempt.
        let own = self.all.iter().find(|work| work.id == id);
        let is_cause = |work: &&Work| {
            work.failure.as_ref().is_some_and(|it| it.0.is(cause))
                || work.is_spoiled && own.is_some_and(|own| work.precedes(own))
        };
        let told = (self.all.iter().filter(is_cause)).find_map(|it| Some(it.told.as_ref()?.0));
        let failure = (cause.clone(), told.unwrap_or(self.next), Moment::now());
        self.next += 1;
        self.work(id).failure.get_or_insert(failure);
        self.count_doubts();
    }

    pub fn tell(&mut self, id: u64) {
        let own = self.all.iter().find(|work| work.id == id);
        let later = (self.all.iter()).filter(|work| own.is_some_and(|own| own.precedes(work)));
        let told = (self.next, later.map(|work| work.id).collect());
        self.work(id).told.get_or_insert(told);
        self.count_doubts();
    }

    /// Nothing more can be learned of it. Without a failure, its last wait answered for it.
    pub fn end(&mut self, id: u64) {
        if self.work(id).failure.is_none() {
            self.work(id).is_captured = false;
            self.work(id).sources = Tickets::default();
        }
        let work = self.work(id);
        (work.has_ended, work.is_spoiled) = (true, true);
        self.count_doubts();
    }

    /// Its channel is dropped. The last failure stays, to be named, and so does any that can still spoil.
    pub fn remove(&mut self, id: u64) {
        (self.work(id).board, self.work(id).is_dropped) = (None, true);
        let is_needed = |work: &Work| {
            !work.is_dropped
                || work.id == id && work.failure.is_some()
                || self.at_risk(work.id).next().is_some()
        };
        let mut needed = Vec::from_iter(self.all.iter().map(is_needed)).into_iter();
        self.all.retain(|_| needed.next() == Some(true));
    }
}
