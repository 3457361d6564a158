//! Checking mode: the ranks compare their collectives before any is launched.

use std::sync::Arc;

use crate::control::{Call, LaneId};
use crate::enqueue::announce::calls_of;
use crate::feature::entry::{CountsAs, Entry};
use crate::feature::{Checked, Feature};
use crate::host::agree::{CallText, NONE_LAUNCHED, agree, log};
use crate::host::exchange::Exchange;
use crate::types::error::Result;

pub(crate) struct Checking;

impl Feature for Checking {
    /// The first communicator that checks compares for all of them.
    fn around(&self, launch: Checked<'_, '_, '_>) -> Result<()> {
        // Held until after the launch, or another thread's comparison could come first on one rank.
        let _exchanges = compare(launch.entries, launch.batches[0].is_capturing)?;
        launch.proceed()
    }
}

fn compare<'e>(entries: &mut [Entry<'e, '_>], is_capturing: bool) -> Result<Vec<Exchange<'e>>> {
    let is_compared = |entry: &Entry<'_, '_>| {
        entry.target.state.params.settings.check
            && entry.signature.is_collective()
            // One that is in the history has been compared, or is a step of one that has.
            && entry.sequence.is_none()
            // A framework's capture cannot wait for the peers' answer. A recording's is on its own stream.
            && (!is_capturing || entry.target.recording.is_some())
    };
    let mut firsts = Vec::from_iter(entries.iter().filter(|entry| is_compared(entry)));
    // One order for all threads, so that two groups cannot deadlock.
    firsts.sort_by_key(|entry| Arc::as_ptr(&entry.target.state));
    firsts.dedup_by_key(|entry| Arc::as_ptr(&entry.target.state));
    let mut exchanges = (firsts.into_iter())
        .map(|entry| Exchange::lock(entry.target, entry.signature.kind, entry.location))
        .collect::<Result<Vec<_>>>()?;

    // Addresses differ from rank to rank, so the comparisons are launched in the order of the calls.
    exchanges.sort_by_key(|exchange| {
        (entries.iter()).position(|entry| Arc::ptr_eq(&entry.target.state, &exchange.target.state))
    });

    let mut calls = Vec::from_iter(exchanges.iter().map(|_| Vec::new()));
    let mut is_logged = vec![false; exchanges.len()];
    for entry in entries {
        let is_own = |other: &Exchange<'_>| Arc::ptr_eq(&other.target.state, &entry.target.state);
        let Some(index) = exchanges.iter().position(is_own) else {
            continue;
        };
        let joins_group = std::mem::replace(&mut is_logged[index], true);
        let sequence = log(entry.target, entry.signature, entry.location, joins_group)?;
        if is_compared(entry) {
            if calls[index].is_empty() {
                exchanges[index].sequence = sequence;
            }
            calls[index].push(text_of(entry));
        }
        entry.sequence = Some(sequence);
    }
    agree(&mut exchanges, &calls, NONE_LAUNCHED).map(|()| exchanges)
}

fn text_of(entry: &Entry<'_, '_>) -> CallText {
    let mut own = Call::new(entry.signature, entry.location, None);
    // A replay's calls were compared when they were recorded.
    if !matches!(entry.counts_as, CountsAs::Recorded(_)) {
        calls_of(entry, 0, |lane, call| {
            if lane == LaneId::Collectives {
                own = call.clone();
            }
        });
    }
    let transfers = entry.enqueue.transfers().into();
    if !entry.enqueue.transfers().is_empty() {
        // Those say more.
        own.signature.lengths = 0;
    }
    // A bucket matches any other buffer, which a text cannot say. The launch compares it.
    own.layout = 0;
    CallText {
        transfers,
        ..CallText::new(&own)
    }
}
