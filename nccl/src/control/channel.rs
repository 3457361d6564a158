//! One rank's channel, as launches, waits and aborts use it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::ends::Connected;
use super::gpu::Unfinished;
use super::node::{NOTICE, Node};
use super::process::Control;
use super::registrar::Listening;
use super::roster::Gpu;
use super::shared::Shared;
use super::wire::{Failure, FailureKind, Leaving, Note, Summary, UNCOUNTED};
use crate::os::mutex::lock;

pub(crate) struct Channel {
    pub(super) control: &'static Control,
    pub(super) shared: Arc<Shared>,
    listening: Mutex<Option<Listening>>,
    /// No error can reach the program any more.
    is_dropped: AtomicBool,
    pub(super) connected: Connected,
}

impl Channel {
    pub(super) fn open(
        control: &'static Control,
        shared: Shared,
        listening: Option<Listening>,
    ) -> Self {
        let shared = Arc::new(shared);
        let node = Box::new(Node::new(Arc::clone(&shared)));
        control.change(|all| all.nodes.all.insert(shared.id, node));
        Self {
            control,
            connected: Connected::new(shared.size),
            shared,
            listening: Mutex::new(listening),
            is_dropped: false.into(),
        }
    }

    pub(super) fn listening(&self) -> Option<Listening> {
        lock(&self.listening).clone()
    }

