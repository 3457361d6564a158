//! One thread's part in timing and checking a case.
//!
//! A thread that allocates, frees or copies may wait for its whole GPU, and so for a peer's kernel
//! that is waiting for it. All such work lies between two barriers, while no collective runs.

use std::ops::Range;
use std::time::{Duration, Instant};

use nccl::cudarc::driver::CudaGraph;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{AllReducePaths, Comm};

use crate::barrier::ThreadBarrier;
use crate::buffers::{BufferPair, Memory};
use crate::case::{Case, PART_UNIT, Place, Variant};
use crate::launch::launch;
use crate::options::{Blocking, Options, name};
use crate::pattern::Pattern;
use crate::{Result, refuse};

#[derive(Clone, Copy)]
pub struct Measurement {
    pub seconds: f64,
    /// The part of that in which the host launched.
    pub cpu_seconds: f64,
    /// Over all ranks, unless nothing was checked.
    pub wrong: Option<u64>,
}

pub struct Bench<'a> {
    options: &'a Options,
    barrier: &'a ThreadBarrier<'a>,
    thread: usize,
    /// NCCL frees a destroyed graph's memory in a later call, which may wait for the whole GPU.
    keeps_graphs: bool,
    graphs: Vec<CudaGraph>,
    buffers: Vec<BufferPair>,
    comms: Vec<Comm>,
    checked_runs: u64,
}

impl<'a> Bench<'a> {
    pub fn new(
        options: &'a Options,
        barrier: &'a ThreadBarrier<'a>,
        thread: usize,
        comms: &[Comm],
        shares_gpu: bool,
    ) -> Self {
        let handle = |comm: &Comm| match options.replays {
            0 => comm.on(comm.stream()),
            // SAFETY: the graphs are dropped before the buffers and the communicators. All ranks
            // replay alike, each on the one stream that uses its buffers, and stop at any error.
            _ => unsafe { comm.allow_capture() },
        };
        Self {
            options,
            barrier,
            thread,
            keeps_graphs: shares_gpu,
            graphs: Vec::new(),
            buffers: Vec::new(),
            // All ranks use one kind of memory, so messages need no staging.
            comms: comms.iter().map(|comm| handle(comm).zero_copy()).collect(),
            checked_runs: 0,
        }
    }

    pub fn paths(&self) -> &AllReducePaths {
        self.comms[0].all_reduce_paths()
    }

    /// The size of this thread's group.
    pub fn ranks(&self) -> usize {
        self.comms[0].size()
    }

    /// Runs each of `variants` once with the least data, so that NCCL connects their ranks.
    pub fn connect(&mut self, variants: &[Variant]) -> Result {
        if variants.is_empty() {
            return Ok(());
        }
        let bytes = PART_UNIT * self.ranks();
        self.allocate(bytes, Memory::Plain)?;
        for &variant in variants {
            self.launch(
                &Case::new(variant, self.ranks(), bytes),
                Place::OutOfPlace,
                0..1,
            )?;
            self.wait()?;
        }
        self.release()
    }

    /// Replaces the buffers, and tells which memory NCCL gave.
    pub fn allocate(&mut self, capacity: usize, memory: Memory) -> Result<Memory> {
        self.release()?;
        let allocate = || -> Result<_> {
            let buffers =
                on_a_thread_each(&self.comms, |comm| Ok(comm.alloc(capacity, memory.kind())?))?;
            self.wait()?;
            self.barrier.wait_all(self.thread)?;
            Ok(buffers)
        };
        let buffers = self.comms.iter().zip(allocate()?).zip(allocate()?);
        self.buffers = buffers
            .map(|((comm, send), receive)| BufferPair::new(comm, send, receive))
            .collect();
        let given = self.buffers[0].memory();
        // Groups that went on with different tables would wait for each other for ever.
        let all = self.barrier.gather(self.thread, name(given).into())?;
        if all.iter().any(|other| *other != all[0]) {
            let asked = name(memory);
            return refuse(format!(
                "NCCL gave only some ranks {asked} memory. Choose another -R"
            ));
        }
        Ok(given)
    }

    pub fn release(&mut self) -> Result {
        self.wait()?;
        self.barrier.wait_all(self.thread)?;
        self.graphs.clear();
        on_a_thread_each(self.buffers.drain(..), |pair| {
            drop(pair);
            Ok(())
        })?;
        self.barrier.wait_local();
        Ok(())
    }

    pub fn warm_up(&self, case: &Case) -> Result {
        for turn in 0..self.options.warmup_iters {
            self.launch(case, Place::OutOfPlace, turn..turn + 1)?;
        }
        self.wait()
    }

