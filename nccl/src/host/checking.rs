//! Checking mode: the ranks compare their collectives before any is launched.

use std::panic::Location;
use std::sync::Arc;

use super::exchange::{Exchange, all_gather_each};
use super::mismatch::{self, CallText};
use crate::enqueue::check::{check, check_eager_target};
use crate::enqueue::entry::Entry;
use crate::enqueue::launch::enqueue;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::state::target::StreamTarget;
use crate::supervise::history_file;
use crate::supervise::locking::lock_handle;
use crate::types::error::{Error, Result};

/// [`enqueue`]s `entries`, once the ranks agree on those whose communicators check.
#[inline]
pub(crate) fn submit(entries: &mut [Entry<'_, '_>]) -> Result<()> {
    if entries.iter().any(needs_comparing) {
        // Held until after the launch, or another thread's comparison could come first on one rank.
        let _exchanges = compare_entries(entries)?;
        return enqueue(entries);
    }
    enqueue(entries)
}

/// Opens a call that takes several steps.
pub(crate) fn begin<'t>(
    target: &'t StreamTarget,
    signature: &Signature,
    location: &'static Location<'static>,
) -> Result<Exchange<'t>> {
    check_eager_target(target, signature.kind.name())?;
    let mut exchange = Exchange::lock(target, signature.kind, location)?;
    exchange.sequence = log(target, signature, location, false)?;
    // NCCL checks an access to a window only against the local one's size.
    let is_window = matches!(signature.kind, Kind::Alloc | Kind::Register);
    if target.state.params.settings.check && signature.is_collective() || is_window {
        let calls = vec![CallText::new(signature, "", Vec::new(), location)];
        compare(std::slice::from_mut(&mut exchange), &[calls])?;
    }
    Ok(exchange)
}

fn needs_comparing(entry: &Entry<'_, '_>) -> bool {
    entry.target.state.params.settings.check && entry.signature.is_collective()
}

/// A call that is compared goes into the history first, since the ranks may be stuck in that.
fn log(
    target: &StreamTarget,
    signature: &Signature,
    location: &'static Location<'static>,
    joins_group: bool,
) -> Result<u64> {
    let _guard = lock_handle(&target.state, signature.kind.name())?;
    Ok(target.state.history.push(signature, location, joins_group))
}

fn compare_entries<'e>(entries: &mut [Entry<'e, '_>]) -> Result<Vec<Exchange<'e>>> {
    let mut batches = Vec::new();
    check(entries, &mut batches)?;
    // A framework's capture cannot wait for the peers' answer. A recording's is on its own stream.
    let is_compared = |entry: &Entry<'_, '_>| {
        needs_comparing(entry) && (!batches[0].is_capturing || entry.target.recording.is_some())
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
        entry.sequence = Some(sequence);
        if is_compared(entry) {
            if calls[index].is_empty() {
                exchanges[index].sequence = sequence;
            }
            let (memory, state) = (describe_memory(entry), &entry.target.state);
            let transfers =
                (0..state.size).map_while(|peer| entry.enqueue.transfer(state.rank, peer));
            let call = CallText::new(
                entry.signature,
                &memory,
                transfers.collect(),
                entry.location,
            );
            calls[index].push(call);
        }
    }
    compare(&mut exchanges, &calls)?;
    Ok(exchanges)
}

fn compare(exchanges: &mut [Exchange<'_>], calls: &[Vec<CallText>]) -> Result<()> {
    let encoded = Vec::from_iter(calls.iter().map(|calls| CallText::encode(calls)));
    let answers = all_gather_each(exchanges.iter_mut().zip(encoded.iter().map(Vec::as_slice)))?;
    for (exchange, answers) in exchanges.iter().zip(answers) {
        let ranks = Vec::from_iter(answers.iter().map(|bytes| CallText::decode(bytes)));
        if let Some(calls) = mismatch::describe(&ranks) {
            let state = &exchange.target.state;
            let origin = state.origin(exchange.kind.name());
            let calls = format!("{calls}\n  none of them was launched");
            let error = state.locate(Error::Mismatch { origin, calls });
            history_file::save(state, &error.to_string()).log();
            return Err(error);
        }
    }
    Ok(())
}

fn describe_memory(entry: &Entry<'_, '_>) -> String {
    let (regions, operands) = (&entry.target.state.regions, &*entry.operands);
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
