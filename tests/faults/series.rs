//! The parent's side: running scenarios in a world, and checking how each rank ends them.

use std::os::unix::process::ExitStatusExt;
use std::sync::RwLock;
use std::time::{Duration, Instant};

use nccl_harness::{Layout, Outcome, Result, SIGKILL, SIGSTOP, Suite, World, gpu_count};

use crate::member::{self, Member, bound};

pub type Scenario = (&'static str, fn(&mut Member) -> Result);

macro_rules! scenarios {
    ($($module:ident::$scenario:ident),* $(,)?) => {
        Vec::<$crate::series::Scenario>::from([$((
            concat!(stringify!($module), "::", stringify!($scenario)),
            $module::$scenario as _,
        )),*])
    };
}
pub(crate) use scenarios;

/// Every world that uses the GPU reads this. A test that needs the GPU to itself writes it.
pub static GPU: RwLock<()> = RwLock::new(());

/// Neither the harness, the emulator nor the watchdog exits with this.
pub const EXIT_STATUS: i32 = 3;

/// What a rank tells the parent.
pub mod note {
    /// Followed by a figure for the report.
    pub const MEASURED: &str = "measured ";
    /// Followed by text that the rank's output must hold in the end.
    pub const PRINTS: &str = "prints ";
    pub const DIES: &str = "dies";
    /// The process will call `exit` with [`EXIT_STATUS`](super::EXIT_STATUS).
    pub const EXITS: &str = "exits";
    pub const STOP_ME: &str = "stop me";
    /// From now on the watchdog may end the rank, and must within the bound unless it returns.
    pub const STUCK: &str = "stuck";
}

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// Processes that NCCL takes for a host each, and connects over TCP.
    Hosts,
    /// Processes that write into each other's GPU memory.
    OneHost,
    Threads,
}

impl Placement {
    pub fn layout(self, ranks: usize) -> Layout {
        let layout = match self {
            Self::Hosts => Layout::processes(ranks).env("NCCL_HOSTID", "host-{rank}"),
            Self::OneHost => Layout::processes(ranks)
                .env("NCCL_HOSTID", "host")
                .env("NCCL_MULTI_RANK_GPU_ENABLE", 1),
            Self::Threads => Layout::threads(ranks),
        };
        layout
            .env("NCCL_MAX_CTAS", 4)
            .env("NCCL_DEBUG", "WARN")
            .env("NCCL_EMULATOR_DEVICES", 1)
    }
}

pub struct Series {
    name: String,
    placement: Placement,
    scenarios: Vec<Scenario>,
    spares: usize,
    env: Vec<(String, String)>,
    is_alone: bool,
    why_emulator_only: Option<&'static str>,
}

impl Series {
    pub fn new(name: &str, placement: Placement, scenarios: Vec<Scenario>) -> Self {
        let prefix = match placement {
            Placement::Hosts => "hosts::",
            Placement::OneHost => "one_host::",
            Placement::Threads => "",
        };
        Self {
            name: format!("{prefix}{name}"),
            placement,
            scenarios,
            spares: 0,
            env: Vec::new(),
            is_alone: false,
            why_emulator_only: None,
        }
    }

