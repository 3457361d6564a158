//! What all ranks of a channel come to know: its failure, and who has left.

use std::collections::{BTreeMap, VecDeque};

use super::wire::{Failure, FailureKind, Leaving, Note, Position, Status};
use crate::types::agreement::{briefly, groups};

#[derive(Default)]
pub(super) struct Notes {
    /// In the order in which they came, which is the order in which to pass them on.
    log: VecDeque<Note>,
    /// How many have left the front of that.
    forgotten: usize,
    pub failure: Option<Failure>,
    pub is_spoiled: bool,
    pub wants_history: bool,
    made: BTreeMap<usize, String>,
    pub leaving: BTreeMap<usize, Leaving>,
    pub gone: BTreeMap<usize, Status>,
    /// By the split's number and the rank.
    pub splits: BTreeMap<(usize, usize), Option<(usize, usize)>>,
}

fn add<K: Ord, V: Clone>(map: &mut BTreeMap<K, V>, key: K, value: &V) -> bool {
    let len = map.len();
    map.entry(key).or_insert_with(|| value.clone());
    map.len() > len
}

impl Notes {
    /// Returns whether it is new.
    pub fn add(&mut self, note: &Note) -> bool {
        let is_new = match note {
            Note::Failed(failure) => {
                let known = self.failure.as_ref().map(|known| known.kind.severity());
                let is_worse = known < Some(failure.kind.severity());
                if is_worse {
                    self.failure = Some(Failure::clone(failure));
                }
                is_worse
            }
            Note::Spoiled => !std::mem::replace(&mut self.is_spoiled, true),
            Note::WantsHistory => !std::mem::replace(&mut self.wants_history, true),
            Note::Made(rank, call) => add(&mut self.made, *rank, call),
            Note::Leaving(rank, leaving) => add(&mut self.leaving, *rank, leaving),
            Note::Gone(rank, status) => add(&mut self.gone, *rank, &status.unwrap_or_default()),
            Note::Split(rank, number, place) => {
                self.forget_splits_before(*number) && add(&mut self.splits, (*number, *rank), place)
            }
        };
        self.log.extend(is_new.then(|| note.clone()));
        is_new
    }

    /// A split needs all ranks, so none is more than one behind. Returns whether this one is recent.
    fn forget_splits_before(&mut self, number: usize) -> bool {
        let last =
            (self.splits.last_key_value()).map_or(number, |(&(last, _), _)| last.max(number));
        let oldest = last.saturating_sub(1);
        while self
            .splits
            .first_entry()
            .filter(|it| it.key().0 < oldest)
            .map(|it| it.remove())
            .is_some()
        {}
        while matches!(self.log.front(), Some(Note::Split(_, old, _)) if *old < oldest) {
            self.log.pop_front();
            self.forgotten += 1;
        }
        number >= oldest
    }

    /// How many there have been.
    pub fn count(&self) -> usize {
        self.forgotten + self.log.len()
    }

    pub fn since(&self, count: usize) -> impl Iterator<Item = &Note> {
        self.log.iter().skip(count.saturating_sub(self.forgotten))
    }

    pub fn mismatch(&self) -> Option<Position> {
        match self.failure.as_ref()?.kind {
            FailureKind::Mismatch(position) => Some(position),
            _ => None,
        }
    }

    /// A line for each call that ranks made at `position`.
    pub fn describe(&self, position: Position) -> String {
        let mut calls = self.made.clone();
        for (&rank, leaving) in &self.leaving {
            let call = leaving.calls.iter().find(|(at, _)| *at == position);
            calls.extend(call.map(|(_, call)| (rank, call.clone())));
        }
        let ranks = Vec::from_iter(calls.keys().copied());
        let line = |(call, places): (String, Vec<usize>)| {
            let ranks = Vec::from_iter(places.into_iter().map(|place| ranks[place]));
            format!("  {}: {call}", briefly(&ranks))
        };
        let mut lines = Vec::from_iter(groups(calls.into_values()).into_iter().take(16).map(line));
        if lines.len() < 2 {
            lines.push("  another rank: a call that it can no longer describe".into());
        }
        let number = position.index.saturating_add(1);
        lines.push(match position.pair {
            None => format!("  this is collective {number} of the communicator"),
            Some((from, to)) => format!("  this is message {number} from rank {from} to rank {to}"),
        });
        lines.join("\n")
    }
}
