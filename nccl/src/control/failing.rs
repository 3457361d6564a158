//! What a rank makes of a note, and of another rank that is gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::node::{NOTICE, Node};
use super::wire::{Cause, DIED, Failure, FailureKind, Note, Position, Status};
use crate::os::mutex::lock;

impl Node {
    pub fn cause(&self, rank: usize, reason: &str) -> Cause {
        Cause {
            channel: self.shared.name,
            communicator: self.shared.title.clone(),
            world_rank: (self.shared.roster.get(&rank)).map_or(rank, |member| member.world_rank),
            reason: reason.into(),
        }
    }

    pub fn fail(&mut self, kind: FailureKind, rank: usize, cause: Cause) {
        self.post(Note::Failed(Box::new(Failure { kind, rank, cause })));
    }

    /// Garbage may be on its way before the other ranks know, so no wait of the family trusts its board again.
    pub fn spoil_unannounced(&mut self) {
        let board = self.shared.board.as_ref();
        if let Some(board) = board.filter(|board| board.is_local && !self.notes.is_spoiled) {
            board.family.add_doubt();
        }
        self.post(Note::Spoiled);
    }

    pub fn mismatch(&mut self, position: Position) {
        let cause = self.cause(self.shared.rank, "the ranks made different calls");
        self.fail(FailureKind::Mismatch(position), self.shared.rank, cause);
        self.spoil_unannounced();
    }

    pub fn post(&mut self, note: Note) {
        if !self.notes.add(&note) {
            return;
        }
        let shared = Arc::clone(&self.shared);
        match note {
            Note::Failed(failure) => {
                shared.board.as_ref().inspect(|board| board.mark_failed());
                shared.order().fail(shared.id, &failure.cause);
                let Some(position) = self.notes.mismatch() else {
                    return self.publish_failure();
                };
                let own = (shared.lanes().recent_call(position)).map(ToString::to_string);
                own.into_iter()
                    .for_each(|call| self.post(Note::Made(shared.rank, call)));
                self.describing = Some((self.start_round(0), Instant::now()));
            }
            Note::Spoiled => {
                shared.order().work(shared.id).is_spoiled = true;
                shared.is_spoiled.store(true, SeqCst);
            }
            Note::WantsHistory => shared.wants_history.store(true, SeqCst),
            Note::Leaving(..) => shared.has_departures.store(true, SeqCst),
            Note::Gone(rank, status) => self.lose(rank, status),
            Note::Made(..) | Note::Split(..) => {}
        }
    }

    pub fn publish_failure(&mut self) {
        let mut failure = self.notes.failure.clone();
        if let (Some(failure), Some(position)) = (&mut failure, self.notes.mismatch()) {
            let calls = self.notes.describe(position);
            let reason = format!("{}\n{calls}", failure.cause.reason);
            failure.cause.reason = calls;
            let mut order = self.shared.order();
            let noted = order.work(self.shared.id).failure.iter_mut();
            noted.for_each(|(cause, ..)| cause.reason.clone_from(&reason));
        }
        *lock(&self.shared.failure) = failure;
        self.shared.has_failure.store(true, SeqCst);
        self.shared.has_news.notify_all();
    }

    /// Its process refuses a connection. A rank cancels once all know, or after the notice. So it can
    /// have done so unheard only if it has been silent for as long.
    pub fn find_gone(&mut self, rank: usize) {
        let status = match self.links.get(&rank) {
            Some(link) if link.was_heard_within(NOTICE) => {
                Some(link.status_of(rank).unwrap_or_default())
            }
            // Until then it had the neighbour that it died with.
            Some(link) if link.is_new() => (self.inherited.get(&rank))
                .filter(|(_, since)| since.elapsed() < NOTICE / 2)
                .map(|&(status, _)| status),
            _ => None,
        };
        self.post(Note::Gone(rank, status));
    }

    fn lose(&mut self, rank: usize, status: Option<Status>) {
        self.shared.has_departures.store(true, SeqCst);
        let link = self.links.get(&rank);
        if let Some(link) = link.filter(|link| link.was_heard_within(NOTICE)) {
            let statuses = link.statuses.iter();
            (self.inherited)
                .extend(statuses.map(|&(other, status)| (other, (status, Instant::now()))));
        }
        let own = link.and_then(|link| link.status_of(rank));
        let latest = own
            .into_iter()
            .chain(status)
            .max_by_key(|it| it.collectives);
        self.notes.gone.insert(rank, latest.unwrap_or_default());
        let board = self.shared.board.as_ref();
        let may_have_cancelled = match &self.notes.failure {
            Some(failure) if failure.kind != FailureKind::Died => true,
            _ => status.is_none() && !board.is_some_and(|board| board.has_no_failure()),
        };
        if may_have_cancelled && !self.notes.leaving.contains_key(&rank) || rank == self.shared.rank
        {
            self.distrust(rank, DIED);
        }
        self.build_tree();
    }

    fn distrust(&mut self, rank: usize, reason: &str) {
        self.fail(FailureKind::Died, rank, self.cause(rank, reason));
        self.spoil_unannounced();
    }

    /// Fails if unconfirmed work needs the word of a rank that can no longer give it.
    pub fn check_gone(&mut self) {
        let shared = Arc::clone(&self.shared);
        if self.notes.gone.is_empty()
            || self.notes.is_spoiled
            || shared.board.as_ref().is_some_and(|board| board.is_clear())
            || shared.order().work(shared.id).is_confirmed()
        {
            return;
        }
        let unknown = self.notes.gone.iter().find_map(|(&rank, last)| {
            let (is_unknown, reason) = match self.notes.leaving.get(&rank) {
                Some(leaving) => (leaving.status.is_exposed, &*leaving.reason),
                None => (
                    last.is_exposed || shared.lanes().is_ahead_of(rank, last.collectives),
                    DIED,
                ),
            };
            is_unknown.then(|| (rank, reason.to_owned()))
        });
        if let Some((rank, reason)) = unknown {
            self.distrust(rank, &reason);
        }
    }
}
