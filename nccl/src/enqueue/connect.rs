//! A launch's first messages, for which NCCL blocks until their peers have come.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::failure::Failure;
use crate::control::End;
use crate::feature::entry::{Entry, StreamBatch};
use crate::operations::signature::{Kind, Peers};
use crate::state::comm_state::CommState;
use crate::supervise::peers::await_peers;
use crate::types::error::Error;

/// The connections that a launch makes, for each of its communicators that lacks any.
#[derive(Default)]
pub(super) struct NewConnections<'e>(Vec<(&'e Arc<CommState>, Vec<End>)>);

impl<'e> NewConnections<'e> {
    /// Tells the other ranks of them. The handles are locked.
    #[inline(always)]
    pub(super) fn begin(entries: &[Entry<'e, '_>], is_capturing: bool) -> Self {
        match entries.iter().any(|entry| entry.signature.has_messages()) {
            true => Self::of(entries, is_capturing),
            false => Self::default(),
        }
    }

    fn of(entries: &[Entry<'e, '_>], is_capturing: bool) -> Self {
        let mut all = Self::default();
        for entry in entries {
            let state = &entry.target.state;
            for_each_end(entry, |end| {
                if !state.channel.is_connected(end) {
                    match all
                        .0
                        .iter_mut()
                        .find(|(known, _)| Arc::ptr_eq(known, state))
                    {
                        Some((_, ends)) => ends.push(end),
                        None => all.0.push((state, vec![end])),
                    }
                }
            });
        }
        // A collective on copy engines connects nothing, and no peer could tell that of a captured one.
        let is_hidden = is_capturing && entries.iter().any(|it| it.signature.is_made_of_messages());
        // A peer may come for a message only once such a sum has connected.
        let follows_sum = entries.iter().any(|it| {
            it.plan.sends_messages && !it.target.state.has_connected_second.load(Ordering::Relaxed)
        });
        for (state, ends) in &mut all.0 {
            ends.sort_unstable();
            ends.dedup();
            let may_wait = !is_hidden && !follows_sum && !state.params.resources.is_shared();
            state.channel.begin_connecting(ends, may_wait);
        }
        all
    }

    #[inline(always)]
    pub(super) fn await_peers(&self, batch: &StreamBatch<'_>) -> Result<(), Failure> {
        match self.0.is_empty() {
            true => Ok(()),
            false => self.wait(batch),
        }
    }

    #[cold]
    fn wait(&self, batch: &StreamBatch<'_>) -> Result<(), Failure> {
        let states = Vec::from_iter(self.0.iter().map(|(state, _)| *state));
        await_peers(&states, batch.name, !batch.is_capturing).map_err(|error| match error {
            Error::Mismatch { .. } => Failure::Differs(error.into()),
            Error::Revoked { .. } => {
                states.iter().for_each(|state| state.channel.note_told());
                Failure::Refused(error.into())
            }
            _ => Failure::Fatal(error.into()),
        })
    }

    #[inline(always)]
    pub(super) fn end(self, are_made: bool) {
        for (state, ends) in &self.0 {
            // Communicators that share resources also share connections.
            let is_unsure = state.params.resources.is_shared();
            (state.channel).end_connecting(if are_made { ends } else { &[] }, is_unsure);
        }
    }
}

fn for_each_end(entry: &Entry<'_, '_>, mut add: impl FnMut(End)) {
    let (signature, state) = (entry.signature, &entry.target.state);
    let all = 0..state.size;
    match (signature.kind, signature.peers) {
        _ if signature.is_empty() => {}
        (Kind::AllToAll | Kind::CombineInMessages, _) => all
            .flat_map(|peer| [(peer, true), (peer, false)])
            .for_each(add),
        (Kind::AllToAllUneven, _) => {
            for (peer, &(sent, received)) in entry.enqueue.transfers().iter().enumerate() {
                let ends = [(sent > 0).then_some(true), (received > 0).then_some(false)];
                ends.into_iter()
                    .flatten()
                    .for_each(|is_send| add((peer, is_send)));
            }
        }
        (kind @ (Kind::Gather | Kind::Scatter), Peers::Root(root)) => match root == state.rank {
            true => all.for_each(|peer| add((peer, kind == Kind::Scatter))),
            false => add((root, kind == Kind::Gather)),
        },
        _ => {
            let ends = [
                signature.sends().zip(Some(true)),
                signature.receives().zip(Some(false)),
            ];
            (ends.into_iter().flatten()).for_each(|((peer, _), is_send)| add((peer, is_send)));
        }
    }
}
