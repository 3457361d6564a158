//! A program, which every rank draws alike from a seed, and the ways to make one simpler.

use std::fmt;

use nccl::{DataType, ReduceOp};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::settings::LOW_LATENCY_SEEDS;
use super::step::{BufferKind, Form, Operator, SMALL_MESSAGE_BYTES, Step, any_step};

/// One call of a method, or a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub steps: Vec<Step>,
    pub is_group: bool,
    /// All such launches of a program form one graph, which is replayed in place of the first.
    pub is_recorded: bool,
}

impl Launch {
    pub fn direct(step: Step) -> Self {
        Self {
            is_group: false,
            ..Self::group(vec![step])
        }
    }

    pub fn group(steps: Vec<Step>) -> Self {
        Self {
            steps,
            is_group: true,
            is_recorded: false,
        }
    }

    fn recorded(mut self) -> Self {
        // A barrier makes the host wait, so it cannot be recorded.
        self.steps.retain(|step| step.form != Form::Barrier);
        self.is_recorded = !self.steps.is_empty();
        self.is_group |= self.steps.is_empty();
        self
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub launches: Vec<Launch>,
    /// Its graph is not the library's. It captures a stream itself, as a framework does.
    pub captures: bool,
}

pub fn draw<S: Strategy>(strategy: S, seed: u64) -> S::Value {
    let rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let mut runner = TestRunner::new_with_rng(Config::default(), rng);
    let tree = strategy.new_tree(&mut runner);
    tree.expect("nothing is filtered out").current()
}

impl Program {
    pub fn new(launches: Vec<Launch>) -> Self {
        Self {
            launches,
            captures: false,
        }
    }

    pub fn of_seed(seed: u64, ranks: usize) -> Self {
        // The emulator's rules need no more, and its arithmetic is slow.
        let most_bytes = match nccl_emulator::has_gpu() {
            true => 16 << 20,
            false => 2 * SMALL_MESSAGE_BYTES * ranks,
        };
        let favour_sums =
            move |step: Step| match seed >= LOW_LATENCY_SEEDS && step.salt.is_multiple_of(2) {
                true => step.into_sum_of_floats(),
                false => step,
            };
        let step = || any_step(ranks, most_bytes).prop_map(favour_sums);
        let launch = prop_oneof![
            2 => step().prop_map(Launch::direct),
            1 => prop::collection::vec(step(), 0..6).prop_map(Launch::group),
        ];
        let launches = prop::collection::vec((launch, prop::bool::weighted(0.7)), 1..6);
        let graph = (prop::bool::weighted(0.5), any::<bool>());
        let (launches, (has_graph, captures)) = draw((launches, graph), seed);
        let finish = |(launch, is_chosen): (Launch, bool)| match has_graph && is_chosen {
            true => launch.recorded(),
            false => launch,
        };
        Self {
            launches: launches.into_iter().map(finish).collect(),
            captures: has_graph && captures,
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.launches.iter().flat_map(|launch| &launch.steps)
    }

    /// Programs with less in them, the shortest first, since each that fails costs a new world.
    pub fn simpler(&self) -> Vec<Self> {
        let mut all = Vec::new();
        let of_one = |launch: Launch| Self {
            captures: self.captures && launch.is_recorded,
            launches: vec![launch],
        };
        for launch in &self.launches {
            for &step in &launch.steps {
                let mut alone = Launch::direct(step);
                all.push(of_one(alone.clone()));
                alone.is_recorded = launch.is_recorded;
                all.push(of_one(alone));
            }
        }
        all.extend(self.launches.iter().cloned().map(of_one));
        all.push(Self::new(self.launches.clone()));
        let mut edit = |change: &dyn Fn(&mut Vec<Launch>)| {
            all.push(self.clone());
            change(&mut all.last_mut().expect("it was just pushed").launches);
        };
        for (at, launch) in self.launches.iter().enumerate() {
            edit(&|launches| _ = launches.remove(at));
            edit(&|launches| launches[at].is_recorded = false);
            for index in (0..launch.steps.len()).filter(|_| launch.is_group) {
                edit(&|launches| _ = launches[at].steps.remove(index));
            }
        }
        for (at, launch) in self.launches.iter().enumerate() {
            for (index, &step) in launch.steps.iter().enumerate() {
                for simpler in simpler_steps(step) {
                    edit(&|launches| launches[at].steps[index] = simpler);
                }
            }
        }
        let mut distinct = Vec::new();
        for program in all {
            if program != *self && !program.launches.is_empty() && !distinct.contains(&program) {
                distinct.push(program);
            }
        }
        distinct
    }
}

fn simpler_steps(step: Step) -> Vec<Step> {
    let edits: [fn(&mut Step); 11] = [
        |step| step.count = step.count.min(1),
        |step| step.count = (step.count).min(SMALL_MESSAGE_BYTES / step.data_type.size() + 1),
        |step| (step.kinds[0], step.odd_kinds[0]) = (BufferKind::Slice, BufferKind::Slice),
        |step| (step.kinds[1], step.odd_kinds[1]) = (BufferKind::Slice, BufferKind::Slice),
        |step| step.odd_kinds = step.kinds,
        |step| step.offsets = [0; 2],
        |step| step.on_side_stream = false,
        |step| step.operator = Operator::Plain(ReduceOp::Sum),
        |step| {
            step.count *= step.data_type.size();
            step.data_type = DataType::U8;
        },
        |step| step.root = 0,
        |step| step.count /= 2,
    ];
    let apply = |edit: fn(&mut Step)| {
        let mut simpler = step;
        edit(&mut simpler);
        simpler
    };
    edits.map(apply).into()
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, launch) in self.launches.iter().enumerate() {
            let how = if launch.is_group { "a group" } else { "a call" };
            let place = match (launch.is_recorded, self.captures) {
                (false, _) => "",
                (true, false) => " in the graph",
                (true, true) => " in the program's own capture",
            };
            writeln!(f, "  launch {index}, {how}{place}")?;
            (launch.steps.iter()).try_for_each(|step| writeln!(f, "    {step:?}"))?;
        }
        Ok(())
    }
}
