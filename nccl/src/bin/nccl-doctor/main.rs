//! Finds out why NCCL does not work on a machine, or which rank held a job up.

mod all_reduce;
mod comparison;
mod environment;
mod files;
mod gpus;
mod history;
mod library;
mod low_latency;
mod messages;
mod newest;
mod overwrite;
#[path = "../../types/rank_names.rs"]
mod rank_names;
mod report;
mod timeline;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use nccl::launch::Launch;

use files::Files;
use report::Report;

/// Finds out why NCCL does not work here, or which rank held a job up or slowed it down.
///
/// With no HISTORY it examines this machine, and ends with a checked all-reduce: over all visible
/// GPUs, or over the job's ranks when a launcher starts it. It exits with 1 if it finds a problem.
#[derive(Parser)]
#[command(name = "nccl-doctor", version)]
struct Arguments {
    /// Call histories or profiles, or the folders that NCCL_RS_HISTORY_DIR or NCCL_RS_PROFILE named
    history: Vec<PathBuf>,

    /// Merge the profiles into this file, which Perfetto opens
    #[arg(long, value_name = "FILE", requires = "history")]
    trace: Option<PathBuf>,

    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,

    /// The deadline for each step of the all-reduce, such as 20, 20s or 2m
    #[arg(long, default_value = "60s", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero() && duration.as_secs() <= 86_400)
        .ok_or("give seconds (20) or a duration (20s, 2m), above zero and at most a day")
}

/// Ends the process.
pub fn main() {
    let arguments = Arguments::parse();
    let report = if arguments.history.is_empty() {
        examine_machine(&arguments)
    } else {
        let mut report = Report::new(arguments.json, false);
        let files = Files::at(&arguments.history);
        if let Some(Err(why)) = (arguments.trace.as_ref()).map(|path| check_trace(path, &files)) {
            Arguments::command()
                .error(ErrorKind::InvalidValue, why)
                .exit();
        }
        let (histories, unreadable) = history::read_all(&files.histories);
        let problems = files.problems.into_iter().chain(unreadable);
        let timelines = timeline::examine(&files.profiles, arguments.trace.as_deref());
        for check in problems
            .chain(comparison::compare(histories))
            .chain(timelines)
        {
            report.add(check);
        }
        report
    };
    if report.finish() {
        // An exit handler ends the session with the launcher, which would otherwise fail the job.
        std::process::exit(0);
    }
    // SAFETY: `_exit` has no preconditions. CUDA's exit handlers would wait for a stuck kernel.
    unsafe { libc::_exit(1) }
}

fn check_trace(path: &Path, inputs: &Files) -> Result<(), String> {
    if inputs.contains(path) {
        return Err(overwrite::refusal(
            "--trace",
            path,
            "one of the files to read",
        ));
    }
    overwrite::check("--trace", path, overwrite::Format::Trace)
}

fn examine_machine(arguments: &Arguments) -> Report {
    // The survey forks, which is best done before the driver starts its threads.
    let (survey, launch) = (nccl::sys::survey(), Launch::detect());
    let is_job = launch.as_ref().is_ok_and(|launch| launch.size() > 1);
    let mut report = Report::new(arguments.json, is_job);

    let count = nccl::device_count();
    report.add(gpus::driver(&count));
    let gpus = gpus::Gpu::all(*count.as_ref().unwrap_or(&0));
    report.add(gpus::list(&gpus));
    let gpus = gpus.unwrap_or_default();
    report.add(gpus::peer_access(&gpus));

    let loaded = nccl::sys::load();
    report.add(library::found(&survey, &loaded, &gpus));
    report.add(library::lacking(loaded.as_ref().ok().copied()));
    report.add(environment::launcher(&launch));
    report.add(environment::settings());
    report.add(environment::shared_memory());
    let launch = (launch.ok()).filter(|_| !gpus.is_empty() && loaded.is_ok());
    let timeout = arguments.timeout;
    let sum = (launch.clone()).map_or_else(all_reduce::skipped, |launch| {
        all_reduce::check(launch, timeout)
    });
    let launch = launch.filter(|_| !sum.has_problem());
    report.add(sum);
    report.add(launch.map_or_else(low_latency::skipped, |launch| {
        low_latency::check(launch, timeout)
    }));
    report
}
