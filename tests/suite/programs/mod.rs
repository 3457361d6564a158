//! Programs of operations, compared with a host reference. `search` runs the random ones.

mod arenas;
mod calls;
mod execute;
mod foreign;
mod layout;
mod numbers;
mod program;
mod reference;
mod search;
mod settings;
mod step;
mod worker;

use nccl::{Comm, DataType, ReduceOp};
use nccl_harness::fixture::Fixture;
use nccl_harness::{Result, Suite};

use crate::cases::case;
use execute::Executor;
use program::{Launch, Program, draw};
pub use search::random_programs;
use step::{BufferKind, FORMS, Form, OPERATORS, Operator, Step, TYPES, any_step};

pub fn register(suite: &mut Suite) {
    case(suite, every_operation);
    case(suite, every_type_and_operator);
    case(suite, every_operation_when_empty);
    case(suite, large_buffers);
    case(suite, averages_in_a_window).needs_peers();
    search::register(suite);
}

/// A random step of this form, of a few elements.
fn small_step(fixture: &Fixture, form: Form, seed: usize) -> Step {
    let step = Step {
        form,
        count: 3 + 2 * (seed % 16),
        ..draw(any_step(fixture.size(), 0), seed as u64).on_slices()
    };
    step.supported(fixture.size())
}

fn each_form(fixture: &Fixture, first_seed: usize) -> impl Iterator<Item = Step> {
    (FORMS.iter().zip(first_seed..)).map(|(&form, seed)| small_step(fixture, form, seed))
}

pub fn every_operation(fixture: &Fixture) -> Result {
    every_operation_on(fixture, &fixture.comm)
}

/// Each operation directly, then all in one group.
pub fn every_operation_on(fixture: &Fixture, comm: &Comm) -> Result {
    let mut program: Vec<_> = each_form(fixture, 0).map(Launch::direct).collect();
    program.push(Launch::group(each_form(fixture, 100).collect()));
    run(fixture, comm, program)
}

pub fn every_type_and_operator(fixture: &Fixture) -> Result {
    let reductions: Vec<_> = FORMS.iter().filter(|form| form.reduces()).collect();
    for (row, &data_type) in TYPES.iter().enumerate() {
        let reduce = |(&operator, seed): (_, usize)| Step {
            data_type,
            operator,
            ..small_step(fixture, *reductions[seed % reductions.len()], seed)
        };
        let moved = Step {
            data_type,
            ..small_step(fixture, Form::AllGather, row)
        };
        let steps = OPERATORS.iter().zip(row * OPERATORS.len()..).map(reduce);
        let steps = steps
            .chain([moved])
            .filter(|step| step.is_supported(fixture.size()))
            .collect();
        run(fixture, &fixture.comm, vec![Launch::group(steps)])?;
    }
    Ok(())
}

pub fn averages_in_a_window(fixture: &Fixture) -> Result {
    let kinds = [BufferKind::Window; 2];
    let average = |(&data_type, seed)| Step {
        data_type,
        operator: Operator::Plain(ReduceOp::Avg),
        kinds,
        odd_kinds: kinds,
        ..small_step(fixture, Form::AllReduce, seed)
    };
    let steps = TYPES.iter().zip(400..).map(average);
    let steps = steps.filter(|step| step.is_supported(fixture.size()));
    run(fixture, &fixture.comm, steps.map(Launch::direct).collect())
}

fn every_operation_when_empty(fixture: &Fixture) -> Result {
    let empty = || each_form(fixture, 200).map(|step| Step { count: 0, ..step });
    let mut program: Vec<_> = empty().map(Launch::direct).collect();
    program.push(Launch::group(empty().collect()));
    run(fixture, &fixture.comm, program)
}

/// Large enough that NCCL changes protocol, and spreads each call over several channels.
fn large_buffers(fixture: &Fixture) -> Result {
    let large = |(form, seed)| Step {
        data_type: DataType::I64,
        count: (300_000 / fixture.size()) | 1,
        ..small_step(fixture, form, seed)
    };
    let forms = [
        Form::AllReduce,
        Form::ReduceScatterInPlace,
        Form::AllGather,
        Form::AllToAll,
    ];
    let program = forms.into_iter().zip(300..).map(large).map(Launch::direct);
    run(fixture, &fixture.comm, program.collect())
}

/// Runs `launches`, and lists them in any failure.
fn run(fixture: &Fixture, comm: &Comm, launches: Vec<Launch>) -> Result {
    let program = Program::new(launches);
    let mut executor = Executor::new(fixture, comm, &fixture.side, std::slice::from_ref(&program))?;
    (executor.run(&program)).map_err(|error| format!("{error}\n{program}"))?;
    executor.finish()
}
