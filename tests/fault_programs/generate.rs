//! The program of a seed.

use nccl::ReduceOp::{Max, Sum};
use nccl_emulator::has_gpu;
use nccl_harness::gpu_count;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::program::*;

struct Dice(TestRng);

impl Dice {
    fn new(seed: u64) -> Self {
        let bytes = seed.to_le_bytes().repeat(4);
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &bytes))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

pub fn program(seed: u64) -> Program {
    use Axis::*;
    let dice = &mut Dice::new(seed);
    let (origin, axes): (_, &[_]) = dice.pick(&[
        (Origin::Mesh, &[World, Rows, Columns][..]),
        (Origin::Mesh, &[World, Rows, Columns]),
        (Origin::OwnId, &[World, Rows, Columns]),
        (Origin::Split, &[World, Rows]),
        (Origin::Split, &[World, Columns]),
        (Origin::Split, &[World, LastThree]),
        (Origin::OwnId, &[World, LastThree]),
    ]);
    let streams = 1 + dice.below(2);
    let mut program = Program {
        hosts: hosts(dice),
        origin,
        axes: Vec::from_iter(axes.iter().map(|&axis| (axis, dice.below(streams)))),
        len: dice.pick(&[24, 24, 24, 1200, 1200, 24_000]),
        actions: Vec::new(),
        fault: None,
    };
    for _ in 0..2 + dice.below(5) {
        add_launch(dice, &mut program, axes);
    }
    // Every rank ends with a wait on each of its communicators, so one of them meets any mismatch.
    let first = dice.below(axes.len());
    for &axis in axes.iter().cycle().skip(first).take(axes.len()) {
        program.actions.push(wait(dice, axis, false));
    }
    add_fault(dice, &mut program, axes);
    program
}

fn hosts(dice: &mut Dice) -> Hosts {
    use Hosts::*;
    match dice.pick(&[Threads, Of(4), Of(3), Of(3), Of(2), Of(2), Of(1), OnNvlink]) {
        // An abort frees memory, which waits for the kernels of all threads on that GPU.
        Threads if has_gpu() && gpu_count() < RANKS => Of(4),
        OnNvlink if has_gpu() => Of(2),
        hosts => hosts,
    }
}

fn add_launch(dice: &mut Dice, program: &mut Program, axes: &[Axis]) {
    use Launch::*;
    let (launch, written) = (
        dice.pick(&[Direct, Direct, Direct, Group, Graph]),
        program.buffers(),
    );
    let count = if launch == Direct {
        1
    } else {
        1 + dice.below(3)
    };
    let mut axes_used = Vec::from_iter((0..count).map(|_| dice.pick(axes)));
    // A group launches a kernel for each communicator. Ranks must launch those in one order, even
    // if a message leaves some of them out.
    if launch == Group {
        axes_used.sort();
    }
    let calls = Vec::from_iter(axes_used.into_iter().zip(written..).map(|(axis, output)| {
        let any = dice.below(written);
        Call {
            axis,
            operation: operation(dice, axis.size()),
            input: dice.pick(&[written - 1, written - 1, any]),
            output,
        }
    }));
    let late = match calls[0].operation {
        Operation::Broadcast(root) => calls[0].axis.members(RANKS - 1).map(|ranks| ranks[root]),
        _ => dice.one_in(4).then(|| dice.below(RANKS)),
    };
    program.actions.extend(late.map(|rank| sleep(dice, rank)));
    program.actions.push(Action::Calls(launch, calls));
    if dice.one_in(3) {
        let axis = dice.pick(axes);
        program.actions.push(wait(dice, axis, true));
    }
}

fn operation(dice: &mut Dice, size: usize) -> Operation {
    use Operation::*;
    let (operator, root) = (dice.pick(&[Sum, Sum, Max]), dice.below(size));
    let to = (root + 1 + dice.below(size - 1)) % size;
    dice.pick(&[
        AllReduce(operator),
        AllReduce(operator),
        AllReduce(operator),
        ReduceScatter(operator),
        Reduce(operator, root),
        Broadcast(root),
        Broadcast(root),
        AllGather,
        AllToAll,
        Shift,
        Message { from: root, to },
        Message { from: root, to },
    ])
}

fn sleep(dice: &mut Dice, rank: usize) -> Action {
    // A call between processes that share a GPU takes milliseconds.
    let millis = dice.pick(&[2, 10, 40]) * if has_gpu() { 5 } else { 1 };
    Action::Sleep { rank, millis }
}

fn wait(dice: &mut Dice, axis: Axis, is_optional: bool) -> Action {
    use Wait::*;
    let how = dice.pick(&[Synchronize, Synchronize, Completion, Poll, Barrier]);
    let takes_all = how == Barrier || !is_optional;
    let ranks = Vec::from_iter((0..RANKS).filter(|_| takes_all || dice.one_in(2)));
    Action::Wait { how, axis, ranks }
}

fn add_fault(dice: &mut Dice, program: &mut Program, axes: &[Axis]) {
    use FaultKind::*;
    let launches = program.actions.iter().enumerate();
    let calls =
        launches.flat_map(|(at, action)| action.calls().iter().map(move |&call| (at, call)));
    let (launch, call) = dice.pick(&Vec::from_iter(calls));
    let rank = dice.pick(&Vec::from_iter(
        (0..RANKS).filter(|&rank| call.involves(rank)),
    ));
    let own_axes = axes
        .iter()
        .copied()
        .filter(|axis| axis.place(rank).is_some());
    let any_axis = dice.pick(&Vec::from_iter(own_axes));
    let axis = dice.pick(&[call.axis, call.axis, any_axis]);
    // Mostly in place of the call, or just after it, when its kernel may still wait for a peer.
    let anywhere = dice.below(program.actions.len());
    let near = dice.pick(&[launch, launch + 1, launch + 1, anywhere]);
    let has_own_process = program.hosts != Hosts::Threads;
    let can_connect = !matches!(program.actions[launch], Action::Calls(Launch::Graph, _));
    let (kind, mut at) = match dice.below(32) {
        0..4 => return,
        4..7 => (Revoke(axis), near),
        7..10 => (Panic, near),
        10 => (Skip, launch),
        11..14 => (Leave, near),
        14 if has_own_process => (Exit, near),
        15 if has_own_process => (Kill, near),
        16..19 if can_connect && !has_gpu() => (FailedConnection(call.axis), launch),
        19..26 => (Differ(call.output, difference(dice, call, rank)), launch),
        _ => (Abort(axis), near),
    };
    if dice.one_in(2) {
        program.actions.insert(at, sleep(dice, rank));
        at += 1;
    }
    program.fault = Some(Fault { kind, rank, at });
}

/// A rank that differs never gets a result without its peers, as a broadcast's root does. That
/// result would be right for its own call, but not the reference's.
fn difference(dice: &mut Dice, call: Call, rank: usize) -> Difference {
    use Operation::*;
    let place = call.axis.place(rank).expect("the call involves the rank");
    let other = |operator| if operator == Sum { Max } else { Sum };
    let changed = match call.operation {
        AllReduce(operator) => Some(AllReduce(other(operator))),
        ReduceScatter(operator) => Some(ReduceScatter(other(operator))),
        Reduce(operator, root) => Some(Reduce(other(operator), root)),
        Broadcast(root) => (0..call.axis.size())
            .find(|&other| other != root && other != place)
            .map(Broadcast),
        _ => None,
    };
    let mut choices = vec![Difference::Type];
    choices.extend(changed.map(Difference::Operation));
    if call.operation != Broadcast(place) {
        choices.push(Difference::HalfTheCount);
    }
    dice.pick(&choices)
}
