//! Writing a communicator's recent calls to a file.

use std::fs;
use std::path::{Path, PathBuf};

use super::history_format::{Call, FORMAT, History, VERSION};
use super::registry;
use crate::os::clock::Timestamp;
use crate::os::host;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::health::Teardown;
use crate::state::history::Record;
use crate::types::error::{Error, Result};

/// What to log once the urgent work is done.
#[derive(Default)]
#[must_use]
pub(crate) struct Messages(pub(super) Vec<(log::Level, String)>);

impl Messages {
    pub(crate) fn log(self) {
        (self.0.into_iter())
            .for_each(|(level, text)| log::log!(target: "nccl::supervise", level, "{text}"));
    }
}

pub(crate) fn write(state: &CommState, dir: &Path, reason: &str) -> Result<PathBuf> {
    state.require_same_process("write_history")?;
    let path = dir.join(format!(
        "nccl-history-{}-rank{}.json",
        state.id(),
        state.rank
    ));
    let failed = |cause| {
        let action = format!("writing the call history to {}", path.display());
        Error::system(action, cause)
    };
    let (first_unfinished, (records, messages)) =
        (state.progress.unfinished_call(), state.history.snapshot());
    let history = History {
        format: FORMAT.into(),
        version: VERSION,
        communicator: state.id(),
        rank: state.rank,
        size: state.size,
        device: state.context.ordinal(),
        nccl_version: state.library.version().to_string(),
        name: state.params.name(),
        world_rank: Some(state.world_rank()),
        host: Some(host::name()),
        time: Some(Timestamp::now().to_string()),
        messages: messages.map(|all| (0..).zip(all).filter(|(_, it)| *it != [0; 2]).collect()),
        reason: reason.into(),
        first_unfinished,
        calls: records.iter().map(call).collect(),
    };
    // The process may be killed at any moment, which must not cut an earlier file short.
    let temporary = path.with_extension(format!("{:?}", std::thread::current().id()));
    fs::create_dir_all(dir)
        .and_then(|()| fs::write(&temporary, serde_json::to_string_pretty(&history)? + "\n"))
        .and_then(|()| fs::rename(&temporary, &path))
        .map_err(failed)?;
    Ok(path)
}

/// Writes the history if the user named a folder for it.
pub(crate) fn save(state: &CommState, reason: &str) -> Messages {
    let dir = state.params.settings.history_dir.as_ref();
    let message = dir.map(|dir| match write(state, dir, reason) {
        Ok(path) => (
            log::Level::Info,
            format!("the call history is in {}", path.display()),
        ),
        Err(error) => (log::Level::Error, error.to_string()),
    });
    Messages(Vec::from_iter(message))
}

/// Saves the history of `failed` and of the process's other communicators, and asks its peers for
/// theirs.
pub(super) fn save_all(failed: &CommState, reason: &str) -> Messages {
    let saving = lock(&failed.history.saving);
    let mut messages = save(failed, reason);
    drop(saving);
    let headline = reason.lines().next().unwrap_or_default();
    let reason = format!(
        "communicator {} failed on rank {}: {headline}",
        failed.id(),
        failed.rank
    );
    messages
        .0
        .extend(save_healthy(&reason, |other| !std::ptr::eq(other, failed)).0);
    if failed.params.settings.history_dir.is_some() {
        failed.channel.ask_for_histories();
    }
    messages
}

/// One that has failed has saved its own, from before its kernels were cancelled.
pub(crate) fn save_healthy(reason: &str, is_wanted: impl Fn(&CommState) -> bool) -> Messages {
    let mut messages = Messages::default();
    for state in registry::all().iter().filter(|state| is_wanted(state)) {
        let (_saving, health) = (lock(&state.history.saving), state.health.get());
        if health.failure().is_none() && health.teardown() == Teardown::NotStarted {
            messages.0.extend(save(state, reason).0);
        }
    }
    messages
}

fn call(record: &Record) -> Call {
    let signature = &record.signature;
    Call {
        sequence: record.sequence,
        collective: (signature.is_collective()).then_some(record.collectives as usize),
        group: Some(record.group),
        time: Some(record.time.to_string()),
        signature: signature.to_string(),
        sends_to: signature.sends().map(|(peer, _)| peer),
        receives_from: signature.receives().map(|(peer, _)| peer),
        file: record.location.file().into(),
        line: record.location.line(),
    }
}
