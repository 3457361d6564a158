//! What a user is told when the deadline passes, or a peer gives up.

use std::cell::LazyCell;
use std::time::Duration;

use crate::feature::Features;
use crate::state::comm_state::CommState;
use crate::state::history::Record;
use crate::state::peer_aborts::Notice;
use crate::types::error::Error;

const CALLS_BEFORE: usize = 5;

/// How long work may stand still after a rank has left, before that counts as the reason.
pub(super) const AFTER_A_RANK_LEFT: Duration = Duration::from_secs(1);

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

/// Another rank's abort, with what this one was doing.
pub(super) fn of_notice(state: &CommState, Notice { rank, reason, .. }: Notice) -> Error {
    aborted_by(state, rank, reason)
}

fn aborted_by(state: &CommState, by: usize, mut reason: String) -> Error {
    if let Some((call, _)) = stuck_call(state, &state.history.snapshot().0) {
        reason += &format!("\n  rank {} was in {call}", state.rank);
    }
    Error::Aborted { by, reason }
}

/// The failure, if the work stands still and a rank on this host has closed without doing its part.
pub(super) fn deserted(state: &CommState) -> Option<Error> {
    let file = state.params.resources.peer_aborts.as_ref()?;
    state
        .progress
        .stalled_for()
        .filter(|&time| time >= AFTER_A_RANK_LEFT)?;
    let totals = LazyCell::new(|| state.history.totals());
    let is_awaited = |peer: (usize, &str)| totals.is_ahead_of(state.rank, peer);
    let rank = file.find_closed(&state.id(), is_awaited)?;
    let reason = "it left, by dropping or closing its `Comm`, without making a call that this rank \
                  waits for. See why that rank returned early";
    Some(aborted_by(state, rank, reason.into()))
}

pub(crate) fn timeout(state: &CommState, operation: &'static str) -> Error {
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
    if state.progress.is_program_launching() {
        advice.push(
            "if one thread drives several ranks, put their calls in one `nccl::group`".into(),
        );
    }
    if !state.params.settings.check {
        advice.push("set NCCL_RS_CHECK=1 to find ranks that make different calls".into());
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