    /// How many processes die before the last scenario.
    pub fn spares(mut self, spares: usize) -> Self {
        self.spares = spares;
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// The ranks' all-reduce takes this one of our kernels.
    pub fn force_path(self, path: &str) -> Self {
        self.env("NCCL_RS_FORCE_PATH", path)
    }

    /// The ranks' all-reduce is an ordered sum that sends messages.
    pub fn ordered(self) -> Self {
        self.force_path("ordered").env("NCCL_RS_REPRODUCIBLE", "1")
    }

    /// For figures that other worlds on the GPU would spoil.
    pub fn alone(mut self) -> Self {
        self.is_alone = true;
        self
    }

    pub fn emulator_only(mut self, reason: &'static str) -> Self {
        self.why_emulator_only = Some(reason);
        self
    }

    pub fn register(self, suite: &mut Suite) {
        suite.script(self.warm_up(), member::warm_up);
        for (index, &(_, scenario)) in self.scenarios.iter().enumerate() {
            let script = self.script(index);
            suite.script(script.clone(), move |rank| {
                member::run_scenario(rank, &script, scenario)
            });
        }
        let (placement, why_emulator_only) = (self.placement, self.why_emulator_only);
        let has_path =
            (self.env.iter()).any(|(name, path)| name == "NCCL_RS_FORCE_PATH" && path != "ordered");
        let test = suite
            .fault(self.name.clone(), move |layout| self.run(layout.ranks))
            .on(if placement == Placement::Threads {
                "t4"
            } else {
                "p3"
            });
        if let Some(reason) = why_emulator_only {
            test.emulator_only(reason);
        }
        if has_path {
            test.needs_peer_kernels();
        } else if placement == Placement::OneHost {
            test.needs_one_host();
        }
    }

    fn warm_up(&self) -> String {
        format!("{}/warm_up", self.name)
    }

    fn script(&self, index: usize) -> String {
        format!("{}/{index}/{}", self.name, self.scenarios[index].0)
    }

    /// After a failure it goes on in a new world, so that one run tells about every scenario. It
    /// also does once all processes have ended.
    fn run(&self, team: usize) -> Result {
        let start = || {
            let mut layout = self.placement.layout(team + self.spares);
            layout.env.extend(self.env.clone());
            World::start(layout)
        };
        let mut fresh = Some(start()?);
        let _alone = self.is_alone.then(wait_until_alone);
        let _beside_others = (!self.is_alone).then(|| GPU.read());
        let (mut warm, mut failures) = (None, Vec::new());
        for index in 0..self.scenarios.len() {
            let mut world = match warm.take() {
                Some(world) => world,
                None => {
                    let mut world = fresh.take().map_or_else(start, Ok)?;
                    world.run_case(&self.warm_up(), Duration::from_secs(120))?;
                    world
                }
            };
            match run_script(&mut world, &self.script(index), hang_limit()) {
                Ok(()) => warm = (!living_ranks(&mut world).is_empty()).then_some(world),
                Err(failure) => failures.push(failure.to_string()),
            }
        }
        match failures.is_empty() {
            true => Ok(()),
            false => Err(failures.join("\n").into()),
        }
    }
}

/// Unlike `write`, it lets other worlds start meanwhile.
pub fn wait_until_alone() -> impl Drop {
    loop {
        match GPU.try_write() {
            Ok(guard) => return guard,
            Err(std::sync::TryLockError::Poisoned(guard)) => return guard.into_inner(),
            Err(_) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

pub fn hang_limit() -> Duration {
    Duration::from_secs(match gpu_count() {
        0 => 90,
        _ if member::cancels_slowly() => 150,
        _ => 30,
    })
}

/// What the parent has seen of one rank in one scenario.
#[derive(Default)]
struct Observed {
    stuck_since: Option<Instant>,
    is_stopped: bool,
    end: Option<(Outcome, Instant)>,
}

/// Runs one script on the living ranks, prints what they measured, and checks how each ended.
pub fn run_script(world: &mut World, script: &str, limit: Duration) -> Result {
    let living = living_ranks(world);
    world.start_case(script);
    let started = Instant::now();
    let observed = observe(world, &living, started + limit);

    let (mut figures, mut problems) = (Vec::new(), Vec::new());
    for (&rank, seen) in living.iter().zip(&observed) {
        let notes = world.notes(rank);
        let with = |prefix| {
            notes
                .iter()
                .filter_map(move |note| note.strip_prefix(prefix))
        };
        figures.extend(with(note::MEASURED).map(str::to_owned));
        match check_end(seen, &notes) {
            Ok(figure) => figures.extend(figure),
            Err(problem) => problems.push(format!("process or thread {rank} {problem}")),
        }
        let missing = with(note::PRINTS).filter(|text| !world.output(rank).contains(text));
        problems.extend(missing.map(|text| format!("rank {rank} did not print {text:?}")));
    }
    let machine = if gpu_count() > 0 { "GPU" } else { "emulated" };
    let took = started.elapsed();
    println!("[{machine}] {script} ({took:.1?}): {}", figures.join("; "));
    if !problems.is_empty() {
        let headline = format!("==== {script}: {}", problems.join("; "));
        let report = world.report(&headline);
        // A run that is cut short never gets to its list of failures.
        eprintln!("{report}");
        return Err(report.into());
    }
    for (&rank, _) in living
        .iter()
        .zip(&observed)
        .filter(|(_, seen)| seen.is_stopped)
    {
        world.signal(rank, SIGKILL);
        world.outcome(rank, limit);
    }
    Ok(())
}

fn living_ranks(world: &mut World) -> Vec<usize> {
    (0..world.layout().ranks)
        .filter(|&rank| !matches!(world.outcome(rank, Duration::ZERO), Outcome::Exited { .. }))
        .collect()
}

fn observe(world: &mut World, ranks: &[usize], give_up: Instant) -> Vec<Observed> {
    let mut observed: Vec<_> = ranks.iter().map(|_| Observed::default()).collect();
    let is_running = |seen: &Observed| seen.end.is_none() && !seen.is_stopped;
    while observed.iter().any(is_running) && Instant::now() < give_up {
        std::thread::sleep(Duration::from_millis(10));
        for (&rank, seen) in ranks
            .iter()
            .zip(&mut observed)
            .filter(|(_, w)| is_running(w))
        {
            let (outcome, notes) = (world.outcome(rank, Duration::ZERO), world.notes(rank));
            if notes.iter().any(|note| note == note::STUCK) {
                seen.stuck_since.get_or_insert_with(Instant::now);
            }
            if notes.iter().any(|note| note == note::STOP_ME) {
                world.signal(rank, SIGSTOP);
                seen.is_stopped = true;
            }
            seen.end = (outcome != Outcome::Hung).then(|| (outcome, Instant::now()));
        }
        // The others may wait for ever for the failed rank, or fail next with a useful error.
        let has_failed = |seen: &Observed| matches!(seen.end, Some((Outcome::Failed(_), _)));
        if observed.iter().any(has_failed) {
            std::thread::sleep(Duration::from_secs(1));
            break;
        }
    }
    observed
}

/// Gives a figure to report, or a problem.
fn check_end(seen: &Observed, notes: &[String]) -> std::result::Result<Option<String>, String> {
    let noted = |text| notes.iter().any(|note| note == text);
    match (&seen.end, seen.stuck_since) {
        _ if seen.is_stopped => Ok(None),
        (Some((Outcome::Passed, _)), _) => Ok(None),
        (Some((Outcome::Exited { status, .. }, _)), _)
            if noted(note::DIES) && status.signal() == Some(SIGKILL)
                || noted(note::EXITS) && status.code() == Some(EXIT_STATUS) =>
        {
            Ok(None)
        }
        (Some((Outcome::Exited { status, stderr }, ended)), Some(since))
            if status.code() == Some(124) =>
        {
            let took = *ended - since;
            if !(stderr.contains("stuck call: #") || stderr.contains(" was in #"))
                || !stderr.contains("the process ends now")
            {
                Err("exited without the diagnosis".into())
            } else if took > bound(gpu_count() > 0) {
                Err(format!("exited only after {took:.2?}"))
            } else {
                Ok(Some(format!("exit with the diagnosis after {took:.2?}")))
            }
        }
        (Some((Outcome::Exited { status, .. }, _)), _) => Err(format!("ended with {status}")),
        (Some(_), _) => Err("failed".into()),
        (None, _) => Err("has not finished".into()),
    }
}