    /// `None` once the channel is closed.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        (self.control).change(|all| {
            all.nodes
                .all
                .get_mut(&self.shared.id)
                .map(|node| change(node))
        })
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Node) -> Option<T>) -> Option<T> {
        self.control
            .read(|all| read(all.nodes.all.get(&self.shared.id)?))
    }

    pub(super) fn wait<T>(
        &self,
        limit: Duration,
        mut find: impl FnMut(&Node) -> Option<T>,
    ) -> Option<T> {
        let found = self
            .control
            .wait(limit, |all| match all.nodes.all.get(&self.shared.id) {
                Some(node) => find(node).map(Some),
                None => Some(None),
            });
        found.flatten()
    }

    /// Brings all ranks up to date with this one, and this one with them.
    pub(super) fn round(&self, limit: Duration) -> Option<Summary> {
        let number = self.change(|node| node.start_round(0))?;
        self.wait(limit, |node| node.round(0, number).cloned())
    }

    /// Whether all of the communicator's ranks are on it.
    pub(crate) fn has_all_ranks(&self) -> bool {
        let is_uncounted = |leaving: &Leaving| leaving.status.collectives == UNCOUNTED;
        self.shared.roster.len() == self.shared.size
            && self
                .read(|node| node.notes.leaving.values().any(is_uncounted).then_some(()))
                .is_none()
    }

    /// The ranks that NCCL sees on this host, in order, with their GPUs.
    pub(crate) fn gpus_of_host(&self) -> Vec<(usize, Gpu)> {
        let Shared { roster, rank, .. } = &*self.shared;
        let here = roster
            .iter()
            .filter(|(_, member)| member.host == roster[rank].host);
        here.map(|(&rank, member)| (rank, member.gpu.clone()))
            .collect()
    }

    /// A framework may replay this rank's calls unseen.
    pub(crate) fn note_capture(&self) {
        self.shared.order().capture(self.shared.id);
    }

    /// `ask` has the progress thread [`look`](Self::look) soon. It must not block.
    pub(crate) fn on_look_wanted(
        &self,
        ask: impl Fn() + Send + Sync + std::panic::RefUnwindSafe + 'static,
    ) {
        self.shared.ask_for_look.get_or_init(|| Box::new(ask));
    }

    /// Takes note of how far the GPU has come. `look` is told whether to ask the driver afresh, about
    /// every stream, and gives `None` if it cannot.
    pub(crate) fn look(&self, look: impl FnOnce(bool) -> Option<Unfinished>) {
        let (shared, wanted) = (&self.shared, self.shared.looks_wanted.load(SeqCst));
        let (before, is_wanted) = (
            shared.order().before_look(shared.id),
            !shared.has_looked(wanted),
        );
        let Some(seen) = look(is_wanted) else { return };
        shared.order().looked(shared.id, before, seen);
        if is_wanted {
            shared.looks_made.fetch_max(wanted, SeqCst);
            self.control.change(|_| ());
        }
    }

    /// Whether the work that `seen` shows as finished is known to be right. Ask again until it is, or
    /// there is a [`failure`](Self::failure). `number` starts as 0.
    pub(crate) fn confirm(
        &self,
        number: &AtomicU64,
        covers_stream: bool,
        seen: impl FnOnce() -> Unfinished,
    ) -> bool {
        let shared = &*self.shared;
        if number.load(Relaxed) != 0 {
            return self.has_confirmed(number.load(Relaxed));
        }
        if covers_stream {
            self.follow_all();
        }
        let before = shared.order().before_look(shared.id);
        let (seen, mut order) = (seen(), shared.order());
        order.looked(shared.id, before, seen);
        let is_idle =
            order.work(shared.id).is_confirmed() && order.earlier(shared.id).next().is_none();
        if is_idle || shared.board.as_ref().is_some_and(|board| board.is_clear()) {
            let finished = order.work(shared.id).finished;
            order.confirm(shared.id, finished);
            return true;
        }
        drop(order);
        let started = self.change(Node::start_confirmation);
        number.store(started.unwrap_or(u64::MAX), Relaxed);
        self.has_confirmed(number.load(Relaxed))
    }

    /// Sleeps until that confirmation has ended, there is a failure, or `limit` has passed. Spinning
    /// would take the cores from the threads that answer.
    pub(crate) fn await_confirmation(&self, number: u64, limit: Duration) {
        let goes_on =
            |failure: &mut Option<Failure>| failure.is_none() && !self.has_confirmed(number);
        drop((self.shared.has_news).wait_timeout_while(lock(&self.shared.failure), limit, goes_on));
    }

    /// Whether all launches so far are known to be right.
    pub(crate) fn has_confirmed_all(&self) -> bool {
        self.shared.order().work(self.shared.id).is_confirmed()
    }

    pub(crate) fn has_confirmed(&self, number: u64) -> bool {
        self.shared.confirmed.load(SeqCst) >= number
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Failure> {
        let has_failure = self.shared.has_failure.load(SeqCst);
        has_failure
            .then(|| lock(&self.shared.failure).clone())
            .flatten()
    }

    /// Tells the other ranks why `rank` ends the communicator. `has_cancelled` if NCCL already may have.
    pub(crate) fn fail(&self, kind: FailureKind, rank: usize, reason: &str, has_cancelled: bool) {
        self.change(|node| {
            node.fail(kind, rank, node.cause(rank, reason));
            if has_cancelled {
                node.spoil_unannounced();
            }
        });
    }

    /// Comes between a [failure](Self::fail) and the cancel. It gives all ranks a moment to hand their
    /// programs the error and to confirm their other work, which the garbage then cannot reach.
    pub(crate) fn before_cancel(&self) {
        let (until, mut is_ready) = (Instant::now() + NOTICE, false);
        while !is_ready && Instant::now() < until && !self.shared.is_spoiled.load(SeqCst) {
            self.change(Node::hurry);
            let Some(Summary { is_busy, .. }) =
                self.round(until.saturating_duration_since(Instant::now()))
            else {
                break;
            };
            is_ready = !is_busy;
            if is_busy {
                std::thread::sleep(NOTICE / 100);
            }
        }
        self.change(|node| match is_ready {
            true => node.post(Note::Spoiled),
            false => node.spoil_unannounced(),
        });
    }

    /// The program is given the error, so what it launches from now on is its own choice.
    pub(crate) fn note_told(&self) {
        if !self.is_dropped.load(Relaxed) {
            self.shared.order().tell(self.shared.id);
        }
    }

    pub(crate) fn was_told(&self) -> bool {
        self.shared.order().work(self.shared.id).was_told()
    }

    pub(crate) fn note_dropped(&self) {
        self.is_dropped.store(true, Relaxed);
    }

    /// Whether `other` is this rank's too, and its failure the first cause of this one's.
    pub(crate) fn follows(&self, other: &Self) -> bool {
        let Some(own) = self.failure().filter(|it| it.kind == FailureKind::Followed) else {
            return false;
        };
        let failures = self.shared.order().failures_beside(self.shared.id);
        (failures.iter()).any(|(id, cause)| *id == other.shared.id && cause.is(&own.cause))
    }

    pub(crate) fn ask_for_histories(&self) {
        self.change(|node| node.post(Note::WantsHistory));
    }

    pub(crate) fn is_history_wanted(&self) -> bool {
        self.shared.wants_history.load(SeqCst)
    }

    /// Takes this rank off the channel, once the others have what it has told them.
    pub(crate) fn close(&self) {
        if self.shared.is_spoiled.load(SeqCst) {
            self.round(NOTICE);
        }
        self.remove();
    }

    fn remove(&self) {
        *lock(&self.listening) = None;
        self.control.change(|all| {
            all.nodes.all.remove(&self.shared.id);
            self.shared.order().end(self.shared.id);
        });
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.control.process.is_current() {
            self.remove();
            self.shared.order().remove(self.shared.id);
        }
    }
}
