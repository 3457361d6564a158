//! One rank's channel, as launches, waits and aborts use it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::board::Comparison;
use super::call::Call;
use super::gpu::Unfinished;
use super::lanes::{FirstLaunch, LaneId, Lanes};
use super::node::{DIED, NOTICE, Node};
use super::process::Control;
use super::registrar::Listening;
use super::roster::Gpu;
use super::shared::Shared;
use super::wire::{Failure, FailureKind, Leaving, Note, Position, Summary};
use crate::os::exit;
use crate::os::mutex::lock;

/// How long work may stand still before a rank that has left counts as the reason. One that has died
/// may have done its part first, so that takes longer.
const AFTER_LEAVING: Duration = Duration::from_millis(250);
const AFTER_DEATH: Duration = Duration::from_millis(500);
/// How long work may stand still behind another communicator's failure.
const BEHIND_FAILURE: Duration = Duration::from_millis(500);
/// How many of its last calls a rank that leaves puts into words.
const LAST_CALLS: usize = 32;
/// In place of the count of a rank that goes on in other code.
const UNCOUNTED: u64 = u64::MAX;

pub(crate) struct Channel {
    pub(super) control: &'static Control,
    pub(super) shared: Arc<Shared>,
    listening: Mutex<Option<Listening>>,
    /// No error can reach the program any more.
    is_dropped: AtomicBool,
}

/// The calls of one launch, as they are added.
pub(crate) struct Calls<'c> {
    shared: &'c Shared,
    lanes: &'c mut Lanes,
    digest: u64,
    comparison: Comparison,
    differing: Option<Position>,
}

impl Calls<'_> {
    /// A framework has captured one of its messages, whose replays nobody sees.
    pub(crate) fn stop_counting(&mut self, lane: LaneId) {
        self.lanes.stop_counting(lane);
    }

    /// One that is recorded or captured counts only when it is replayed.
    #[inline(always)]
    pub(crate) fn add(&mut self, lane: LaneId, call: &Call, is_counted: bool) {
        let (
            word,
            Shared {
                rank,
                roster,
                size,
                board,
                ..
            },
        ) = (call.word(), self.shared);
        let peer = match lane {
            LaneId::Collectives => None,
            LaneId::To(peer) => Some((peer, 1)),
            LaneId::From(peer) => Some((peer, 2)),
        };
        let place = peer.map_or(0, |(peer, direction)| peer as u64 * 4 + direction);
        let own = word
            .0
            .wrapping_add((place << 1 | u64::from(is_counted)).rotate_right(24));
        self.digest = (self.digest.rotate_left(5) ^ own).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if !is_counted
            || peer.is_some_and(|(peer, _)| {
                peer == *rank || roster.len() < *size && !roster.contains_key(&peer)
            })
        {
            return;
        }
        let Some((index, agrees)) = self.lanes.push(lane, word, call) else {
            return;
        };
        let position = lane.position(*rank, index);
        self.differing = self.differing.or((!agrees).then_some(position));
        if let Some(board) = board {
            self.comparison = self.comparison.max(board.compare(position, word));
        }
    }
}

/// A launch between its announcement and NCCL's answer.
#[derive(Clone, Copy)]
pub(crate) struct Launching {
    pub ticket: u64,
    /// Its digest, if it is the first of its kind.
    first: Option<u64>,
    has_doubt: bool,
    /// It is known to differ from another rank's, and must not be launched.
    pub differs: bool,
}

impl Channel {
    pub(super) fn open(
        control: &'static Control,
        shared: Shared,
        listening: Option<Listening>,
    ) -> Self {
        exit::before_all(leave_at_exit);
        let shared = Arc::new(shared);
        let node = Box::new(Node::new(Arc::clone(&shared)));
        control.change(|all| all.nodes.all.insert(shared.id, node));
        Self {
            control,
            shared,
            listening: Mutex::new(listening),
            is_dropped: false.into(),
        }
    }

