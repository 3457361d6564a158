//! Running one program on several versions of NCCL.

use nccl_emulator::VIOLATION_STATUS;
use nccl_harness::{Layout, Outcome, Rank, Result, Suite, World, why};

use crate::raw::LONG;

pub const FINE: Option<&str> = None;

/// Adds a test that `program` gives each version's report, or none.
pub fn expect(
    suite: &mut Suite,
    (name, layout): (String, &Layout),
    program: impl Fn(&mut Rank) -> Result + Send + Sync + 'static,
    reports: &'static [(&str, Option<&str>)],
) {
    let layout = layout.clone();
    suite.script(name.clone(), program);
    let test = suite.test(name.clone(), move || {
        for &(version, report) in reports {
            let mut world = World::start(layout.clone().env("NCCL_EMULATOR_VERSION", version))?;
            let Some(reason) = report else {
                (world.run_case(&name, LONG)).map_err(|error| format!("{version}: {error}"))?;
                continue;
            };
            world.start_case(&name);
            let has_reported = |rank| {
                matches!(world.outcome(rank, LONG), Outcome::Exited { status, stderr }
                    if status.code() == Some(VIOLATION_STATUS) && stderr.contains(reason))
            };
            if !(0..layout.ranks).rev().any(has_reported) {
                return Err(world.report(&format!("{version}: no {reason:?}")).into());
            }
        }
        Ok(())
    });
    test.emulator_only(why::TESTS_THE_EMULATOR);
}
