//! A world that runs random programs until one fails: what its ranks do, and how it is watched.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::time::{Duration, Instant};

use nccl::cudarc::driver::{CudaContext, sys};
use nccl_harness::fixture::{Team, deadline};
use nccl_harness::{Layout, Outcome, Rank, Result, World};

use super::execute::Executor;
use super::program::{Launch, Program};
use super::settings::{LOW_LATENCY_SEEDS, builder_for, layout_for, policy};

pub const SCRIPT: &str = "programs::worker";
const JOB_VARIABLE: &str = "NCCL_HARNESS_PROGRAMS";
/// More than one rank's temporary copies take in a program.
const POOL_BYTES: usize = 256 << 20;

/// Names programs in a way that fits a variable.
#[derive(Clone, Debug)]
pub enum Job {
    /// They share their settings.
    Seeds(Range<u64>),
    /// Those that are simpler than the one that [`shrunk`] gives.
    Simpler { seed: u64, choices: Vec<usize> },
}

/// The seed's program, replaced by one of its simpler ones for each of `choices`.
pub fn shrunk(seed: u64, choices: &[usize], ranks: usize) -> Program {
    let choose = |program: Program, &index: &usize| program.simpler().swap_remove(index);
    choices.iter().fold(Program::of_seed(seed, ranks), choose)
}

pub struct Progress {
    /// How many of the job's programs passed, from the first on.
    pub passed: usize,
    /// The settings, and what NCCL made of them.
    pub settings: String,
    /// What the ranks said of the next program.
    pub failure: Option<String>,
}

impl Job {
    fn seed(&self) -> u64 {
        match self {
            Self::Seeds(seeds) => seeds.start,
            Self::Simpler { seed, .. } => *seed,
        }
    }

    fn programs(&self, ranks: usize) -> Vec<Program> {
        match self {
            Self::Seeds(seeds) => {
                Vec::from_iter(seeds.clone().map(|seed| Program::of_seed(seed, ranks)))
            }
            Self::Simpler { seed, choices } => shrunk(*seed, choices, ranks).simpler(),
        }
    }

    fn to_text(&self) -> String {
        match self {
            Self::Seeds(seeds) => format!("{seeds:?}"),
            Self::Simpler { seed, choices } => {
                (choices.iter()).fold(seed.to_string(), |text, choice| format!("{text} {choice}"))
            }
        }
    }

    fn from_text(text: &str) -> Result<Self> {
        if let Some((start, end)) = text.split_once("..") {
            return Ok(Self::Seeds(start.parse()?..end.parse()?));
        }
        let mut words = text.split(' ');
        Ok(Self::Simpler {
            seed: words.next().unwrap_or_default().parse()?,
            choices: words
                .map(str::parse)
                .collect::<std::result::Result<_, _>>()?,
        })
    }

    /// Runs the job in a new world, until it ends or `should_stop`.
    pub fn run(&self, layout: &Layout, should_stop: impl Fn() -> bool) -> Result<Progress> {
        let layout = layout_for(self.seed(), layout);
        let mut settings = format!("policy {:?}", policy(self.seed()));
        for (name, value) in &layout.env {
            settings += &format!(", {name}={value}");
        }
        let mut world = World::start(layout.env(JOB_VARIABLE, self.to_text()))?;
        world.start_case(SCRIPT);
        let headline = watch(&mut world, should_stop);
        let notes = fewest_notes(&world);
        if let (0, Some(headline)) = (notes, headline) {
            return Err(format!("{self:?} did not start: {}", world.report(headline)).into());
        }
        let granted = world.notes(0).into_iter().next().unwrap_or_default();
        Ok(Progress {
            passed: notes.saturating_sub(1),
            settings: format!("{granted}, {settings}"),
            failure: headline.map(|headline| world.report(headline)),
        })
    }
}

/// A rank notes that it is ready, and then each program that it has passed.
fn fewest_notes(world: &World) -> usize {
    let notes = (0..world.layout().ranks).map(|rank| world.notes(rank).len());
    notes.min().unwrap_or(0)
}

/// Waits until the ranks have passed or `should_stop`, or else says what went wrong.
fn watch(world: &mut World, should_stop: impl Fn() -> bool) -> Option<&'static str> {
    let (mut notes, mut last_change) = (0, Instant::now());
    loop {
        std::thread::sleep(Duration::from_millis(5));
        let ranks = 0..world.layout().ranks;
        let mut outcomes = Vec::from_iter(ranks.map(|rank| world.outcome(rank, Duration::ZERO)));
        outcomes.retain(|outcome| *outcome != Outcome::Passed);
        if outcomes.iter().any(|outcome| *outcome != Outcome::Hung) {
            return Some("a rank failed");
        }
        if outcomes.is_empty() || should_stop() {
            return None;
        }
        if fewest_notes(world) != notes {
            (notes, last_change) = (fewest_notes(world), Instant::now());
        }
        // The library's deadline comes first, unless a rank is stuck in the driver.
        if last_change.elapsed() > deadline() * if notes == 0 { 6 } else { 2 } {
            return Some("the ranks are stuck");
        }
    }
}

pub fn script(rank: &mut Rank) -> Result {
    let job = Job::from_text(&std::env::var(JOB_VARIABLE)?)?;
    let programs = job.programs(rank.size());
    let team = Team::all(rank, CudaContext::new(rank.device())?.new_stream()?);
    let side = team.side_stream()?;
    // The world is killed afterwards, which is faster than closing, and works after a failure too.
    let comm = ManuallyDrop::new(team.new_comm(builder_for(job.seed()))?);
    team.connect(&comm)?;
    if job.seed() >= LOW_LATENCY_SEEDS {
        assert_eq!(comm.all_reduce_paths().why_not, None);
    }
    let mut executor = ManuallyDrop::new(Executor::new(&team, &comm, &side, &programs)?);
    let mut warm_up = None;
    if team.shares_context() && !rank.is_emulated() {
        team.between_barriers(|| fill_pool(&team))?;
        // NCCL hangs such ranks now and then if their first launch is a mixed group.
        let alone = |first: &Program| first.steps().copied().map(Launch::direct).collect();
        warm_up = programs.first().map(alone).map(Program::new);
    }
    let memory = executor.describe_memory();
    rank.note(&format!("NCCL {}, memory {memory}", nccl::version()?));
    warm_up.map_or(Ok(()), |program| executor.run(&program))?;
    for program in &programs {
        // So that no rank fails in this program before all have noted the one before.
        team.barrier();
        executor.run(program)?;
        rank.note("passed");
    }
    Ok(())
}

/// Spares the pool from growing or shrinking for the library's temporary copies while a peer's
/// kernel waits, and keeps a rank from waiting for memory that a peer has yet to free.
fn fill_pool(team: &Team) -> Result {
    use sys::CUmemPool_attribute::*;
    let (mut pool, mut kept, mut off) = (std::ptr::null_mut(), u64::MAX, 0_i32);
    // SAFETY: each pointer is to a value of the type that the call takes.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, team.stream.context().cu_device()).result()?;
        let set = |attribute, value| sys::cuMemPoolSetAttribute(pool, attribute, value).result();
        set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut kept).cast())?;
        set(
            CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
            (&raw mut off).cast(),
        )?;
    }
    let reserve = team.stream.alloc_zeros::<u8>(POOL_BYTES)?;
    // All ranks hold theirs at once, or they would take turns with the same memory.
    team.barrier();
    drop(reserve);
    Ok(team.stream.synchronize()?)
}
