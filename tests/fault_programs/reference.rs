//! What each buffer holds after a program with no fault.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use nccl::ReduceOp;

use crate::program::{Call, Operation, Program, RANKS};

/// By buffer.
pub type Contents = Vec<Vec<u32>>;

/// A rank's buffers before the program. No two elements are likely to be equal.
pub fn before(program: &Program, rank: usize) -> Contents {
    let buffer = |number: usize| {
        let step = BuildHasherDefault::<DefaultHasher>::new().hash_one((rank, number)) as u32;
        Vec::from_iter((1..=program.len as u32).map(|index| index.wrapping_mul(step)))
    };
    Vec::from_iter((0..program.buffers()).map(buffer))
}

pub fn after(program: &Program, rank: usize) -> Contents {
    let mut ranks = Vec::from_iter((0..RANKS).map(|rank| before(program, rank)));
    for call in program.calls() {
        for rank in 0..RANKS {
            let result = result(call, rank, &ranks).unwrap_or_default();
            ranks[rank][call.output][..result.len()].copy_from_slice(&result);
        }
    }
    ranks.swap_remove(rank)
}

/// What `call` writes to the start of its output on `rank`.
fn result(call: &Call, rank: usize, ranks: &[Contents]) -> Option<Vec<u32>> {
    let (members, place) = (call.axis.members(rank)?, call.axis.place(rank)?);
    let inputs = Vec::from_iter(members.iter().map(|&rank| &ranks[rank][call.input][..]));
    let (size, len) = (inputs.len(), inputs[0].len());
    let part = |number: usize| number * len / size..(number + 1) * len / size;
    let parts = |number| {
        inputs
            .iter()
            .flat_map(move |input| &input[part(number)])
            .copied()
    };
    let reduced = |operator| {
        let combine = if operator == ReduceOp::Sum {
            u32::wrapping_add
        } else {
            u32::max
        };
        let element = |index: usize| inputs.iter().map(|input| input[index]).fold(0, combine);
        Vec::from_iter((0..len).map(element))
    };
    match call.operation {
        Operation::AllReduce(operator) => Some(reduced(operator)),
        Operation::ReduceScatter(operator) => Some(reduced(operator)[part(place)].to_vec()),
        Operation::Reduce(operator, root) => (place == root).then(|| reduced(operator)),
        Operation::Broadcast(root) => Some(inputs[root].to_vec()),
        Operation::AllGather => Some(parts(0).collect()),
        Operation::AllToAll => Some(parts(place).collect()),
        Operation::Shift => Some(inputs[(place + size - 1) % size].to_vec()),
        Operation::Message { from, to } => (place == to).then(|| inputs[from].to_vec()),
    }
}
