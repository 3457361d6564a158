//! Skipping, and when a skip is a failure.

use std::fmt;

use libtest_mimic::{Completion, Failed, Trial};

use crate::{Result, variable};

/// The one reason for a skip that CI accepts.
pub const NO_GPU: &str = "no GPU";

#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "skipped: {}", self.0)
    }
}

impl std::error::Error for Skip {}

/// Return this from a test to skip it.
///
/// # Errors
/// Always: the harness knows this error from a failure.
pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Box::new(Skip(reason.into())))
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}

pub fn gpu_is_required() -> bool {
    is_on("NCCL_TEST_REQUIRE_GPU")
}

/// Stands in for a test that has declared that it does not run here. `gpu-suite` reads its line.
pub fn not_run(name: String, reason: String, is_listing: bool) -> Trial {
    let label = is_listing.then(|| format!("not run: {reason}"));
    Trial::ignorable_test(name.clone(), move || {
        println!("\nNOT RUN {name}: {reason}");
        Ok(Completion::ignored())
    })
    .with_kind(label.unwrap_or_default())
}

pub fn trial_result(name: &str, result: Result) -> std::result::Result<Completion, Failed> {
    let Err(error) = result else {
        return Ok(Completion::Completed);
    };
    let Some(Skip(reason)) = error.downcast_ref() else {
        return Err(describe(&*error).into());
    };
    println!("\nSKIPPED {name}: {reason}");
    if gpu_is_required() {
        Err(format!("NCCL_TEST_REQUIRE_GPU allows no skip: {reason}").into())
    } else if is_on("CI") && reason != NO_GPU {
        Err(format!("in CI only a GPU may be absent: {reason}").into())
    } else {
        Ok(Completion::ignored_with(reason))
    }
}

/// The error, followed by its causes.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join("\n  caused by: ")
}
