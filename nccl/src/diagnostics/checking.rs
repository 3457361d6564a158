//! Checking mode: the ranks compare their collectives before any is launched.

use std::sync::Arc;

use super::messages::Messages;
use crate::feature::entry::{Entry, Launch};
use crate::feature::temporaries::Buffers;
use crate::feature::{Checked, Feature};
use crate::ffi::cuda::DriverResult;
use crate::host::agree::{CallText, NONE_LAUNCHED, agree, log};
use crate::host::exchange::Exchange;
use crate::memory::Memory;
use crate::operations::signature::{Kind, Peers};
use crate::types::error::{Origin, Result};

#[derive(Default)]
pub(crate) struct Checking(Messages);

impl Feature for Checking {
    /// The first communicator that checks compares for all of them.
    fn around(&self, launch: Checked<'_, '_, '_>) -> Result<()> {
        // Held until after the launch, or another thread's comparison could come first on one rank.
        let _exchanges = compare(launch.entries, launch.batches[0].is_capturing)?;
        launch.proceed()
    }

    fn stage(&self, call: &mut Buffers<'_, '_, '_>) -> DriverResult<()> {
        Messages::add_headers(call)
    }

    fn after(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.0
            .expect_headers(launch)
            .map_err(|error| launch.batch.failed(error))
    }

    fn verify(&self, origin: Origin) -> Result<()> {
        self.0.verify(origin)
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
            let mut call = CallText::new(entry.signature, entry.location);
            call.signature += &describe_memory(entry);
            call.transfers = entry.enqueue.transfers().into();
            calls[index].push(call);
        }
        entry.sequence = Some(sequence);
    }
    agree(&mut exchanges, &calls, NONE_LAUNCHED).map(|()| exchanges)
}

fn describe_memory(entry: &Entry<'_, '_>) -> String {
    let (regions, operands) = (&Memory::of(&entry.target.state).regions, &*entry.operands);
    // Only the root has both buffers. All have the output of a broadcast or scatter, and the input
    // of the others.
    let common = match (entry.signature.peers, entry.signature.kind) {
        _ if regions.is_empty() || operands.is_empty() => &[],
        (_, Kind::Replay) => &[],
        (_, Kind::Broadcast | Kind::Scatter) => &operands[operands.len() - 1..],
        (Peers::Root(_), _) | (_, Kind::AllReduceAddRmsNorm) => &operands[..1],
        _ => operands,
    };
    let places = Vec::from_iter(
        common
            .iter()
            .map(|buffer| regions.describe(buffer.address())),
    );
    if places.iter().all(Option::is_none) {
        return String::new();
    }
    let places = places
        .iter()
        .map(|place| place.as_deref().unwrap_or("plain memory"));
    format!(" in {}", Vec::from_iter(places).join(" and "))
}
