//! Starts the threads, and takes each through the plan.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nccl::{AllReducePath, Comm};

use crate::barrier::ThreadBarrier;
use crate::buffers::Memory;
use crate::case::{Case, Place, Variant};
use crate::job::Job;
use crate::machine::Machine;
use crate::options::{Options, name};
use crate::placement::Placement;
use crate::plan::{self, Plan};
use crate::report::{Outputs, Report, Row, Setting};
use crate::sizes::{self, Sizes, Step};
use crate::timing::{Bench, on_a_thread_each};
use crate::{Result, print_error};

/// Runs the sweep, and returns the number of wrong elements in all processes.
pub fn run_all(
    options: &Options,
    placement: &Placement,
    mut outputs: Option<Outputs>,
) -> Result<u64> {
    let builder = match options.low_latency {
        true => Comm::builder().force_path(AllReducePath::Nccl),
        false => Comm::builder(),
    };
    let (job, mut comms) = Job::start(placement, &builder)?;
    options.root.check(job.groups.ranks_in_smallest())?;
    let ranks = comms.len();
    if options.low_latency {
        let builder = Comm::builder().low_latency(true);
        comms.extend(job.connect(&builder, &placement.new_streams()?)?);
    }
    let all_comms = || comms.iter().chain(&job.process_comm);
    if let Some(timeout) = options.timeout {
        // Only now, since starting takes longer than any operation.
        all_comms().for_each(|comm| comm.set_timeout(timeout));
    }
    let barrier = ThreadBarrier::new(placement.threads, job.process_comm.as_ref());
    let mut low_latency = comms[ranks..].chunks(placement.gpus_per_thread);
    let threads = comms[..ranks].chunks(placement.gpus_per_thread).enumerate();
    let threads = threads.map(|(thread, own)| (thread, own, low_latency.next(), outputs.take()));
    let wrong = on_a_thread_each(threads, |(thread, own, low_latency, outputs)| {
        let bench = |comms| Bench::new(options, &barrier, thread, comms, placement.sharers() > 1);
        let mut worker = Worker {
            bench: bench(own),
            barrier: &barrier,
            thread,
            wrong: 0,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            // Connections between pairs take gigabytes, which must be gone before the rest is divided.
            worker
                .bench
                .connect(&plan::between_pairs(options, &job.groups))?;
            let machine = Machine::gather(&barrier, thread, own, &job.groups)?;
            let plan = Plan::new(options, &machine)?;
            worker.sweep(
                Setting {
                    options,
                    placement,
                    machine: &machine,
                    plan: &plan,
                },
                low_latency.map(bench),
                outputs,
            )
        }));
        match outcome.unwrap_or_else(|_| Err("the sweep panicked".into())) {
            Ok(()) => Ok(worker.wrong),
            Err(error) => abort_and_exit(&*error, all_comms()),
        }
    })?;
    drop(job);
    on_a_thread_each(comms, |comm| Ok(comm.close()?))?;
    Ok(wrong[0])
}

/// Ends the process from a thread whose peers are waiting for it.
fn abort_and_exit<'a>(
    error: &(dyn std::error::Error + 'static),
    comms: impl Iterator<Item = &'a Comm>,
) -> ! {
    // Never released: the errors that follow from this one are noise.
    static FIRST: Mutex<()> = Mutex::new(());
    let _first = FIRST.lock();
    let status = print_error(error);
    // This tells the other processes.
    let _ = on_a_thread_each(comms, |comm| {
        comm.abort_handle().abort();
        Ok(())
    });
    // SAFETY: it has no preconditions. Unlike `exit`, it does not unload CUDA under live threads.
    unsafe { libc::_exit(status.into()) }
}

struct Worker<'a> {
    bench: Bench<'a>,
    barrier: &'a ThreadBarrier<'a>,
    thread: usize,
    wrong: u64,
}

