//! What the ranks tell the parent about a program, and whether the library has passed it.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nccl_harness::fixture::deadline;
use nccl_harness::{Outcome, Rank, Result, SIGKILL, World, number_variable};

use crate::comms::SET_UP_TIMEOUT;
use crate::program::{FaultKind, Program, RANKS};

#[derive(Debug)]
pub enum Note {
    /// The rank's first, and how long after the program's start it came.
    Error(Duration, String),
    Mismatch,
    WrongData(String),
}

impl Note {
    pub fn tell(&self, rank: &Rank) {
        rank.note(&match self {
            Self::Error(after, text) => format!("{} ms: {text}", after.as_millis()),
            Self::Mismatch => "it was given Error::Mismatch".into(),
            Self::WrongData(text) => format!("wrong: {text}"),
        });
    }

    fn parse(note: &str) -> Self {
        let Some((head, text)) = note.split_once(": ") else {
            return Self::Mismatch;
        };
        match head.trim_end_matches(" ms").parse() {
            Ok(millis) => Self::Error(Duration::from_millis(millis), text.into()),
            Err(_) => Self::WrongData(text.into()),
        }
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    OkForWrongData,
    RankFailed,
    RankHung,
    ErrorWithNoFault,
    NoMismatch,
    LateError,
}

/// Waits for the ranks. Gives the worst flaw, with all that they said.
pub fn judge(world: &mut World, program: &Program) -> Result<Option<(Flaw, String)>> {
    // Without a word from its peers, each of a rank's drops can take the deadline.
    let limit = Instant::now() + SET_UP_TIMEOUT + 4 * deadline();
    let wants_prompt_errors = number_variable("NCCL_TEST_PROMPT_ERRORS")? != Some(0)
        && program.fault_kind() != Some(FaultKind::Skip);
    let (mut flaws, mut said, mut has_mismatch) = (Vec::new(), String::new(), false);
    for rank in 0..RANKS {
        let outcome = world.outcome(rank, limit.saturating_duration_since(Instant::now()));
        let fault = program.fault.filter(|fault| fault.rank == rank);
        flaws.extend(match (outcome, fault.map(|fault| fault.kind)) {
            (Outcome::Passed, _) => None,
            (Outcome::Exited { status, .. }, Some(FaultKind::Exit)) if status.success() => None,
            (Outcome::Exited { status, .. }, Some(FaultKind::Kill))
                if status.signal() == Some(SIGKILL) =>
            {
                None
            }
            (Outcome::Hung, _) => Some(Flaw::RankHung),
            _ => Some(Flaw::RankFailed),
        });
        for note in world.notes(rank) {
            said += &format!("\nrank {rank}: {note}");
            match Note::parse(&note) {
                Note::Mismatch => has_mismatch = true,
                Note::WrongData(_) => flaws.push(Flaw::OkForWrongData),
                Note::Error(..) if program.fault.is_none() => flaws.push(Flaw::ErrorWithNoFault),
                Note::Error(after, _) if wants_prompt_errors && after > deadline() / 2 => {
                    flaws.push(Flaw::LateError);
                }
                Note::Error(..) => {}
            }
        }
    }
    if program.difference().is_some() && !has_mismatch {
        flaws.push(Flaw::NoMismatch);
    }
    let worst = flaws.into_iter().min();
    Ok(worst.map(|flaw| (flaw, world.report(&format!("{flaw:?}\n{program}{said}")))))
}
