//! Runs the programs of a range of seeds, in several worlds at once.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nccl_emulator::has_gpu;
use nccl_harness::{Result, World, number_variable};

use crate::generate;
use crate::program::{FaultKind, Hosts, Program};
use crate::rank::{NAME_FILE, SCRIPT, program_named};
use crate::verdict::{Flaw, judge};

/// Later failures are only counted.
const REPORTS: usize = 3;

/// A world that is kept for the next program, if that has the same hosts.
#[derive(Default)]
struct Runner(Option<(Hosts, World)>);

impl Runner {
    fn run(&mut self, name: &str, program: &Program) -> Result<Option<(Flaw, String)>> {
        let kept = self.0.take().filter(|(hosts, _)| *hosts == program.hosts);
        let mut world = match kept {
            Some((_, world)) => world,
            None => World::start(program.hosts.layout())?,
        };
        std::fs::write(world.scratch_dir().join(NAME_FILE), name)?;
        world.start_case(SCRIPT);
        let verdict = judge(&mut world, program)?;
        let lost_a_rank = matches!(
            program.fault_kind(),
            Some(FaultKind::Exit | FaultKind::Kill)
        );
        if verdict.is_none() && !lost_a_rank {
            self.0 = Some((program.hosts, world));
        }
        Ok(verdict)
    }
}

pub fn run_example(name: &str) -> Result {
    let verdict = Runner::default().run(name, &program_named(name)?)?;
    verdict.map_or(Ok(()), |(_, report)| Err(report.into()))
}

/// What the threads that watch the worlds share.
#[derive(Default)]
struct Search {
    waiting: Vec<(u64, Program)>,
    passed: usize,
    failures: BTreeMap<u64, (Flaw, String)>,
}

impl Search {
    /// The first that can run on `hosts`, or else the first of all.
    fn take(&mut self, hosts: Option<Hosts>) -> Option<(u64, Program)> {
        let mut programs = self.waiting.iter().map(|(_, program)| program);
        let fitting = programs.position(|program| Some(program.hosts) == hosts);
        (!self.waiting.is_empty()).then(|| self.waiting.remove(fitting.unwrap_or(0)))
    }
}

pub fn run_seeds() -> Result {
    let setting = |name, default| number_variable(name).map(|value| value.unwrap_or(default));
    let first = setting("NCCL_TEST_FIRST_SEED", 0)?;
    let seeds = first..first + setting("NCCL_TEST_PROGRAMS", if has_gpu() { 16 } else { 120 })?;
    let limit = Duration::from_secs(setting("NCCL_TEST_PROGRAM_SECONDS", u64::MAX)?);
    let most_failures = setting("NCCL_TEST_PROGRAM_FAILURES", REPORTS as u64)? as usize;
    let worlds = setting("NCCL_TEST_PROGRAM_WORLDS", if has_gpu() { 4 } else { 8 })?;
    let search = Mutex::new(Search {
        waiting: Vec::from_iter(seeds.clone().map(|seed| (seed, generate::program(seed)))),
        ..Search::default()
    });
    let started = Instant::now();
    let should_stop =
        |search: &Search| search.failures.len() >= most_failures || started.elapsed() > limit;
    std::thread::scope(|scope| {
        let work = || run_programs(&search, should_stop).map_err(|error| error.to_string());
        let threads = Vec::from_iter((0..worlds).map(|_| scope.spawn(work)));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    let Search {
        passed, failures, ..
    } = search.into_inner()?;
    let (failed, elapsed) = (failures.len(), started.elapsed());
    print!("of seeds {seeds:?}, {passed} passed and {failed} failed in {elapsed:.1?} ... ");
    match (passed, failed) {
        (0, 0) => Err("no program ran".into()),
        (_, 0) => Ok(()),
        _ => Err(report(&failures)?.into()),
    }
}

fn run_programs(search: &Mutex<Search>, should_stop: impl Fn(&Search) -> bool) -> Result {
    let search = || search.lock().expect("no thread panics");
    let mut runner = Runner::default();
    while !should_stop(&search()) {
        let Some((seed, program)) = search().take(runner.0.as_ref().map(|(hosts, _)| *hosts))
        else {
            break;
        };
        match runner.run(&seed.to_string(), &program)? {
            None => search().passed += 1,
            Some(failure) => {
                // At once, in case the run is killed before its report.
                let (flaw, hosts, fault) = (failure.0, program.hosts, program.fault_kind());
                println!("seed {seed} failed: {flaw:?}, with hosts {hosts:?} and fault {fault:?}");
                search().failures.insert(seed, failure);
            }
        }
    }
    Ok(())
}

fn report(failures: &BTreeMap<u64, (Flaw, String)>) -> Result<String> {
    let (mut text, mut counts) = (String::new(), BTreeMap::<_, usize>::new());
    let mut worst_first = Vec::from_iter(failures);
    worst_first.sort_by_key(|(_, (flaw, _))| *flaw);
    for (seed, (_, report)) in &worst_first[..failures.len().min(REPORTS)] {
        writeln!(
            text,
            "Seed {seed} failed with {report}Run it alone with NCCL_TEST_FIRST_SEED={seed} \
             NCCL_TEST_PROGRAMS=1\n"
        )?;
    }
    for (flaw, _) in failures.values() {
        *counts.entry(flaw).or_default() += 1;
    }
    Ok(format!("{text}Programs by their worst flaw: {counts:?}"))
}