impl<'a> Worker<'a> {
    /// Only the job's first thread has `outputs`.
    fn sweep(
        &mut self,
        setting: Setting<'_>,
        low_latency: Option<Bench<'a>>,
        outputs: Option<Outputs>,
    ) -> Result {
        let mut report = Report::start(setting, outputs)?;
        self.walk_memories(setting, &mut report)?;
        if let Some(bench) = low_latency {
            self.bench = bench;
            report.begin_low_latency(self.bench.paths())?;
            self.walk_memories(setting, &mut report)?;
        }
        report.finish()
    }

    fn walk_memories(&mut self, setting: Setting<'_>, report: &mut Report<'_>) -> Result {
        let mut measured = Vec::new();
        for &asked in &setting.options.memories.values {
            let memory = self.bench.allocate(setting.plan.capacity, asked)?;
            if memory != asked {
                let (asked, given) = (name(asked), name(memory));
                report.note(&format!(
                    "Asked for {asked} memory, but this NCCL gave {given} memory"
                ))?;
            }
            if measured.contains(&memory) {
                continue;
            }
            measured.push(memory);
            for (collective, variants) in &setting.plan.tables {
                if report.is_low_latency && !collective.has_own_kernels() {
                    continue;
                }
                report.open_table(*collective, memory)?;
                for &variant in variants {
                    let ranks = self.bench.ranks();
                    self.warm_up(setting.plan, |size| Case::new(variant, ranks, size))?;
                    let cycles = setting.options.cycles;
                    for _ in (0..).take_while(|&done| cycles == 0 || done < cycles) {
                        self.walk_sizes(setting, variant, memory, report)?;
                    }
                }
                report.close_table(*collective)?;
            }
        }
        self.bench.release()
    }

    fn walk_sizes(
        &mut self,
        setting: Setting<'_>,
        variant: Variant,
        memory: Memory,
        report: &mut Report<'_>,
    ) -> Result {
        let Plan {
            sizes, time_limit, ..
        } = *setting.plan;
        let ranks = self.bench.ranks();
        let case = |size| Case::new(variant, ranks, size);
        let start = Instant::now();
        let mut sizes = sizes.iter().peekable();
        while let Some(size) = sizes.next() {
            let (case, row_start) = (case(size), Instant::now());
            let out_of_place = self.bench.measure(&case, Place::OutOfPlace)?;
            let in_place = self.bench.measure(&case, Place::InPlace)?;
            let row = Row {
                case,
                memory,
                is_low_latency: report.is_low_latency,
                path: case.path(match memory {
                    Memory::Window => self.bench.paths().in_windows(),
                    _ => self.bench.paths(),
                }),
                out_of_place,
                in_place,
            };
            self.wrong += row.wrong();
            report.add(row)?;

            // The next size may take twice as long as this one.
            let forecast = start.elapsed() + 2 * row_start.elapsed();
            if self.exceeds(forecast, time_limit)? && sizes.peek().is_some() {
                let size = sizes::display(size);
                return report.stop_early(
                    &format!("Stopping at {size} to save time. Give -e to go further"),
                    sizes.count(),
                );
            }
        }
        Ok(())
    }

    fn warm_up(&self, plan: &Plan, case: impl Fn(usize) -> Case) -> Result {
        let doubling = Sizes {
            step: Step::Factor(2),
            ..plan.sizes
        };
        for size in doubling.iter() {
            let start = Instant::now();
            self.bench.warm_up(&case(size))?;
            // The time limit would end the table before this size. Small ones are slow only to connect.
            if size >= 1 << 20 && self.exceeds(16 * start.elapsed(), plan.time_limit)? {
                break;
            }
        }
        Ok(())
    }

    /// Goes by rank 0's `time`, so that all ranks decide alike.
    fn exceeds(&self, time: Duration, limit: Option<Duration>) -> Result<bool> {
        let Some(limit) = limit else {
            return Ok(false);
        };
        Ok(self
            .barrier
            .gather_numbers(self.thread, time.as_secs_f64())?[0]
            > limit.as_secs_f64())
    }
}
