//! The calls that this rank has made and heard of, until all have been compared.
//!
//! A *lane* is a sequence that its ranks must make alike: the collectives, or the messages from one
//! rank to another. It holds the longest version that is known here, and whoever adds to it compares.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::call::Call;
use super::crossings::Crossings;
use super::wire::{Parcel, Position};
use super::word::Word;

/// How many of its own calls a rank can still put into words.
const RECENT: usize = 2048;
/// More collectives than a rank makes between two rounds, so that a call need not allocate.
const CAPACITY: usize = 1 << 16;
const KNOWN_LAUNCHES: usize = 1024;
/// NCCL has returned by then from a launch that it refuses, or in which it has cancelled.
pub(super) const VERDICT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LaneId {
    Collectives,
    To(usize),
    From(usize),
    /// No lane: here a collective [uses the connections](super::crossings) of the messages.
    Crossing,
}

impl LaneId {
    pub(super) fn position(self, own: usize, index: u64) -> Position {
        let pair = match self {
            Self::Collectives | Self::Crossing => None,
            Self::To(peer) => Some((own, peer)),
            Self::From(peer) => Some((peer, own)),
        };
        Position { pair, index }
    }
}

#[derive(Default)]
struct Lane {
    /// The number of the first of `words`.
    base: u64,
    words: VecDeque<Word>,
    made: u64,
    /// The last launch that added to it, and `made` before that.
    launch: (u64, u64),
    /// Up to here the words are known to another rank.
    shared: u64,
    /// From here on a word has gained its detail since it was shared.
    changed: Option<u64>,
    /// Of a pair: how many the peer has made, and how many of this rank's it has.
    theirs: u64,
    delivered: u64,
    owes_parcel: bool,
    is_off: bool,
}

impl Lane {
    fn end(&self) -> u64 {
        self.base + self.words.len() as u64
    }

    /// Returns whether `word` agrees with what is there. `index` is at most the end.
    #[inline(always)]
    fn merge(&mut self, index: u64, word: Word) -> bool {
        let Some(offset) = index.checked_sub(self.base) else {
            return true;
        };
        let Some(known) = self.words.get_mut(offset as usize) else {
            self.words.push_back(word);
            return true;
        };
        let Some(merged) = known.merge(word) else {
            return self.is_off;
        };
        if std::mem::replace(known, merged) != merged {
            self.changed = Some(self.changed.map_or(index, |first| first.min(index)));
        }
        true
    }

    /// Returns the first that differs.
    fn hear(&mut self, start: u64, words: &[Word]) -> Option<u64> {
        if start > self.end() {
            return None;
        }
        self.shared = self.shared.max(start + words.len() as u64);
        let differing = (start..)
            .zip(words)
            .filter(|&(at, &word)| !self.merge(at, word));
        differing.map(|(index, _)| index).min()
    }

    /// How many this rank has made that NCCL cannot refuse any more.
    fn certain(&self, uncertain_launch: Option<u64>) -> u64 {
        match self.launch {
            (launch, before) if Some(launch) == uncertain_launch => before,
            _ => self.made,
        }
    }

    fn share(&mut self, start: u64, end: u64) -> (u64, Vec<Word>) {
        let (start, end) = (start.max(self.base), end.min(self.end()));
        self.shared = self.shared.max(end);
        let words = (start..end).map(|index| self.words[(index - self.base) as usize]);
        (start, words.collect())
    }

    fn forget_before(&mut self, index: u64) {
        let count = index.min(self.end()).saturating_sub(self.base);
        self.words.drain(..count as usize);
        self.base += count;
    }
}

/// A launch unlike the earlier ones, which NCCL may refuse or have to connect for.
#[derive(Clone, Copy)]
pub(super) struct FirstLaunch {
    pub number: u64,
    pub since: Instant,
    /// The ticket of the launch before it, unless that was confirmed.
    pub previous: Option<u64>,
    /// An answer waits for its end.
    pub is_awaited: bool,
}