    pub(super) fn listening(&self) -> Option<Listening> {
        lock(&self.listening).clone()
    }

    /// `None` once the channel is closed.
    fn change<T>(&self, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        (self.control).change(|all| {
            all.nodes
                .all
                .get_mut(&self.shared.id)
                .map(|node| change(node))
        })
    }

    fn read<T>(&self, read: impl FnOnce(&Node) -> Option<T>) -> Option<T> {
        self.control
            .read(|all| read(all.nodes.all.get(&self.shared.id)?))
    }

    fn wait<T>(&self, limit: Duration, mut find: impl FnMut(&Node) -> Option<T>) -> Option<T> {
        let found = self
            .control
            .wait(limit, |all| match all.nodes.all.get(&self.shared.id) {
                Some(node) => find(node).map(Some),
                None => Some(None),
            });
        found.flatten()
    }

    /// Brings all ranks up to date with this one, and this one with them.
    fn round(&self, limit: Duration) -> Option<Summary> {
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

    /// Tells the other ranks of a launch that is about to be made. The handle is locked.
    ///
    /// Its results stay on the GPU unless they are host values. A *mixed* replay holds several
    /// communicators.
    #[inline(always)]
    pub(crate) fn announce(
        &self,
        is_on_device: bool,
        is_mixed: bool,
        add: impl FnOnce(&mut Calls<'_>),
    ) -> Launching {
        let shared = &*self.shared;
        let (ticket, previous) = shared.order().launch(shared.id, is_on_device, is_mixed);
        let mut lanes = shared.lanes();
        lanes.launch += 1;
        let mut calls = Calls {
            shared,
            lanes: &mut lanes,
            digest: 1,
            comparison: Comparison::Agrees,
            differing: None,
        };
        add(&mut calls);
        let Calls {
            digest,
            comparison,
            differing,
            ..
        } = calls;
        let mut launching = Launching {
            ticket,
            first: None,
            has_doubt: false,
            differs: false,
        };
        if comparison != Comparison::Agrees || differing.is_some() {
            drop(lanes);
            launching.differs = self.settle_dispute(comparison, differing);
            lanes = shared.lanes();
        }
        if *lanes.known_launch(digest) != digest {
            let (number, since, is_awaited) = (lanes.launch, Instant::now(), false);
            lanes.first_launch = Some(FirstLaunch {
                number,
                since,
                previous,
                is_awaited,
            });
            let board = shared
                .board
                .as_ref()
                .filter(|it| it.is_local && previous.is_some());
            launching.has_doubt = board.inspect(|board| board.family.add_doubt()).is_some();
            launching.first = Some(digest);
        }
        launching
    }

    /// Returns whether the calls differ.
    #[cold]
    fn settle_dispute(&self, comparison: Comparison, differing: Option<Position>) -> bool {
        self.shared.order().note_uncompared(self.shared.id);
        match differing {
            Some(position) => drop(self.change(|node| node.mismatch(position))),
            None if comparison == Comparison::Disputed => drop(self.round(2 * NOTICE)),
            None => return false,
        }
        let is_mismatch = self.read(|node| node.notes.mismatch()).is_some();
        is_mismatch && self.wait(2 * NOTICE, |_| self.failure()).is_some()
    }

    /// NCCL has taken the launch, refused it, or failed. A failure that may have cancelled anything
    /// has been [reported](Self::fail).
    #[inline(always)]
    pub(crate) fn launched(&self, launching: Launching, is_taken: bool, is_refused: bool) {
        if is_refused {
            self.shared.lanes().take_back();
        }
        let Some(digest) = launching.first else {
            return;
        };
        let mut lanes = self.shared.lanes();
        if is_taken {
            *lanes.known_launch(digest) = digest;
        }
        let is_awaited = lanes.first_launch.take().is_some_and(|it| it.is_awaited);
        drop(lanes);
        let board = self.shared.board.as_ref().filter(|_| launching.has_doubt);
        board.inspect(|board| board.family.remove_doubt());
        if is_awaited {
            self.control.wake();
        }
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
            shared.order().wait(shared.id);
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

    /// Fails if the work has `stalled` for want of a rank that is no longer there, or behind a failure
    /// on another communicator. `awaits` tells whether an unfinished call needs a rank.
    pub(crate) fn check_stall(
        &self,
        stalled: Duration,
        is_waiting: bool,
        awaits: impl Fn(usize) -> bool,
    ) {
        let shared = &*self.shared;
        if stalled < AFTER_LEAVING || shared.has_failure.load(SeqCst) {
            return;
        }
        let departed = shared.has_departures.load(SeqCst).then(|| {
            self.read(|node| {
                let notes = &node.notes;
                (notes.leaving.keys().chain(notes.gone.keys())).find_map(|&rank| {
                    let leaving = notes.leaving.get(&rank);
                    let count = leaving.map(|leaving| leaving.status.collectives);
                    let (kind, reason) = match leaving {
                        _ if rank == shared.rank || count == Some(UNCOUNTED) => return None,
                        Some(it) if shared.lanes().is_ahead_of(rank, it.status.collectives) => {
                            (it.kind, &*it.reason)
                        }
                        Some(it) if it.has_finished => return None,
                        _ if stalled < AFTER_DEATH || !awaits(rank) => return None,
                        _ => leaving.map_or((FailureKind::Died, DIED), |it| (it.kind, &*it.reason)),
                    };
                    Some((kind, rank, node.cause(rank, reason)))
                })
            })
        });
        let followed = || {
            let cause = shared
                .order()
                .failure_before(shared.id, BEHIND_FAILURE, is_waiting);
            Some((
                FailureKind::Followed,
                shared.rank,
                cause.filter(|_| stalled >= BEHIND_FAILURE)?,
            ))
        };
        if let Some((kind, rank, cause)) = departed.flatten().or_else(followed) {
            self.change(|node| node.fail(kind, rank, cause));
        }
    }

    /// The ranks that do not answer, and one that has not made this rank's last collective.
    pub(crate) fn laggards(&self) -> (Vec<usize>, Option<(u64, usize)>) {
        let own = self.shared.lanes().collectives();
        let round = self.round(NOTICE / 5);
        let slowest = round
            .and_then(|summary| summary.slowest)
            .filter(|it| it.0 < own);
        let mut silent = self
            .read(|node| Some(node.silent_ranks(None)))
            .unwrap_or_default();
        silent.sort_unstable();
        (silent, slowest)
    }

    /// The ranks whose processes have ended without closing the communicator.
    pub(crate) fn dead_ranks(&self) -> Vec<usize> {
        let dead = |node: &Node| {
            let is_dead = |rank: &&usize| {
                (node.notes.leaving.get(rank)).is_none_or(|it| it.kind == FailureKind::Died)
            };
            Some(node.notes.gone.keys().filter(is_dead).copied().collect())
        };
        self.read(dead).unwrap_or_default()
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

    pub(crate) fn note_dropped(&self) {
        self.is_dropped.store(true, Relaxed);
    }

    /// Whether `other` is this rank's too, and its failure the first cause of this one's.
    pub(crate) fn follows(&self, other: &Self) -> bool {
        let Some(own) = self.failure().filter(|it| it.kind == FailureKind::Followed) else {
            return false;
        };
        let failures = self.shared.order().failures_beside(self.shared.id);
        failures.contains(&(other.shared.id, own.cause))
    }

    pub(crate) fn ask_for_histories(&self) {
        self.change(|node| node.post(Note::WantsHistory));
    }

    pub(crate) fn is_history_wanted(&self) -> bool {
        self.shared.wants_history.load(SeqCst)
    }

    /// Tells the other ranks that this one has finished its last call, and why. With no `reason` it
    /// goes on in other code.
    pub(crate) fn leave(&self, reason: Option<&str>, has_failed: bool) {
        if !self.shared.is_spoiled.load(SeqCst) {
            let ranks = [Arc::clone(&self.shared)];
            leave(
                self.control,
                &ranks,
                (FailureKind::Aborted, has_failed),
                reason,
            );
        }
        if has_failed {
            let cause = self.read(|node| Some(node.cause(self.shared.rank, reason?)));
            cause.inspect(|cause| self.shared.order().fail(self.shared.id, cause));
        }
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

/// Confirms what these ranks have finished, tells the others that they leave, and sees it arrive.
fn leave(control: &Control, ranks: &[Arc<Shared>], how: (FailureKind, bool), reason: Option<&str>) {
    let each = |start: &dyn Fn(&mut Node) -> u64, has_ended: &dyn Fn(&Node, u64) -> bool| {
        let numbers = control.change(|all| {
            let start =
                |rank: &Arc<Shared>| Some((rank.id, start(all.nodes.all.get_mut(&rank.id)?)));
            Vec::from_iter(ranks.iter().filter_map(start))
        });
        control.wait(NOTICE, |all| {
            let has_ended = |(id, number): &(u64, u64)| {
                (all.nodes.all.get(id)).is_none_or(|it| has_ended(it, *number))
            };
            numbers.iter().all(has_ended).then_some(())
        });
    };
    // Those who are leaving too need nothing more, and may be gone before they answer.
    let is_last = |node: &Node| {
        let has_left =
            |rank| node.notes.leaving.contains_key(rank) || node.notes.gone.contains_key(rank);
        (node.shared.roster.keys()).all(|rank| *rank == node.shared.rank || has_left(rank))
    };
    each(&Node::start_confirmation, &|node, number| {
        node.shared.confirmed.load(SeqCst) >= number || node.notes.is_spoiled || is_last(node)
    });
    let announce = |node: &mut Node| {
        node.post(Note::Leaving(
            node.shared.rank,
            Box::new(last_words(node, how, reason)),
        ));
        node.start_round(0)
    };
    each(&announce, &|node, number| {
        node.round(0, number).is_some() || is_last(node)
    });
}

fn last_words(
    node: &Node,
    (kind, has_failed): (FailureKind, bool),
    reason: Option<&str>,
) -> Leaving {
    let (shared, mut status) = (&node.shared, node.status());
    if reason.is_none() {
        status.collectives = UNCOUNTED;
    }
    let mut reason = reason.unwrap_or_default().to_owned();
    if let Some((_, first)) = shared.order().failures_beside(shared.id).first() {
        reason += &format!("\n  before that, {first}");
    }
    let has_finished = shared.order().work(shared.id).has_finished() && !has_failed;
    let lanes = shared.lanes();
    let calls = lanes.uncompared().take(LAST_CALLS);
    let calls = calls
        .map(|(position, call)| (position, call.to_string()))
        .collect();
    Leaving {
        kind,
        status,
        has_finished,
        reason,
        calls,
    }
}

/// For a process that ends without dropping its communicators.
fn leave_at_exit(status: i32) {
    let Some(control) = Control::running() else {
        return;
    };
    let ranks = control.read(|all| {
        let is_open = |node: &&Node| {
            !node.notes.is_spoiled && !node.notes.leaving.contains_key(&node.shared.rank)
        };
        let open = all.nodes.all.values().map(|node| &**node).filter(is_open);
        Vec::from_iter(open.map(|node| Arc::clone(&node.shared)))
    });
    let looks = Vec::from_iter(ranks.iter().map(|rank| rank.want_look()));
    let has_looked = || {
        ranks
            .iter()
            .zip(&looks)
            .all(|(rank, &look)| rank.has_looked(look))
    };
    control.wait(NOTICE / 5, |_| has_looked().then_some(()));
    let reason = format!("its process exited with status {status} while other ranks needed it");
    leave(control, &ranks, (FailureKind::Died, false), Some(&reason));
}
