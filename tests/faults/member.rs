//! A rank's side of a scenario.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use nccl::{Comm, CommBuilder, Error, ReduceOp, UniqueId, Version};
use nccl_harness::fixture::Team;
use nccl_harness::{Mode, Rank, Result, gpu_count};

use crate::logs;
use crate::series::note;

pub const DEADLINE: Duration = Duration::from_secs(2);

/// For joining and connecting, which on a busy GPU can take longer than [`DEADLINE`].
pub const LONG_DEADLINE: Duration = Duration::from_secs(60);

/// How many processes take part in a scenario. Of threads, all do.
pub const TEAM: usize = 3;

fn forced_path() -> Option<String> {
    std::env::var("NCCL_RS_FORCE_PATH").ok()
}

/// An ordered sum needs more of them to send messages.
fn elements() -> u32 {
    match forced_path().as_deref() {
        Some("ordered") => 3 << 17,
        _ => 1 << 15,
    }
}

/// How soon a survivor must know. The emulator shares its cores, so it only must not hang.
pub fn bound(is_gpu: bool) -> Duration {
    Duration::from_secs(if is_gpu { 5 } else { 30 })
}

/// Before NCCL 2.26 a kernel reads the abort flag once in a million spins. That takes seconds, and
/// longer for each stuck process that shares the GPU.
pub fn cancels_slowly() -> bool {
    gpu_count() > 0 && nccl::version().is_ok_and(|loaded| loaded < Version::new(2, 26, 0))
}

/// How soon such a kernel must have ended. It takes up to 12 s on an H200 that other worlds share.
const SLOW_CANCEL_BOUND: Duration = Duration::from_secs(30);

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

struct OwnStream(Arc<CudaStream>);

fn own_stream(rank: &mut Rank) -> Result<Arc<CudaStream>> {
    let make = |rank: &mut Rank| Ok(OwnStream(CudaContext::new(rank.device())?.new_stream()?));
    Ok(rank.cached(make)?.0.clone())
}

/// Starts CUDA and loads NCCL's kernels, on the spares too.
pub fn warm_up(rank: &mut Rank) -> Result {
    logs::install();
    let stream = own_stream(rank)?;
    Ok(Comm::new(stream, &UniqueId::new()?, 0, 1)?.close()?)
}

/// Runs `scenario` if this rank is among the first that still live.
pub fn run_scenario(rank: &mut Rank, script: &str, scenario: fn(&mut Member) -> Result) -> Result {
    let stream = own_stream(rank)?;
    let size = match rank.mode() {
        Mode::Processes => TEAM.min(rank.size()),
        Mode::Threads => rank.size(),
    };
    await_slow_aborts();
    // A late rank's drop leaves its abort running, whose frees would deadlock threads that share a GPU.
    if gpu_count() > 0 && rank.mode() == Mode::Threads {
        await_aborts(DEADLINE);
    }
    logs::clear();
    let answers = rank.all_gather(vec![1]);
    let living = (0..rank.size()).filter(|&other| !answers[other].is_empty());
    let members: Vec<_> = living.take(size).collect();
    assert_eq!(members.len(), size, "the series needs more spares");
    let Some(team) = Team::of(rank, stream.clone(), members) else {
        return Ok(());
    };
    let mut seed = DefaultHasher::new();
    script.hash(&mut seed);
    let mut member = Member {
        team,
        input: stream.clone_htod(&Vec::from_iter(1..=elements()))?,
        output: stream.alloc_zeros(elements() as usize)?,
        seed,
    };
    let result = scenario(&mut member);
    if result.is_ok() {
        // A neighbour's kernel may write to the buffers until it has aborted too.
        member.barrier();
    }
    result
}

/// An abort ends with frees, which would wait for the next stuck kernel and block the driver meanwhile.
pub fn await_slow_aborts() {
    if cancels_slowly() {
        await_aborts(LONG_DEADLINE);
    }
}

fn await_aborts(limit: Duration) {
    let is_abort = |task: std::fs::DirEntry| {
        std::fs::read(task.path().join("comm")).is_ok_and(|name| name == b"nccl-abort\n")
    };
    let tasks = || std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let start = Instant::now();
    while tasks().any(is_abort) && start.elapsed() < limit {
        pause(50);
    }
}

/// One rank of a scenario, with the buffers of its all-reduce. The last rank causes the fault,
/// unless a scenario picks another.
pub struct Member<'r> {
    team: Team<'r>,
    pub input: CudaSlice<u32>,
    pub output: CudaSlice<u32>,
    seed: DefaultHasher,
}

impl<'r> std::ops::Deref for Member<'r> {
    type Target = Team<'r>;

    fn deref(&self) -> &Team<'r> {
        &self.team
    }
}