pub(super) struct Lanes {
    rank: usize,
    is_alone: bool,
    /// What each pair's lane reserves.
    pair_capacity: usize,
    collectives: Lane,
    pairs: BTreeMap<LaneId, Lane>,
    pub crossings: Crossings,
    /// A ring, and how many calls it has been given.
    recent: Vec<(LaneId, u64, Call)>,
    pushed: usize,
    /// The number of the launch that is being made or was made last.
    pub launch: u64,
    pub first_launch: Option<FirstLaunch>,
    /// Digests of launches that NCCL has taken.
    known: Box<[u64; KNOWN_LAUNCHES]>,
}

impl Lanes {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let is_alone = ranks == 1;
        let mut collectives = Lane::default();
        collectives
            .words
            .reserve(if is_alone { 1 } else { CAPACITY });
        Self {
            rank,
            is_alone,
            pair_capacity: CAPACITY / ranks,
            collectives,
            pairs: BTreeMap::new(),
            crossings: Crossings::default(),
            recent: Vec::with_capacity(RECENT),
            pushed: 0,
            launch: 0,
            first_launch: None,
            known: Box::new([0; KNOWN_LAUNCHES]),
        }
    }

    #[inline(always)]
    fn lane(&mut self, id: LaneId) -> &mut Lane {
        match id {
            LaneId::Collectives => &mut self.collectives,
            pair => self.pairs.entry(pair).or_insert_with(|| Lane {
                words: VecDeque::with_capacity(self.pair_capacity),
                ..Lane::default()
            }),
        }
    }

    /// Adds a call of this rank's. Returns its number and whether it agrees with those heard of,
    /// unless its lane is not counted.
    #[inline(always)]
    pub fn push(&mut self, id: LaneId, word: Word, call: &Call) -> Option<(u64, bool)> {
        let (launch, is_alone) = (self.launch, self.is_alone);
        let lane = Some(self.lane(id)).filter(|lane| !lane.is_off)?;
        let index = lane.made;
        if lane.launch.0 != launch {
            lane.launch = (launch, index);
        }
        lane.made += 1;
        if is_alone {
            lane.base = lane.made;
        }
        let agrees = lane.merge(index, word);
        match self.recent.get_mut(self.pushed % RECENT) {
            Some(old) => {
                (old.0, old.1) = (id, index);
                old.2.clone_from(call);
            }
            None => self.recent.push((id, index, call.clone())),
        }
        self.pushed += 1;
        Some((index, agrees))
    }

    /// Takes the calls of the last launch out again.
    pub fn take_back(&mut self) {
        self.crossings.take_back(self.launch);
        let lanes = self.pairs.values_mut().chain([&mut self.collectives]);
        for lane in lanes.filter(|lane| lane.launch.0 == self.launch) {
            lane.made = lane.launch.1;
            let kept = lane.made.max(lane.shared).saturating_sub(lane.base);
            lane.words.truncate(kept as usize);
        }
    }

    #[inline(always)]
    pub fn known_launch(&mut self, digest: u64) -> &mut u64 {
        &mut self.known[(digest >> 32) as usize % KNOWN_LAUNCHES]
    }

    pub fn stop_counting(&mut self, id: LaneId) {
        let lane = self.lane(id);
        (lane.is_off, lane.owes_parcel) = (true, true);
    }

    fn uncertain_launch(&self) -> Option<u64> {
        let launch = self.first_launch.filter(|it| it.since.elapsed() < VERDICT);
        launch.map(|launch| launch.number)
    }

    pub fn collectives(&self) -> u64 {
        self.collectives.certain(self.uncertain_launch())
    }

    /// The collectives that are known here, from `start` on.
    pub fn share_collectives(&mut self, start: u64) -> (u64, Vec<Word>) {
        let end = self.collectives().max(self.collectives.shared);
        self.collectives.share(start, end)
    }

    /// From where the collectives must be shared again.
    pub fn take_changed(&mut self) -> Option<u64> {
        self.collectives.changed.take()
    }

    /// Returns the first that differs.
    pub fn hear_collectives(&mut self, start: u64, words: &[Word]) -> Option<Position> {
        let index = self.collectives.hear(start, words)?;
        Some(LaneId::Collectives.position(self.rank, index))
    }

    /// All ranks have made so many, and they have been compared.
    pub fn forget_collectives(&mut self, count: u64) {
        self.collectives.forget_before(count);
    }

    /// What the peers have not said that they have.
    pub fn parcels(&mut self, is_present: impl Fn(usize) -> bool) -> Vec<Parcel> {
        let (uncertain, mut parcels) = (self.uncertain_launch(), Vec::new());
        for (id, lane) in &mut self.pairs {
            let (LaneId::To(to) | LaneId::From(to)) = *id else {
                continue;
            };
            let end = lane.certain(uncertain);
            let is_due = std::mem::take(&mut lane.owes_parcel) || lane.delivered < end;
            if (is_due || lane.is_off) && is_present(to) {
                let (start, words) = lane.share(lane.delivered, end);
                parcels.push(Parcel {
                    from: self.rank,
                    to,
                    are_sends: matches!(id, LaneId::To(_)),
                    start,
                    words,
                    received: lane.theirs,
                    is_off: lane.is_off,
                });
            }
        }
        parcels
    }

    /// Returns the first message that differs.
    pub fn hear_parcel(&mut self, parcel: &Parcel) -> Option<Position> {
        let (rank, from) = (self.rank, parcel.from);
        let id = [LaneId::To, LaneId::From][usize::from(parcel.are_sends)](from);
        let lane = Some(self.lane(id)).filter(|lane| parcel.start <= lane.end())?;
        lane.is_off |= parcel.is_off;
        let differing = lane.hear(parcel.start, &parcel.words);
        lane.theirs = lane.theirs.max(parcel.start + parcel.words.len() as u64);
        lane.delivered = lane.delivered.max(parcel.received);
        lane.owes_parcel |= !parcel.words.is_empty();
        lane.forget_before(lane.made.min(lane.theirs).min(lane.delivered));
        differing.map(|index| id.position(rank, index))
    }

    pub fn has_uncompared_receives(&self) -> bool {
        let mut receives = self.pairs.range(LaneId::From(0)..);
        receives.any(|(_, lane)| !lane.is_off && lane.made > lane.theirs)
    }

    /// Whether this rank has a part at `position`, and has yet to make that call.
    pub fn is_before(&self, position: Position) -> bool {
        let made = |id| self.pairs.get(&id).map_or(0, |lane| lane.made);
        position.index
            >= match position.pair {
                None => self.collectives.made,
                Some((from, to)) if from == self.rank => made(LaneId::To(to)),
                Some((from, to)) if to == self.rank => made(LaneId::From(from)),
                Some(_) => return false,
            }
    }

    /// Whether this rank has made a call that `peer`, with so many `collectives`, is not known to have.
    pub fn is_ahead_of(&self, peer: usize, collectives: u64) -> bool {
        let lanes = [LaneId::To(peer), LaneId::From(peer)];
        let mut lanes = lanes.iter().filter_map(|id| self.pairs.get(id));
        self.collectives.made > collectives || lanes.any(|it| !it.is_off && it.made > it.theirs)
    }

    /// Whether another rank has made a call in which this one has yet to take part.
    pub fn is_behind(&self) -> bool {
        self.collectives.end() > self.collectives.made
            || (self.pairs.values()).any(|lane| !lane.is_off && lane.theirs > lane.made)
    }

    fn newest_first(&self) -> impl Iterator<Item = &(LaneId, u64, Call)> {
        let (newer, older) = self.recent.split_at(self.pushed % RECENT);
        older.iter().chain(newer).rev()
    }

    pub fn recent_call(&self, position: Position) -> Option<&Call> {
        let is_it = |(id, index, _): &&(LaneId, u64, Call)| {
            let lane = self.pairs.get(id).unwrap_or(&self.collectives);
            id.position(self.rank, *index) == position && *index < lane.made
        };
        self.newest_first().find(is_it).map(|(.., call)| call)
    }

    /// This rank's recent calls that a peer may not have made, the newest first.
    pub fn uncompared(&self) -> impl Iterator<Item = (Position, &Call)> {
        let is_open = |&&(id, index, _): &&(LaneId, u64, Call)| {
            let lane = self.pairs.get(&id).unwrap_or(&self.collectives);
            (lane.base..lane.made).contains(&index)
        };
        let open = self.newest_first().filter(is_open);
        open.map(|(id, index, call)| (id.position(self.rank, *index), call))
    }
}
