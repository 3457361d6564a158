//! The memory that a communicator's ranks on one host share. It lets a call find a mismatch before it
//! is launched, and lets a wait skip the sockets while nothing is in doubt.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use memmap2::{MmapMut, MmapRaw};

use super::wire::Position;
use super::word::Word;
use crate::net::os::nonce;
use crate::os::mutex::lock;
use crate::os::shared_file;

// The words before the slots.
const ID: usize = 0;
const FAMILY: usize = 1;
const ATTACHED: usize = 2;
const HAS_FAILED: usize = 3;
const DOUBTS: usize = 8;
const HEADER: usize = 16;

/// How far one rank may be ahead of another before the sockets must compare them.
const COLLECTIVE_SLOTS: usize = 1 << 14;
const MESSAGE_SLOTS: usize = 1 << 9;
/// It matches no call.
const DISPUTED: Word = Word((1 << Word::BITS) - 1);

struct Memory(MmapRaw);

impl Memory {
    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len() / size_of::<u64>());
        // SAFETY: it lies in the mapping, which lives as long as `self`. The file is never cut short,
        // and all processes use it only through atomics.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(index)) }
    }

    /// Gives the word `value` unless it has one, and returns what it has.
    fn settle(&self, index: usize, value: u64) -> u64 {
        (self.word(index).compare_exchange(0, value, SeqCst, SeqCst))
            .map_or_else(|it| it, |_| value)
    }
}

/// A communicator and those made from it, on one host. They count their doubts together, since
/// garbage can pass from one to another.
#[derive(Clone)]
pub(super) struct Family(Arc<Memory>);

impl Family {
    pub fn id(&self) -> u64 {
        self.0.word(ID).load(SeqCst)
    }

    /// Sends the family's waits to the sockets, until it is taken back.
    #[inline]
    pub fn add_doubt(&self) {
        self.0.word(DOUBTS).fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn remove_doubt(&self) {
        self.0.word(DOUBTS).fetch_sub(1, SeqCst);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Comparison {
    Agrees,
    /// Another rank is so far ahead that the slot has been used again.
    TooLate,
    /// The other call may since have been refused, so the sockets must decide.
    Disputed,
}

pub(super) struct Board {
    memory: Arc<Memory>,
    pub family: Family,
    /// Those of this host, in order.
    ranks: Vec<usize>,
    /// No rank is on another.
    pub is_local: bool,
    name: Mutex<Option<shared_file::SharedName>>,
}

impl Board {
    pub fn open(
        key: u128,
        ranks: Vec<usize>,
        is_local: bool,
        family: Option<Family>,
    ) -> io::Result<Self> {
        let words = HEADER + COLLECTIVE_SLOTS + ranks.len().pow(2) * MESSAGE_SLOTS;
        let bytes = words * size_of::<u64>();
        let (map, name) = match ranks.len() {
            1 => (MmapMut::map_anon(bytes)?.into(), None),
            _ => shared_file::map(key, bytes).map(|(map, name)| (map, Some(name)))?,
        };
        let memory = Arc::new(Memory(map));
        memory.settle(ID, nonce()? as u64 | 1);
        let family = family.unwrap_or_else(|| Family(Arc::clone(&memory)));
        if memory.settle(FAMILY, family.id()) == family.id() {
            memory.word(ATTACHED).fetch_add(1, SeqCst);
        }
        let board = Self {
            memory,
            family,
            ranks,
            is_local,
            name: Mutex::new(name),
        };
        board.tidy();
        Ok(board)
    }

    fn is_full(&self) -> bool {
        self.memory.word(ATTACHED).load(SeqCst) == self.ranks.len() as u64
    }

    /// Removes the file's name once all have found it.
    pub fn tidy(&self) {
        lock(&self.name).take_if(|_| self.is_full());
    }

    /// Whether every rank of the channel uses it.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.is_local && self.is_full()
    }

    pub fn mark_failed(&self) {
        self.memory.word(HAS_FAILED).store(1, SeqCst);
    }

    /// Whether every call has been compared here, and no rank has cancelled.
    pub fn has_no_failure(&self) -> bool {
        self.is_whole() && self.memory.word(HAS_FAILED).load(SeqCst) == 0
    }

    /// Whether all work that has finished by now is right.
    pub fn is_clear(&self) -> bool {
        // In this order, since a doubt that proves right is removed only after the failure is marked.
        self.family.0.word(DOUBTS).load(SeqCst) == 0 && self.has_no_failure()
    }

    /// The first rank to make a call leaves its word in a slot, and the others compare theirs.
    #[inline(always)]
    pub fn compare(&self, Position { pair, index }: Position, word: Word) -> Comparison {
        let (first, slots) = match pair {
            None => (HEADER, COLLECTIVE_SLOTS),
            Some((from, to)) => match [from, to].map(|rank| self.ranks.binary_search(&rank)) {
                [Ok(from), Ok(to)] => {
                    let before = (from * self.ranks.len() + to) * MESSAGE_SLOTS;
                    (HEADER + COLLECTIVE_SLOTS + before, MESSAGE_SLOTS)
                }
                _ => return Comparison::Agrees,
            },
        };
        // The bits above the word count how often the slot has been used.
        let lap = ((index >> slots.ilog2()) + 1) << Word::BITS;
        let mut outcome = Comparison::Agrees;
        let slot = self.memory.word(first + (index as usize & (slots - 1)));
        let _ = slot.fetch_update(SeqCst, SeqCst, |slot| {
            let known = Word(slot & DISPUTED.0);
            let next;
            (outcome, next) = match (lap.wrapping_sub(slot - known.0) as i64, known.merge(word)) {
                (1.., _) => (Comparison::Agrees, lap | word.0),
                (0, Some(merged)) => (Comparison::Agrees, lap | merged.0),
                (0, None) => (Comparison::Disputed, lap | DISPUTED.0),
                _ => (Comparison::TooLate, slot),
            };
            (next != slot).then_some(next)
        });
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_compares_only_calls_of_one_number() {
        let board = Board::open(0, vec![0], true, None).unwrap();
        let compare = |index, digest: u64| {
            board.compare(Position { pair: None, index }, Word::new(digest << 40, 0))
        };
        let lap = COLLECTIVE_SLOTS as u64;
        // The count of laps comes round on the way.
        for index in (0..5000).map(|laps| laps * lap) {
            assert_eq!(compare(index + lap, index), Comparison::Agrees);
            assert_eq!(compare(index + lap, index), Comparison::Agrees);
            assert_eq!(compare(index, index), Comparison::TooLate);
            assert_eq!(compare(index + lap, index + 1), Comparison::Disputed);
            assert_eq!(compare(index + lap, index), Comparison::Disputed);
        }
    }
}
