//! What all ranks of a channel come to know: its failure, and who has left.

use std::collections::BTreeMap;

use super::wire::{Failure, FailureKind, Leaving, Note, Position, Status};
use crate::types::agreement::{briefly, groups};

#[derive(Default)]
pub(super) struct Notes {
    /// In the order in which they came, which is the order in which to pass them on.
    pub all: Vec<Note>,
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
            Note::Split(rank, number, place) => add(&mut self.splits, (*number, *rank), place),
        };
        self.all.extend(is_new.then(|| note.clone()));
        is_new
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
