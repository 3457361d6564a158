//! Starts the threads, and takes each through the plan.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use nccl::Comm;

use crate::arena::Memory;
use crate::case::{Case, Place, Variant};
use crate::crew::Crew;
use crate::machine::Machine;
use crate::options::{Options, name};
use crate::placement::Placement;
use crate::plan::Plan;
use crate::report::{Outputs, Report, Row, Setting};
use crate::sizes::{self, Sizes, Step};
use crate::timing::{Bench, on_a_thread_each};
use crate::{Result, complain};

/// Runs the sweep, and returns the number of wrong elements in all processes.
pub fn run_all(
    options: &Options,
    placement: &Placement,
    mut outputs: Option<Outputs>,
) -> Result<u64> {
    let (comms, link) = placement.connect()?;
    let crew = Crew::new(placement.threads, link);
    let threads = comms.chunks(placement.gpus_per_thread).enumerate();
    let threads = threads.map(|(thread, own)| (thread, own, outputs.take()));
    let wrong = on_a_thread_each(threads, |(thread, own, outputs)| {
        let mut worker = Worker {
            bench: Bench::new(options, &crew, thread, own, placement.sharers() > 1),
            crew: &crew,
            thread,
            wrong: 0,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let machine = Machine::survey(&crew, thread, own)?;
            let plan = Plan::new(options, &machine)?;
            worker.sweep(
                Setting {
                    options,
                    placement,
                    machine: &machine,
                    plan: &plan,
                },
                outputs,
            )
        }));
        match outcome.unwrap_or_else(|_| Err("the sweep panicked".into())) {
            Ok(()) => Ok(worker.wrong),
            Err(error) => give_up(&*error, &comms),
        }
    })?;
    drop(crew);
    on_a_thread_each(comms, |comm| Ok(comm.close()?))?;
    Ok(wrong[0])
}

/// Ends the process from a thread whose peers are waiting for it.
fn give_up(error: &(dyn std::error::Error + 'static), comms: &[Comm]) -> ! {
    // Never released: the errors that follow from this one are noise.
    static FIRST: Mutex<()> = Mutex::new(());
    let _first = FIRST.lock();
    let status = complain(error);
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
    crew: &'a Crew,
    thread: usize,
    wrong: u64,
}

impl Worker<'_> {
    /// Only the job's first thread has `outputs`.
    fn sweep(&mut self, setting: Setting<'_>, outputs: Option<Outputs>) -> Result {
        let mut report = Report::start(setting, outputs)?;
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
                report.open_table(*collective, memory)?;
                for &variant in variants {
                    self.walk_sizes(setting, variant, memory, &mut report)?;
                }
                report.close_table()?;
            }
        }
        report.finish()?;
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
            sizes, patience, ..
        } = *setting.plan;
        let case = |size| Case::new(variant, setting.machine.ranks(), size);
        let doubling = Sizes {
            step: Step::Factor(2),
            ..sizes
        };
        for size in doubling.iter() {
            self.bench.warm_up(&case(size))?;
        }
        let start = Instant::now();
        let mut sizes = sizes.iter().peekable();
        while let Some(size) = sizes.next() {
            let (case, row_start) = (case(size), Instant::now());
            let out_of_place = self.bench.measure(&case, Place::OutOfPlace)?;
            let in_place = (variant.collective.works_in_place())
                .then(|| self.bench.measure(&case, Place::InPlace))
                .transpose()?;
            let row = Row {
                case,
                memory,
                out_of_place,
                in_place,
            };
            self.wrong += row.wrong();
            report.add(row)?;

            // The next size may take twice as long as this one.
            let forecast = (start.elapsed() + 2 * row_start.elapsed()).as_secs_f64();
            // The clock is read once for all, and the next size is timed with no thread printing.
            let forecast = self.crew.gather_numbers(self.thread, forecast)?[0];
            if patience.is_some_and(|limit| forecast > limit.as_secs_f64())
                && sizes.peek().is_some()
            {
                let size = sizes::display(size);
                return report.stop_early(
                    &format!("Stopping at {size} to save time. Give -e to go further"),
                    sizes.count(),
                );
            }
        }
        Ok(())
    }
}
