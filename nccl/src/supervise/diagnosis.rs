//! What a user is told when the deadline passes, or a peer gives up.

use std::time::Duration;

use crate::control::{Failure, FailureKind, Need};
use crate::feature::Features;
use crate::state::comm_state::CommState;
use crate::state::history::Record;
use crate::types::agreement::briefly;
use crate::types::error::Error;

const CALLS_BEFORE: usize = 5;
const HEADLINE_CHARS: usize = 400;

/// The oldest unfinished call in words, and its place in `records` if it is still there.
fn stuck_call(state: &CommState, records: &[Record]) -> Option<(String, Option<usize>)> {
    let sequence = state.progress.unfinished_call()?;
    let position = records.iter().position(|call| call.sequence == sequence);
    let group = position.map_or(sequence, |position| records[position].group);
    let last = records.iter().rfind(|call| call.group == group);
    let others = match last.map_or(1, |last| last.sequence - group + 1) {
        1 => String::new(),
        calls => format!(", in a group of {calls} calls"),
    };
    let text = match position {
        Some(position) => format!("{}{others}", records[position]),
        None => format!("#{sequence}{others}, which is older than the history"),
    };
    Some((text, position))
}

/// What the other ranks are told of an error.
pub(crate) fn headline(error: &Error) -> String {
    let text = match error {
        Error::Aborted { reason, .. } => reason.clone(),
        Error::Dead { cause, .. } => return headline(cause),
        _ => error.to_string(),
    };
    (text.chars().take_while(|&c| c != '\n').take(HEADLINE_CHARS)).collect()
}

/// What the channel has heard, with what this rank was doing.
pub(crate) fn of_failure(state: &CommState, operation: &'static str, failure: Failure) -> Error {
    let (origin, by, cause) = (state.origin(operation), failure.rank, failure.cause);
    let (records, _) = state.history.snapshot();
    // Its kernel may have run to its end on the other rank's garbage.
    let last = records
        .last()
        .filter(|_| !state.channel.has_confirmed_all());
    let own = stuck_call(state, &records).or_else(|| Some((last?.to_string(), None)));
    let own = own.map_or_else(String::new, |(call, _)| {
        format!("\n  rank {} was in {call}", state.rank)
    });
    match failure.kind {
        FailureKind::Revoked => Error::Revoked { origin, by },
        FailureKind::Mismatch(_) => Error::Mismatch {
            origin,
            calls: cause.reason,
        },
        FailureKind::Died | FailureKind::Aborted => Error::Aborted {
            by,
            reason: cause.reason + &own,
        },
        FailureKind::Followed => Error::Spoiled {
            origin,
            communicator: cause.communicator,
            world_rank: cause.world_rank,
            reason: cause.reason + &own,
        },
    }
}

/// Has the channel fail if work that has `stalled` can never finish.
pub(super) fn check_stall(state: &CommState, stalled: Option<Duration>, is_waiting: bool) {
    let needs = |rank| match state.progress.unfinished_call() {
        _ if state.progress.is_captured() => Need::Uncounted,
        Some(sequence) => state.history.need_of(rank, sequence),
        None => Need::Nothing,
    };
    stalled.inspect(|&stalled| state.channel.check_stall(stalled, is_waiting, needs));
}

fn laggards(state: &CommState) -> Option<String> {
    match state.channel.laggards() {
        (silent, _) if !silent.is_empty() => Some(format!(
            "no answer from {}, which may be stopped or cut off",
            briefly(&silent)
        )),
        (_, Some((_, rank))) => Some(format!(
            "rank {rank} has made fewer collectives than this one"
        )),
        _ => None,
    }
}

pub(crate) fn timeout(state: &CommState, operation: &'static str) -> Error {
    describe_timeout(state, operation, state.progress.is_hurried())
}

/// Another thread's call has kept `operation` from starting.
pub(super) fn timeout_behind_another(state: &CommState, operation: &'static str) -> Error {
    describe_timeout(state, operation, true)
}

fn describe_timeout(state: &CommState, operation: &'static str, is_behind_another: bool) -> Error {
    let (records, _) = state.history.snapshot();
    let (stuck, position) = stuck_call(state, &records).unzip();
    let (is_stuck, position) = (stuck.is_some(), position.flatten());
    let mut lines = vec![format!(
        "timed out after {:?} without progress (rank {} of {}, GPU {}, NCCL {})",
        state.timeout().unwrap_or_default(),
        state.rank,
        state.size,
        state.context.ordinal(),
        state.library.version()
    )];
    let itself = || format!("{operation} itself; every call launched before it has finished");
    lines.push(format!("stuck call: {}", stuck.unwrap_or_else(itself)));
    lines.extend(position.map(|position| format!("made at {}", records[position].time)));
    lines.extend(
        Features::of(state)
            .iter()
            .filter_map(|feature| feature.explain()),
    );
    lines.extend(laggards(state));
    let before = &records[..position.unwrap_or(if is_stuck { 0 } else { records.len() })];
    if !before.is_empty() {
        lines.push("calls before it:".into());
        lines.extend(
            before[before.len().saturating_sub(CALLS_BEFORE)..]
                .iter()
                .map(|record| format!("  {record}")),
        );
    }
    lines.push("what to try:".into());
    lines.extend(is_behind_another.then(|| {
        "  - a call waited behind another thread's, and kept its own deadline. Give a thread that \
         waits `without_deadline()` a communicator of its own"
            .into()
    }));
    lines.extend(
        advice(state, position.map(|position| &records[position]))
            .iter()
            .map(|advice| format!("  - {advice}")),
    );
    state.annotate(Error::Timeout {
        origin: state.origin(operation),
        diagnosis: lines.join("\n  "),
    })
}

fn advice(state: &CommState, stuck: Option<&Record>) -> Vec<String> {
    let mut advice =
        vec!["see whether another rank crashed, was stopped or is still busy".to_owned()];
    if stuck.is_some_and(|record| !record.signature.is_collective()) {
        advice.push(
            "if both ranks send first, or both receive first, use `send_recv` or one `nccl::group`"
                .into(),
        );
    }
    if stuck.is_some_and(|record| record.signature.is_collective() && record.collectives == 1) {
        advice.push(
            "no collective has finished yet, so see with NCCL_DEBUG=INFO how NCCL connects. If \
             NCCL_P2P_DISABLE=1 cures it, turn off PCIe ACS or the IOMMU"
                .into(),
        );
    }
    if state.progress.launch.holds_the_program() || state.progress.launch.awaits_peers() {
        advice.push(
            "if one thread drives several ranks, put their calls in one `nccl::group`".into(),
        );
    }
    advice.push(match &state.params.settings.history_dir {
        Some(dir) if !state.params.can_write_history => {
            format!(
                "set NCCL_RS_HISTORY_DIR to a folder that can be written, unlike {}",
                dir.display()
            )
        }
        Some(dir) => format!(
            "run `nccl-doctor {}` to compare the ranks' call histories",
            dir.display()
        ),
        None => "set NCCL_RS_HISTORY_DIR to a folder, and give that folder to `nccl-doctor`".into(),
    });
    advice.push("if the job is only slow, raise NCCL_RS_TIMEOUT".into());
    advice
}
