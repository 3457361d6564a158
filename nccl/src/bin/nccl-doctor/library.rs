//! Which NCCL is used, and what it cannot do.

use std::collections::BTreeMap;

use nccl::sys::{FUNCTIONS, Finding, Library, LoadError, Survey, Version};
use serde_json::json;

use super::gpus::Gpu;
use super::report::{Check, counted};
use table::{Fault, TABLE};

// Only a communicator has what decides which of its release's faults it meets.
#[allow(dead_code)]
#[path = "../../workarounds/table.rs"]
mod table;
#[allow(dead_code)]
#[path = "../../workarounds/variables.rs"]
mod variables;

/// The first release with code for each major compute capability, newest first.
const FIRST_SUPPORT: [(i32, Version); 2] =
    [(10, Version::new(2, 25, 1)), (9, Version::new(2, 15, 1))];

pub fn found(survey: &Survey, loaded: &Result<&Library, LoadError>, gpus: &[Gpu]) -> Check {
    let entry = |finding: &Finding| {
        json!({
            "place": finding.place,
            "path": finding.path.as_ref().map(|path| path.to_string_lossy()),
            "version": finding.version.as_ref().ok().map(Version::to_string),
            "why_not": finding.version.as_ref().err(),
            "chosen": finding.chosen,
        })
    };
    let check = |summary: String| {
        Check::new("library", summary)
            .details(survey.to_string().lines().map(str::trim))
            .data(
                "places",
                Vec::from_iter(survey.findings().iter().map(entry)),
            )
    };
    let library = match loaded {
        Ok(library) => library,
        Err(error) => {
            // The lines before the fix repeat the survey.
            let text = error.to_string();
            let fix = text.lines().last().unwrap_or_default();
            return check("none".into()).problem("no usable NCCL was found", fix);
        }
    };
    let version = library.version();
    let check = check(format!("NCCL {version} at {}", library.path().display()))
        .data("version", version.to_string());
    let faults = TABLE
        .iter()
        .map(|row| row.fault)
        .filter(|fault| fault.is_in(version));
    let names = Vec::from_iter(faults.map(|fault| format!("{fault:?}")));
    let mut check = check
        .details([format!(
            "faults that this crate works around: {}",
            names.join(", ")
        )])
        .data("workarounds", names);
    if Fault::WindowKernels.is_in(version) {
        let fix = "to use them, set NCCL_RS_LIBRARY to a libnccl.so.2 of version 2.29.2 or later";
        check = check.warning(Fault::WindowKernels.explain(version), fix);
    }
    let needs = |gpu: &Gpu| {
        let (_, first) = FIRST_SUPPORT
            .iter()
            .find(|(major, _)| gpu.capability.0 >= *major)?;
        (version < *first).then_some((gpu.ordinal, *first))
    };
    match gpus.iter().find_map(needs) {
        None => check,
        Some((gpu, first)) => check.problem(
            format!("NCCL {version} has no code for GPU {gpu}"),
            format!("set NCCL_RS_LIBRARY to a libnccl.so.2 of version {first} or later"),
        ),
    }
}

pub fn lacking(library: Option<&Library>) -> Check {
    let Some(library) = library else {
        return Check::skipped("functions", "it takes an NCCL");
    };
    let missing = Vec::from_iter(
        FUNCTIONS
            .iter()
            .filter(|function| !library.api().has(function.name)),
    );
    let mut by_release = BTreeMap::<_, Vec<_>>::new();
    for function in &missing {
        by_release
            .entry(function.since)
            .or_default()
            .push(function.name);
    }
    let line = |(since, names): (Version, Vec<&str>)| format!("from {since}: {}", names.join(", "));
    let summary = format!(
        "it lacks {} of {}",
        missing.len(),
        counted(FUNCTIONS.len(), "function")
    );
    Check::new("functions", summary)
        .details(by_release.into_iter().map(line))
        .data(
            "missing",
            Vec::from_iter(missing.iter().map(|function| function.name)),
        )
}