impl Member<'_> {
    /// The next number below `limit`, which is the same on every rank and in every run.
    pub fn random(&mut self, limit: u64) -> u64 {
        self.seed.write_u8(0);
        self.seed.finish() % limit
    }

    /// A communicator that has made no call yet, with [`LONG_DEADLINE`].
    pub fn join_unconnected(&self, builder: CommBuilder) -> Result<Comm> {
        self.new_comm(builder.timeout(LONG_DEADLINE))
    }

    /// A communicator that has done one [`step`](Self::step), with the short deadline.
    pub fn join_with(&mut self, builder: CommBuilder) -> Result<Comm> {
        let comm = self.join_unconnected(builder)?;
        self.step(&comm)?;
        self.shorten_deadline(&comm);
        Ok(comm)
    }

    pub fn join(&mut self) -> Result<Comm> {
        self.join_with(Comm::builder())
    }

    pub fn shorten_deadline(&self, comm: &Comm) {
        self.barrier();
        comm.set_timeout(DEADLINE);
    }

    /// Closes a healthy communicator, which on a busy GPU can be slow.
    pub fn close(&self, comm: Comm) -> Result {
        self.barrier();
        comm.set_timeout(LONG_DEADLINE);
        Ok(comm.close()?)
    }

    pub fn launch(&mut self, comm: &Comm) -> nccl::Result<()> {
        self.team.stream.memset_zeros(&mut self.output)?;
        if forced_path().is_none() {
            return comm.all_reduce(&self.input, &mut self.output, ReduceOp::Sum);
        }
        let paths = comm.all_reduce_paths();
        assert!(comm.size() == 1 || paths.why_not.is_none() || paths.is_reproducible);
        // Our kernels take only floats. As those, these numbers are subnormal, and add up alike.
        let len = self.input.len();
        // SAFETY: any four bytes are an f32, and a u32.
        let (input, mut output) = unsafe {
            let input = self.input.transmute::<f32>(len).unwrap();
            (input, self.output.transmute_mut::<f32>(len).unwrap())
        };
        comm.all_reduce(&input, &mut output, ReduceOp::Sum)
    }

    /// Panics unless the output is the sum of so many ranks' inputs.
    pub fn assert_sum_of(&self, ranks: usize) {
        let output = self.stream.clone_dtoh(&self.output).unwrap();
        let wrong = (1..).zip(output).find(|(n, sum)| *sum != n * ranks as u32);
        assert_eq!(wrong, None, "success with wrong data, as (input, output)");
    }

    /// One all-reduce, whose result must be right if its wait says so.
    pub fn step(&mut self, comm: &Comm) -> nccl::Result<()> {
        self.launch(comm)?;
        comm.synchronize()?;
        self.assert_sum_of(comm.size());
        Ok(())
    }

    /// A [`step`](Self::step), a ring exchange and a collective on the host.
    pub fn mixed_step(&mut self, comm: &Comm) -> nccl::Result<()> {
        self.step(comm)?;
        let (rank, size) = (comm.rank(), comm.size());
        let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
        comm.send_recv(&self.input, &mut self.output, to, from)?;
        comm.synchronize()?;
        self.assert_sum_of(1);
        assert_eq!(comm.all_reduce_scalar(7, ReduceOp::Sum)?, 7 * size as u64);
        Ok(())
    }

    pub fn measured(&self, figure: impl Display) {
        let text = format!("{}rank {} {figure}", note::MEASURED, self.rank());
        self.world.note(&text);
    }

    /// Reports how long ago `start` was, which must be within the bound.
    #[track_caller]
    pub fn in_time(&self, what: &str, start: Instant) {
        self.within(bound(!self.world.is_emulated()), what, start);
    }

    /// As [`in_time`](Self::in_time), for what waits until NCCL has cancelled a kernel.
    #[track_caller]
    pub fn cancelled_in_time(&self, what: &str, start: Instant) {
        match cancels_slowly() {
            true => self.within(SLOW_CANCEL_BOUND, what, start),
            false => self.in_time(what, start),
        }
    }

    #[track_caller]
    fn within(&self, bound: Duration, what: &str, start: Instant) {
        let took = start.elapsed();
        self.measured(format!("{what} after {took:.2?}"));
        assert!(took <= bound, "{what} only after {took:.2?}");
    }

    /// The error that a survivor must have, soon after the fault at `start`.
    #[track_caller]
    pub fn error_since<T>(&self, start: Instant, result: nccl::Result<T>) -> Error {
        let error = result.err().expect("a call that cannot succeed gave Ok");
        eprintln!("rank {} got: {error}", self.rank());
        self.in_time(kind(&error), start);
        error
    }

    /// The error that `call` must give soon.
    #[track_caller]
    pub fn fails<T>(&mut self, call: impl FnOnce(&mut Self) -> nccl::Result<T>) -> Error {
        let start = Instant::now();
        let result = call(self);
        self.error_since(start, result)
    }

    pub fn will_print(&self, text: &str) {
        self.world.note(&format!("{}{text}", note::PRINTS));
    }

    /// Kills this process after `delay`, whatever it is doing by then.
    pub fn die_in(&self, delay: Duration) {
        self.world.note(note::DIES);
        thread::spawn(move || {
            thread::sleep(delay);
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(libc::SIGKILL) };
        });
    }

    pub fn die(&self) -> ! {
        self.die_in(Duration::ZERO);
        park_forever()
    }
}

pub fn park_forever() -> ! {
    loop {
        thread::park();
    }
}

/// The first failure, which a call on a dead communicator repeats.
pub fn cause(error: &Error) -> &Error {
    match error {
        Error::Dead { cause: earlier, .. } => cause(earlier),
        _ => error,
    }
}

/// This rank's own, or that of one whose deadline passed first.
pub fn is_a_timeout(error: &Error) -> bool {
    match cause(error) {
        Error::Aborted { reason, .. } => reason.contains("timed out after"),
        other => matches!(other, Error::Timeout { .. }),
    }
}

fn kind(error: &Error) -> &'static str {
    match cause(error) {
        Error::Timeout { .. } => "Err(Timeout)",
        Error::Nccl { .. } => "Err(Nccl)",
        Error::Aborted { .. } => "Err(Aborted)",
        Error::Revoked { .. } => "Err(Revoked)",
        Error::Mismatch { .. } => "Err(Mismatch)",
        _ => panic!("no fault explains this error: {error}"),
    }
}
