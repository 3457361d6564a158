//! Seeded random programs, which drop anything at any point, on any thread, amid failures.
//!
//! The emulator judges their order, and a model their data. `NCCL_TEST_SEEDS=17` runs one program,
//! and `NCCL_TEST_SEEDS=0..20000` many.
//!
//! They keep to the crate's assumptions, and to what cudarc itself needs:
//!
//! - A slice on the default stream of a context that the program made is dropped with that context
//!   current, and one on the per-thread stream stays on its thread.
//! - cudarc's own copies go on their buffer's stream, and none reads a buffer that a call may still
//!   be reading, since only the last reader is remembered.
//! - No error is parked in the context when a slice is dropped.

mod buffer;
mod calls;
mod generate;
mod model;
mod program;
mod rank;
mod run;

use std::ops::Range;
use std::time::Duration;

use nccl_harness::{Layout, Outcome, Rank, Result, Suite, World, why};

use generate::generate;

const SEEDS_VARIABLE: &str = "NCCL_TEST_SEEDS";
const DEFAULT_SEEDS: Range<u64> = 0..400;
const SCRIPT: &str = "random_programs";

/// How many processes share the seeds.
const PARTS: u64 = 4;
/// A part gives up after this many.
const MOST_FAILURES: usize = 3;
/// A program that stays at one step for this long hangs.
const STEP_TIMEOUT: Duration = Duration::from_secs(15);

pub fn register(suite: &mut Suite) {
    suite.script(SCRIPT, run_seeds);
    for part in 0..PARTS {
        let test = suite.fault(format!("random::part_{part}"), move |layout| {
            run_part(&layout, part)
        });
        test.on("p1").emulator_only(why::EMULATOR_JUDGES);
    }
}

fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var(SEEDS_VARIABLE) else {
        return Ok(DEFAULT_SEEDS);
    };
    let parsed = match text.split_once("..") {
        Some((start, end)) => start.parse().and_then(|start| Ok(start..end.parse()?)),
        None => text.parse().map(|seed| seed..seed + 1),
    };
    Ok(parsed
        .map_err(|_| format!("{SEEDS_VARIABLE} is {text:?}, but should look like 17 or 0..100"))?)
}

/// The child's side: every `PARTS`th seed, with a note before each step.
fn run_seeds(rank: &mut Rank) -> Result {
    for seed in seeds()?.step_by(PARTS as usize) {
        run::run(&generate(seed), |step| rank.note(&format!("{seed} {step}")))?;
    }
    Ok(())
}

/// A failure ends its process, so the next process starts after that seed.
fn run_part(layout: &Layout, part: u64) -> Result {
    let (Range { start, end }, mut failures) = (seeds()?, Vec::new());
    let mut next = start + part;
    while next < end && failures.len() < MOST_FAILURES {
        let mut world = World::start(layout.clone().env(SEEDS_VARIABLE, format!("{next}..{end}")))?;
        world.start_case(SCRIPT);
        if wait(&mut world) == Outcome::Passed {
            break;
        }
        let (note, report) = (world.notes(0).pop(), world.report("the program failed"));
        let Some((seed, step)) = note.as_ref().and_then(|note| note.split_once(' ')) else {
            return Err(report.into());
        };
        let seed = seed.parse()?;
        failures.push(format!(
            "{SEEDS_VARIABLE}={seed}, at step {step}: {report}{}",
            generate(seed)
        ));
        next = seed + PARTS;
    }
    if failures.is_empty() {
        Ok(())
    } else {
        Err(failures.join("\n").into())
    }
}

/// Waits for as long as the programs make progress.
fn wait(world: &mut World) -> Outcome {
    loop {
        let steps = world.notes(0).len();
        let outcome = world.outcome(0, STEP_TIMEOUT);
        if outcome != Outcome::Hung || world.notes(0).len() == steps {
            return outcome;
        }
    }
}
