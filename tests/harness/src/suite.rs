//! Registers tests, and turns them into libtest's trials.

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use nccl_emulator::has_gpu;

use crate::rank::{self, Bodies};
use crate::shared_world::{self, CaseRun};
use crate::skip::{gpu_is_required, not_run, trial_result};
use crate::{Layout, NO_GPU, Options, Rank, Result, machine, skip, variable, wire};

const NOT_CHOSEN: &str = "none of its layouts was chosen";

/// The tests of one executable.
#[derive(Default)]
pub struct Suite {
    bodies: Bodies,
    tests: Vec<Test>,
    jobs: usize,
}

#[derive(Clone)]
enum Kind {
    Plain(Arc<dyn Fn() -> Result + Send + Sync>),
    Case,
    Fault(Arc<dyn Fn(Layout) -> Result + Send + Sync>),
}

struct Test {
    name: String,
    kind: Kind,
    options: Options,
}

impl Test {
    fn name_on(&self, layout: Option<&Layout>) -> String {
        layout.map_or_else(
            || self.name.clone(),
            |layout| format!("{layout}::{}", self.name),
        )
    }

    fn trial(
        &self,
        layout: Option<&Layout>,
        body: impl FnOnce() -> Result + Send + 'static,
    ) -> Trial {
        let (name, lacks_gpu) = (self.name_on(layout), self.options.lacks_gpu());
        Trial::ignorable_test(name.clone(), move || {
            trial_result(&name, if lacks_gpu { skip(NO_GPU) } else { body() })
        })
    }
}

impl Suite {
    /// A suite with no tests.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many fault tests run at once, unless the user says.
    pub fn jobs(&mut self, jobs: usize) {
        self.jobs = jobs;
    }

    /// Adds a test that runs once, in the parent. The harness does not install the emulator there.
    pub fn test(
        &mut self,
        name: impl Into<String>,
        body: impl Fn() -> Result + Send + Sync + 'static,
    ) -> &mut Options {
        self.add(name.into(), Kind::Plain(Arc::new(body)))
    }

    /// Adds a case, which runs on every rank of each layout's shared world.
    pub fn case(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(&mut Rank) -> Result + Send + Sync + 'static,
    ) -> &mut Options {
        let name = name.into();
        self.script(name.clone(), body);
        self.add(name, Kind::Case)
    }

    /// Adds code for ranks that is no test in itself, for [`World::start_case`](crate::World::start_case).
    ///
    /// # Panics
    /// If a case or script already has the name.
    pub fn script(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(&mut Rank) -> Result + Send + Sync + 'static,
    ) {
        let name = name.into();
        assert!(
            self.bodies.insert(name.clone(), Box::new(body)).is_none(),
            "{name} is registered twice"
        );
    }

    /// Adds a test that runs in the parent, once for each layout, and starts its own
    /// [`World`](crate::World). These come last, and may run several at once.
    pub fn fault(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(Layout) -> Result + Send + Sync + 'static,
    ) -> &mut Options {
        self.add(name.into(), Kind::Fault(Arc::new(body)))
    }

    fn add(&mut self, name: String, kind: Kind) -> &mut Options {
        let (index, options) = (self.tests.len(), Options::new());
        self.tests.push(Test {
            name,
            kind,
            options,
        });
        &mut self.tests[index].options
    }

    /// Runs the tests, or in a child process its ranks. Return the result from `main`.
    #[must_use]
    pub fn run(self) -> ExitCode {
        let result = match variable(wire::ASSIGNMENT_VARIABLE) {
            Some(assignment) => {
                rank::serve_all(&assignment, &self.bodies).map(|()| ExitCode::SUCCESS)
            }
            None => self.run_tests(Arguments::from_args()),
        };
        result.unwrap_or_else(|error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        })
    }

    fn run_tests(&self, mut arguments: Arguments) -> Result<ExitCode> {
        if gpu_is_required() && !has_gpu() {
            return Err("NCCL_TEST_REQUIRE_GPU is set, but there is no GPU".into());
        }
        let jobs = match variable("NCCL_TEST_JOBS") {
            Some(text) => text
                .parse()
                .map_err(|_| format!("NCCL_TEST_JOBS is {text:?}, not a number"))?,
            None => arguments.test_threads.unwrap_or(self.jobs),
        };
        if !has_gpu() && !arguments.list {
            eprintln!("nccl-emulator: no GPU found; ranks will run on the emulator");
        }
        let (mut serial, mut faults) = self.trials(&arguments)?;
        if jobs <= 1 {
            serial.append(&mut faults);
        }
        arguments.test_threads = Some(1);
        let mut failed = libtest_mimic::run(&arguments, serial).has_failed();
        if !faults.is_empty() {
            arguments.test_threads = Some(jobs);
            failed |= libtest_mimic::run(&arguments, faults).has_failed();
        }
        Ok(if failed {
            ExitCode::from(101)
        } else {
            ExitCode::SUCCESS
        })
    }

    /// The trials that run one at a time, and the fault tests.
    fn trials(&self, arguments: &Arguments) -> Result<(Vec<Trial>, Vec<Trial>)> {
        let asked_for = machine::layouts_asked_for()?;
        let chosen = asked_for.clone().unwrap_or_else(machine::default_layouts);
        let (mut serial, mut cases, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for test in &self.tests {
            let declared = |layout: Option<&Layout>, reason| {
                not_run(test.name_on(layout), reason, arguments.list)
            };
            if let Kind::Plain(body) = test.kind.clone() {
                serial.push(match test.options.why_not(None) {
                    Some(reason) => declared(None, reason),
                    None => test.trial(None, move || body()),
                });
                continue;
            }
            let places = test.options.places(&chosen, asked_for.is_some());
            if places.is_empty() {
                let reason = test.options.why_not(None);
                serial.push(declared(None, reason.unwrap_or(NOT_CHOSEN.into())));
            }
            for (layout, reason) in places {
                match (reason, test.kind.clone()) {
                    (Some(reason), _) => serial.push(declared(Some(&layout), reason)),
                    (None, Kind::Fault(body)) => {
                        faults.push(test.trial(Some(&layout.clone()), move || body(layout)));
                    }
                    (None, _) => cases.push((layout, test)),
                }
            }
        }
        cases.sort_by(|(left, _), (right, _)| left.cmp(right));
        for world in cases.chunk_by(|(left, _), (right, _)| left == right) {
            let last = world.iter().rposition(|(layout, test)| {
                !test.options.lacks_gpu()
                    && !arguments.is_filtered_out(&test.trial(Some(layout), || Ok(())))
            });
            for (index, (layout, test)) in world.iter().enumerate() {
                let run = CaseRun {
                    layout: layout.clone(),
                    timeout: test.options.timeout,
                    is_last: last == Some(index),
                    shows_output: arguments.nocapture,
                };
                let name = test.name.clone();
                serial.push(test.trial(Some(layout), move || shared_world::run(&name, run)));
            }
        }
        Ok((serial, faults))
    }
}