    pub fn measure(&mut self, case: &Case, place: Place) -> Result<Measurement> {
        let Options {
            iters,
            agg_iters,
            replays,
            checks,
            average,
            ..
        } = *self.options;
        self.launch(case, place, 0..1)?;
        self.wait()?;
        self.barrier.wait_all(self.thread)?;
        let [launched, finished] = self.time(|bench| bench.iterate(case, place), replays)?;
        let combined = |elapsed: Duration| -> Result<f64> {
            let each = elapsed.as_secs_f64() / (iters * agg_iters) as f64 / replays.max(1) as f64;
            Ok(average.of(&self.barrier.gather_numbers(self.thread, each)?))
        };
        let (cpu_seconds, seconds) = (combined(launched)?, combined(finished)?);

        let mut wrong = None;
        for _ in 0..checks {
            *wrong.get_or_insert(0) += self.check(case, place)?;
        }
        if let Some(wrong) = &mut wrong {
            let all = self.barrier.gather_numbers(self.thread, *wrong as f64)?;
            *wrong = all.iter().sum::<f64>() as u64;
        }
        Ok(Measurement {
            seconds,
            cpu_seconds,
            wrong,
        })
    }

    /// Launches the timed iterations, and tells how much of that is not to count.
    fn iterate(&self, case: &Case, place: Place) -> Result<Duration> {
        let Options {
            iters,
            agg_iters,
            blocking,
            ..
        } = *self.options;
        let mut untimed = Duration::ZERO;
        for iteration in 0..iters {
            self.launch(
                case,
                place,
                iteration * agg_iters..(iteration + 1) * agg_iters,
            )?;
            if blocking != Blocking::Never {
                self.wait()?;
            }
            if matches!(
                blocking,
                Blocking::WithBarrier | Blocking::WithUntimedBarrier
            ) {
                let start = Instant::now();
                self.barrier.wait_all(self.thread)?;
                if blocking == Blocking::WithUntimedBarrier {
                    untimed += start.elapsed();
                }
            }
        }
        Ok(untimed)
    }

    /// How long the launches of `work` take to return and to finish, or else `replays` of a graph
    /// of them.
    fn time(
        &mut self,
        work: impl Fn(&Self) -> Result<Duration>,
        replays: usize,
    ) -> Result<[Duration; 2]> {
        if replays == 0 {
            let start = Instant::now();
            let untimed = work(self)?;
            let launched = start.elapsed();
            self.wait()?;
            return Ok([launched - untimed, start.elapsed() - untimed]);
        }
        for comm in &self.comms {
            // Other threads go on calling CUDA, which the global mode would forbid.
            comm.stream()
                .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        }
        work(self)?;
        let first = self.graphs.len();
        for comm in &self.comms {
            let graph = comm.stream().end_capture(CUgraphInstantiate_flags(0))?;
            self.graphs.push(graph.ok_or("the capture gave no graph")?);
        }
        let graphs = &self.graphs[first..];
        graphs.iter().try_for_each(CudaGraph::upload)?;
        self.wait()?;
        self.barrier.wait_all(self.thread)?;

        let start = Instant::now();
        for _ in 0..replays {
            graphs.iter().try_for_each(CudaGraph::launch)?;
        }
        let launched = start.elapsed();
        self.wait()?;
        let finished = start.elapsed();
        if !self.keeps_graphs {
            self.graphs.clear();
        }
        Ok([launched, finished])
    }

    /// Runs the case once on known data, and counts the wrong elements of this thread's ranks.
    fn check(&mut self, &case: &Case, place: Place) -> Result<u64> {
        self.checked_runs += 1;
        let pattern = Pattern {
            case,
            place,
            seed: self.checked_runs,
        };
        let outputs: Vec<_> = self
            .comms
            .iter()
            .map(|comm| pattern.output(comm.rank()))
            .collect();
        for (pair, output) in self.buffers.iter_mut().zip(&outputs) {
            pair.prepare(&pattern, output)?;
        }
        self.barrier.wait_local();
        let once = |bench: &Self| bench.launch(&case, place, 0..1).map(|()| Duration::ZERO);
        self.time(once, self.options.replays.min(1))?;
        self.barrier.wait_local();
        let mut wrong = 0;
        for (pair, output) in self.buffers.iter_mut().zip(&outputs) {
            if self.options.corrupt {
                pair.corrupt(output)?;
            }
            wrong += pair.count_wrong(output)?;
        }
        Ok(wrong)
    }

    fn launch(&self, case: &Case, place: Place, turns: Range<usize>) -> Result {
        // SAFETY: each pair of buffers is used only on its communicator's stream. `release` waits
        // before it drops them, and after an error the process ends without dropping them.
        Ok(unsafe { launch(&self.comms, &self.buffers, case, place, turns) }?)
    }

    fn wait(&self) -> Result {
        Ok(self.comms.iter().try_for_each(Comm::synchronize)?)
    }
}

/// For calls that block until every rank has made them.
pub fn on_a_thread_each<T: Send, R: Send>(
    ranks: impl IntoIterator<Item = T>,
    call: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    std::thread::scope(|scope| {
        let spawn = |rank| scope.spawn(|| call(rank));
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|_| Err("a thread panicked".into())))
            .collect()
    })
}
