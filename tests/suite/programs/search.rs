//! Runs the programs of a range of seeds, and shrinks the first that fails.
//!
//! A failure can end a process or leave a kernel stuck, so this runs in the parent, and starts a
//! new world after each.
//!
//! `docs/architecture.md` lists the variables.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nccl_harness::{Layout, Mode, Result, Suite, fits_one_host, skip, why};

use super::settings::{LOW_LATENCY_SEEDS, SEEDS_PER_WORLD};
use super::worker::{self, Job, shrunk};

/// A layout stops after so many. Going on after the first tells a rare fault from a common one.
const MOST_FAILURES: usize = 3;

/// Those that differ in their functions, in what they do with registered memory, or in their faults.
const OLD_VERSIONS: [&str; 11] = [
    "2.12.10", "2.15.1", "2.15.5", "2.21.5", "2.23.4", "2.27.7", "2.28.3", "2.28.9", "2.29.7",
    "2.30.4", "2.30.7",
];

pub fn register(suite: &mut Suite) {
    suite.script(worker::SCRIPT, worker::script);
    suite.fault("programs::random_programs", random_programs);
    let low_latency = |layout| search_from(LOW_LATENCY_SEEDS, layout);
    (suite.fault("programs::with_low_latency", low_latency)).needs_peer_kernels();
    // No default layout has these sizes.
    for ranks in 5..=7 {
        let name = format!("programs::random_programs_on_{ranks}_ranks");
        (suite.test(name, move || random_programs(Layout::threads(ranks))))
            .emulator_only(why::SLOW);
    }
    for version in OLD_VERSIONS {
        suite
            .fault(
                format!("old_versions::{version}::random_programs"),
                random_programs,
            )
            .env("NCCL_EMULATOR_VERSION", version)
            .emulator_only(why::OTHER_RELEASE)
            .on("p1,p3,t4");
    }
}

fn variable(name: &str) -> Result<Option<u64>> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| format!("{name} is {text:?}, not a number"))
    };
    Ok(std::env::var(name).ok().map(parse).transpose()?)
}

fn chosen_seeds(lowest: u64) -> Result<Range<u64>> {
    let (first, count) = (
        variable("NCCL_TEST_FIRST_SEED")?,
        variable("NCCL_TEST_PROGRAMS")?,
    );
    // The default ones lie in two worlds: one with NCCL's defaults, and one with policy zero.
    let first = first.unwrap_or(count.map_or(SEEDS_PER_WORLD - 12, |_| 0));
    let first = if first < lowest {
        lowest + first
    } else {
        first
    };
    Ok(first..first + count.unwrap_or(24))
}

/// What the threads that watch the worlds share.
#[derive(Default)]
struct Search {
    /// The seeds that no world has taken.
    seeds: Range<u64>,
    passed: usize,
    /// By seed.
    failures: BTreeMap<u64, String>,
    /// Why a world did not start.
    error: Option<String>,
}

impl Search {
    /// The next seeds that share their settings.
    fn take_seeds(&mut self) -> Range<u64> {
        let start = self.seeds.start;
        let end = (start + 1).next_multiple_of(SEEDS_PER_WORLD);
        self.seeds.start = end.min(self.seeds.end);
        start..self.seeds.start
    }

    fn has_failed_enough(&self) -> bool {
        self.error.is_some() || self.failures.len() >= MOST_FAILURES
    }
}

pub fn random_programs(layout: Layout) -> Result {
    search_from(0, layout)
}

fn search_from(lowest: u64, layout: Layout) -> Result {
    if layout.mode == Mode::Threads && !fits_one_host(layout.ranks) {
        return skip("this NCCL does not let threads share a GPU");
    }
    let (seeds, started) = (chosen_seeds(lowest)?, Instant::now());
    let limit = variable("NCCL_TEST_PROGRAM_SECONDS")?.map_or(Duration::MAX, Duration::from_secs);
    let worlds = variable("NCCL_TEST_PROGRAM_WORLDS")?.unwrap_or(4);
    let search = Mutex::new(Search {
        seeds: seeds.clone(),
        ..Search::default()
    });
    std::thread::scope(|scope| {
        for _ in 0..worlds {
            scope.spawn(|| run_worlds(&layout, &search, || started.elapsed() > limit));
        }
    });
    let search = search.into_inner()?;
    let (passed, failed, elapsed) = (search.passed, search.failures.len(), started.elapsed());
    print!("of seeds {seeds:?}, {passed} passed and {failed} failed in {elapsed:.1?} ... ");

    let mut report = search.error.unwrap_or_default();
    for (&seed, failure) in &search.failures {
        let program = shrunk(seed, &[], layout.ranks);
        writeln!(
            report,
            "Seed {seed} failed with {failure}{program}Run it alone with \
             NCCL_TEST_LAYOUTS={layout} NCCL_TEST_FIRST_SEED={seed} NCCL_TEST_PROGRAMS=1\n"
        )?;
    }
    if let Some(&seed) = search.failures.keys().next() {
        report += &shrink(&layout, seed).unwrap_or_else(|error| error.to_string());
    }
    match (report.is_empty(), passed) {
        (true, 0) => Err("no program ran".into()),
        (true, _) => Ok(()),
        (false, _) => Err(report.into()),
    }
}

/// Runs one world after another, while seeds are left.
fn run_worlds(layout: &Layout, search: &Mutex<Search>, is_late: impl Fn() -> bool) {
    let search = || search.lock().expect("no thread panics");
    let should_stop = || is_late() || search().has_failed_enough();
    let mut seeds = search().take_seeds();
    while !seeds.is_empty() && !should_stop() {
        let progress = match Job::Seeds(seeds.clone()).run(layout, should_stop) {
            Ok(progress) => progress,
            Err(error) => return search().error = Some(error.to_string()),
        };
        let (next, settings) = (seeds.start + progress.passed as u64, progress.settings);
        search().passed += progress.passed;
        if nccl_emulator::has_gpu() {
            println!("seeds {:?} passed with {settings}", seeds.start..next);
        }
        if let Some(failure) = progress.failure {
            // At once, in case the run is killed before its report.
            println!("seed {next} failed");
            (search().failures).insert(next, format!("{settings}\n{failure}"));
        }
        seeds.start = next + 1;
        if seeds.is_empty() {
            seeds = search().take_seeds();
        }
    }
}

/// Takes the first simpler program that fails too, until none does. Says what came of that.
fn shrink(layout: &Layout, seed: u64) -> Result<String> {
    let limit = Duration::from_secs(variable("NCCL_TEST_SHRINK_SECONDS")?.unwrap_or(60));
    let started = Instant::now();
    let is_late = || started.elapsed() >= limit;
    let (mut choices, mut last_failure) = (Vec::new(), None);
    while !is_late() {
        let job = Job::Simpler {
            seed,
            choices: choices.clone(),
        };
        let progress = job.run(layout, is_late)?;
        let Some(failure) = progress.failure else {
            break;
        };
        choices.push(progress.passed);
        last_failure = Some(failure);
    }
    let caveat = if is_late() {
        ", when the time to shrink was up"
    } else {
        ""
    };
    Ok(match last_failure {
        Some(failure) => {
            let program = shrunk(seed, &choices, layout.ranks);
            format!("The shortest program of seed {seed} that fails{caveat}:\n{program}{failure}")
        }
        None => format!("No simpler program of seed {seed} had failed{caveat}."),
    })
}
