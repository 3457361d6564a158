//! The shortest programs for each way in which a plain wait says `Ok` for wrong data.

use nccl::ReduceOp::{Max, Sum};

use crate::program::Axis::*;
use crate::program::Operation::*;
use crate::program::*;

type Example = (&'static str, fn() -> Program);

pub const ALL: [Example; 4] = [
    ("an_abort_reaches_another_axis", another_axis),
    ("an_abort_reaches_another_host", another_host),
    ("operators_differ", || {
        differing(Difference::Operation(AllReduce(Max)))
    }),
    ("types_differ", || differing(Difference::Type)),
];

/// The call that reads buffer `input` and writes the next.
fn call(axis: Axis, operation: Operation, input: usize) -> Action {
    let output = input + 1;
    Action::Calls(
        Launch::Direct,
        vec![Call {
            axis,
            operation,
            input,
            output,
        }],
    )
}

fn synchronize(axis: Axis, ranks: &[usize]) -> Action {
    let (how, ranks) = (Wait::Synchronize, ranks.to_vec());
    Action::Wait { how, axis, ranks }
}

/// On one stream, with a fault on rank 1.
fn program(
    hosts: Hosts,
    axes: &[Axis],
    actions: Vec<Action>,
    kind: FaultKind,
    at: usize,
) -> Program {
    Program {
        hosts,
        origin: Origin::Split,
        axes: Vec::from_iter(axes.iter().map(|&axis| (axis, 0))),
        len: 240,
        actions,
        fault: Some(Fault { kind, rank: 1, at }),
    }
}

/// Rank 0 cancels its stuck sum, whose garbage then enters its sum with rank 2.
fn another_axis() -> Program {
    let actions = vec![
        Action::Sleep {
            rank: 1,
            millis: 200,
        },
        call(Rows, AllReduce(Sum), 1),
        call(Columns, AllReduce(Sum), 2),
        synchronize(Rows, &[0]),
        synchronize(Columns, &[0, 2]),
    ];
    program(
        Hosts::Of(4),
        &[World, Rows, Columns],
        actions,
        FaultKind::Abort(Rows),
        1,
    )
}

/// The root is late. Rank 2 is busy on the host while its kernel forwards garbage to rank 3.
fn another_host() -> Program {
    let actions = vec![
        Action::Sleep {
            rank: 0,
            millis: 1500,
        },
        call(World, Broadcast(0), 1),
        Action::Sleep {
            rank: 1,
            millis: 200,
        },
        Action::Sleep {
            rank: 2,
            millis: 1500,
        },
        synchronize(World, &[0, 2, 3]),
    ];
    program(Hosts::Of(3), &[World], actions, FaultKind::Abort(World), 3)
}

fn differing(difference: Difference) -> Program {
    let actions = vec![
        call(World, AllReduce(Sum), 1),
        synchronize(World, &[0, 1, 2, 3]),
    ];
    program(
        Hosts::Of(2),
        &[World],
        actions,
        FaultKind::Differ(2, difference),
        0,
    )
}
