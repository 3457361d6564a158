//! Running scenarios on processes of one host and of several.

use std::time::{Duration, Instant};

use nccl::cudarc::driver::{CudaContext, CudaSlice};
use nccl::{Comm, CommBuilder, Error, ReduceOp, Version};
use nccl_harness::fixture::Team;
use nccl_harness::{Layout, Outcome, Rank, Result, SIGCONT, SIGSTOP, Suite, World, fits_one_host};

pub type Scenario = (&'static str, fn(&Team) -> Result);

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name as _)),*] };
}
pub(crate) use scenarios;

/// No scenario waits for it, so an error that comes before it had another cause.
pub const DEADLINE: Duration = Duration::from_secs(40);
const ENDS: &str = "its process ends";
const STOP: &str = "stop it for ";

/// Runs `scenarios` in turn, on so many processes as one host and as hosts of `per_host`.
pub fn register(
    suite: &mut Suite,
    name: &str,
    shape: (usize, usize),
    scenarios: &'static [Scenario],
) {
    register_from(Version::new(2, 0, 0), suite, name, shape, scenarios);
}

/// The same for scenarios that need NCCL of at least `version`.
pub fn register_from(
    version: Version,
    suite: &mut Suite,
    name: &str,
    (ranks, per_host): (usize, usize),
    scenarios: &'static [Scenario],
) {
    for (scenario, body) in scenarios {
        suite.script(format!("{name}::{scenario}"), move |rank| {
            let stream =
                rank.cached(|rank: &mut Rank| Ok(CudaContext::new(rank.device())?.new_stream()?))?;
            body(&Team::all(rank, std::sync::Arc::clone(&stream)))
        });
    }
    for (place, per_host) in [("one_host", ranks), ("several_hosts", per_host)] {
        let (prefix, layout) = (name.to_owned(), Layout::processes(ranks).hosts_of(per_host));
        let reason = "this NCCL does not let the ranks of one host share a GPU";
        (suite.fault(format!("{name}::{place}"), move |_| {
            run(&layout, &prefix, scenarios)
        }))
        .on("p2")
        .not_if("this NCCL is too old", move || {
            nccl::version().is_ok_and(|it| it < version)
        })
        .not_if(reason, move || per_host > 1 && !fits_one_host(per_host));
    }
}

fn run(layout: &Layout, prefix: &str, scenarios: &[Scenario]) -> Result {
    let (mut kept, mut failures) = (None, String::new());
    for (name, _) in scenarios {
        let mut world = kept
            .take()
            .map_or_else(|| World::start(layout.clone()), Ok)?;
        world.start_case(&format!("{prefix}::{name}"));
        let outcomes = watch(&mut world);
        let notes = Vec::from_iter((0..layout.ranks).map(|rank| world.notes(rank)));
        let is_fine = |(outcome, notes): (&Outcome, &Vec<String>)| match outcome {
            Outcome::Exited { .. } => notes.iter().any(|note| note == ENDS),
            other => *other == Outcome::Passed,
        };
        let times = Vec::from_iter(
            notes
                .concat()
                .into_iter()
                .filter(|note| note.ends_with(" ms")),
        );
        if !times.is_empty() {
            println!("{prefix}::{name}: {}", times.join(", "));
        }
        if !outcomes.iter().zip(&notes).all(is_fine) {
            failures += &world.report(&format!("==== {name}"));
        } else if outcomes.iter().all(|outcome| *outcome == Outcome::Passed) {
            kept = Some(world);
        }
    }
    match failures.is_empty() {
        true => Ok(()),
        false => Err(failures.into()),
    }
}

/// Stops the ranks that ask for it, until all have ended or one has failed.
fn watch(world: &mut World) -> Vec<Outcome> {
    let (start, ranks) = (Instant::now(), 0..world.layout().ranks);
    let mut resumes = vec![None; ranks.len()];
    loop {
        for rank in ranks.clone() {
            let asked = world
                .notes(rank)
                .iter()
                .find_map(|note| note.strip_prefix(STOP)?.parse().ok());
            match (asked, resumes[rank]) {
                (Some(millis), None) => {
                    world.signal(rank, SIGSTOP);
                    resumes[rank] = Some(Instant::now() + Duration::from_millis(millis));
                }
                (_, Some(time)) if Instant::now() > time => world.signal(rank, SIGCONT),
                _ => {}
            }
        }
        let outcomes = Vec::from_iter(
            ranks
                .clone()
                .map(|rank| world.outcome(rank, Duration::ZERO)),
        );
        let has_failed = outcomes
            .iter()
            .any(|outcome| matches!(outcome, Outcome::Failed(_)));
        if has_failed || !outcomes.contains(&Outcome::Hung) || start.elapsed() > 2 * DEADLINE {
            return outcomes;
        }
        pause(5);
    }
}

pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

/// Has the parent stop this process for a while.
pub fn be_stopped(team: &Team, millis: u64) {
    team.world.note(&format!("{STOP}{millis}"));
}

pub fn will_end(team: &Team) {
    team.world.note(ENDS);
}

pub fn exit(team: &Team) -> ! {
    will_end(team);
    std::process::exit(0)
}

pub fn be_killed(team: &Team) -> ! {
    will_end(team);
    // SAFETY: `raise` has no preconditions.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("the signal cannot be caught")
}

pub fn builder() -> CommBuilder {
    Comm::builder().timeout(DEADLINE)
}

/// Makes the connections that the scenarios use, since a first call blocks until its peers make theirs.
pub fn connect(team: &Team, comm: &Comm) -> Result {
    let (mut x, ones) = (ones(team)?, ones(team)?);
    comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    comm.broadcast(&mut x, 0)?;
    for shift in 1..comm.size() {
        let (to, from) = (comm.rank() + shift, comm.rank() + comm.size() - shift);
        comm.send_recv(&ones, &mut x, to % comm.size(), from % comm.size())?;
    }
    comm.barrier()?;
    team.barrier();
    Ok(())
}

pub fn join(team: &Team) -> Result<Comm> {
    let comm = team.new_comm(builder())?;
    connect(team, &comm).map(|()| comm)
}

pub const LEN: usize = 24;

pub fn ones(team: &Team) -> Result<CudaSlice<u32>> {
    let buffer = team.stream.clone_htod(&[1; LEN])?;
    team.stream.synchronize()?;
    Ok(buffer)
}

#[track_caller]
pub fn assert_all(team: &Team, buffer: &CudaSlice<u32>, value: usize) -> Result {
    assert_eq!(team.stream.clone_dtoh(buffer)?, [value as u32; LEN]);
    Ok(())
}

/// The error of `calls`, which must come within 2 s of `start`. The emulator shares its cores with other
/// tests, so there it must only come before the deadline.
#[track_caller]
pub fn fails_soon<T>(team: &Team, start: Instant, outcome: nccl::Result<T>) -> Error {
    let (error, took) = (outcome.err().expect("the wait said Ok"), start.elapsed());
    team.world.note(&format!("{} ms", took.as_millis()));
    let limit = if team.world.is_emulated() {
        DEADLINE / 2
    } else {
        Duration::from_secs(2)
    };
    assert!(took < limit, "only after {took:?}: {error}");
    error
}

/// The first failure, which a dead communicator repeats.
pub fn cause(error: &Error) -> &Error {
    match error {
        Error::Dead { cause: earlier, .. } => cause(earlier),
        _ => error,
    }
}
