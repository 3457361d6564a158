//! Adding a launch's calls to those that the ranks compare.

use std::time::Instant;

use super::board::Comparison;
use super::call::Call;
use super::channel::Channel;
use super::lanes::{FirstLaunch, LaneId, Lanes};
use super::node::NOTICE;
use super::shared::Shared;
use super::wire::Position;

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
        match lane {
            LaneId::Collectives => self.push(lane, call, is_counted),
            _ => self.add_on_connections(lane, call, is_counted),
        }
    }

    #[inline(never)]
    fn add_on_connections(&mut self, lane: LaneId, call: &Call, is_counted: bool) {
        let Lanes {
            crossings, launch, ..
        } = self.lanes;
        match lane
            .position(self.shared.rank, 0)
            .pair
            .map(|pair| crossings.between(pair))
        {
            None if is_counted => crossings.add(*launch, &call.signature),
            None => {}
            Some(0) => self.push(lane, call, is_counted),
            Some(crossings) => self.push(
                lane,
                &Call {
                    crossings,
                    ..call.clone()
                },
                is_counted,
            ),
        }
    }

    #[inline(always)]
    fn push(&mut self, lane: LaneId, call: &Call, is_counted: bool) {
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
            LaneId::Collectives | LaneId::Crossing => None,
            LaneId::To(peer) => Some((peer, 1)),
            LaneId::From(peer) => Some((peer, 2)),
        };
        let place = peer.map_or(0, |(peer, direction)| peer as u64 * 4 + direction);
        // Whether NCCL knows the launch does not depend on what came before it.
        let own = (if call.crossings == 0 {
            word
        } else {
            Call {
                crossings: 0,
                ..call.clone()
            }
            .word()
        })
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

    /// Returns whether the launch is to be left out. The ranks then know why.
    #[cold]
    fn settle_dispute(&self, comparison: Comparison, differing: Option<Position>) -> bool {
        self.shared.order().note_uncompared(self.shared.id);
        match differing {
            Some(position) => drop(self.change(|node| node.mismatch(position))),
            None if comparison == Comparison::Disputed => {}
            None => return false,
        }
        // A rank that is connecting stays in its launch, where no error reaches it, until this one comes.
        let is_awaited = self.round(2 * NOTICE).is_some_and(|it| it.is_launching);
        let is_mismatch = self.read(|node| node.notes.mismatch()).is_some();
        is_mismatch && self.wait(2 * NOTICE, |_| self.failure()).is_some() && !is_awaited
    }

    /// Counts this one's work as coming after all launches so far on its GPU.
    pub(crate) fn follow_all(&self) {
        self.shared.order().wait(self.shared.id);
    }

    /// Whether other ranks may be in a launch that waits for this one's call at `position`.
    pub(crate) fn is_before(&self, position: Position) -> bool {
        self.shared.lanes().is_before(position)
    }

    /// NCCL has answered. The launch `is_known` if another like it will need no connection. A failure that may have cancelled anything
    /// has been [reported](Self::fail).
    #[inline(always)]
    pub(crate) fn launched(&self, launching: Launching, is_known: bool, is_refused: bool) {
        if is_refused {
            self.shared.lanes().take_back();
        }
        let Some(digest) = launching.first else {
            return;
        };
        let mut lanes = self.shared.lanes();
        if is_known {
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
}
