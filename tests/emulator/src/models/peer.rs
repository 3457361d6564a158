//! The kernels of `peer.cu`.

use std::time::Duration;

use super::arithmetic::{Float, Rows, VECTOR_BYTES};
use super::link::{Link, WARP};
use crate::boundary::violation;
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::kernel::{Kernel, Launch};
use crate::cuda::mapping;
use crate::cuda::races::Mode;
use crate::cuda::work::Uses;

pub const DELAY: Kernel = Kernel {
    name: "nccl_rs_delay",
    parameter_sizes: &[8],
    uses: |_| Vec::new(),
    run: |launch| std::thread::sleep(Duration::from_nanos(launch.fields().u64())),
};

pub const fn all_reduce(name: &'static str) -> Kernel {
    Kernel {
        name,
        parameter_sizes: &[96],
        uses: |launch| {
            let call = Call::read(launch);
            [
                &[(call.input, Mode::Read), call.link.uses()][..],
                &call.out.uses(),
            ]
            .concat()
        },
        run: |launch| Call::read(launch).run(Float::of(launch)),
    }
}

struct Call {
    out: Rows,
    input: Span,
    link: Link,
    divisor: usize,
    is_two_shot: usize,
}

impl Call {
    fn read(launch: &Launch) -> Self {
        let fields = &mut launch.fields();
        let out = Rows::read(launch, fields);
        let (input, link) = (
            launch.memory(fields.u64(), out.x.len),
            Link::read(launch, fields),
        );
        let (divisor, is_two_shot) = (fields.u32(), fields.u32());
        link.require_slots(match is_two_shot {
            0 => out.vectors,
            _ => 2 * out.vectors.div_ceil(WARP * link.ranks) * WARP,
        });
        Self {
            out,
            input,
            link,
            divisor,
            is_two_shot,
        }
    }

    fn run(&self, float: Float) {
        let shape = [self.is_two_shot, self.input.len, self.out.vectors];
        match self.link.exchange(&shape, |_| self.input.read()) {
            Some(terms) => self.out.write(&float.sum(&terms, self.divisor)),
            None => self.out.write(&vec![JUNK; self.input.len]),
        }
    }
}

/// The one-shot, pipelined or direct kernel for a buffer with a part for each rank.
pub const fn parts(name: &'static str) -> Kernel {
    Kernel {
        name,
        parameter_sizes: &[248],
        uses: |launch| Parts::read(launch).uses,
        run: |launch| Parts::read(launch).run(),
    }
}

struct Parts {
    link: Link,
    /// For each rank, where the call has its part.
    inputs: Vec<Option<Span>>,
    outputs: Vec<Option<Span>>,
    adds: Option<(Float, usize)>,
    shares: bool,
    /// What the ranks must agree on.
    shape: Vec<usize>,
    uses: Uses,
}

impl Parts {
    fn read(launch: &Launch) -> Self {
        let (name, fields) = (launch.name, &mut launch.fields());
        let link = Link::read(launch, fields);
        let (input, output) = (fields.u64(), fields.u64());
        let [starts, lengths] = [(); 2].map(|()| [(); 8].map(|()| fields.u64() as usize));
        let [own_start, own_length, tiles, input_step, output_step] =
            [(); 5].map(|()| fields.u64() as usize);
        let [
            slots_start,
            block_bytes,
            chunk_bytes,
            data_type,
            divisor,
            shares,
        ] = [(); 6].map(|()| fields.u32());
        let (adds, shares) = (Float::numbered(data_type).zip(Some(divisor)), shares != 0);
        let (rank, ranks, blocks) = (link.rank, link.ranks, launch.grid[0] as usize);

        let longest = lengths.into_iter().fold(0, usize::max);
        let mut uses = vec![link.uses()];
        let mut is_valid = (own_start, own_length) == (starts[rank], lengths[rank])
            && longest > 0
            && lengths[ranks..].iter().all(|&length| length == 0);
        if name.ends_with("one_shot") {
            link.require_slots(longest.div_ceil(VECTOR_BYTES));
            is_valid &= lengths[..ranks] == vec![chunk_bytes; ranks]
                && (0..ranks).all(|of| starts[of] == of * chunk_bytes)
                && adds.is_some() != shares;
        } else {
            is_valid &= chunk_bytes.is_multiple_of(VECTOR_BYTES) && launch.block[0] as usize > WARP;
        }
        if name.ends_with("pipeline") {
            link.require_room(slots_start..slots_start + blocks * block_bytes);
            is_valid &= 16 * (ranks - 1) * chunk_bytes <= block_bytes
                && tiles == longest.div_ceil(blocks * chunk_bytes);
        }
        if !is_valid {
            violation!("{name} cannot take parts of {lengths:?} bytes in chunks of {chunk_bytes}");
        }
        let mut spans = |address: u64, step: usize, is_whole: bool, mode| {
            if name.ends_with("direct") && is_whole {
                uses.push((window(launch, &link, address, step), Mode::Read));
            }
            let part = |of| {
                launch.memory(
                    address + if is_whole { starts[of] as u64 } else { 0 },
                    lengths[of],
                )
            };
            let parts = Vec::from_iter(
                (0..ranks)
                    .map(|of| ((is_whole || of == rank) && lengths[of] > 0).then(|| part(of))),
            );
            uses.extend(parts.iter().flatten().map(|&span| (span, mode)));
            parts
        };
        let inputs = spans(input, input_step, adds.is_some(), Mode::Read);
        let outputs = spans(output, output_step, shares, Mode::Write);
        let grid = if name.ends_with("one_shot") {
            0
        } else {
            blocks
        };
        let shape = [&lengths[..], &[grid, chunk_bytes, data_type, shares.into()]].concat();
        Self {
            link,
            inputs,
            outputs,
            adds,
            shares,
            shape,
            uses,
        }
    }

    fn run(&self) {
        let write =
            |rank: usize, data: &[u8]| self.outputs[rank].iter().for_each(|part| part.write(data));
        let read = |rank: usize| self.inputs[rank].map_or(Vec::new(), |part| part.read());
        let run = || {
            let own = match self.adds {
                Some((float, divisor)) => {
                    float.sum(&self.link.exchange(&self.shape, read)?, divisor)
                }
                None => read(self.link.rank),
            };
            match self.shares {
                true => (self
                    .link
                    .exchange(&self.shape, |_| own.clone())?
                    .iter()
                    .enumerate())
                .for_each(|(rank, part)| write(rank, part)),
                false => write(self.link.rank, &own),
            }
            Some(())
        };
        if run().is_none() {
            (self.outputs.iter().flatten()).for_each(|part| part.write(&vec![JUNK; part.len]));
        }
    }
}

/// Checks that the ranks' windows lie `step` apart around `address`. Returns what stands for the mapping.
fn window(launch: &Launch, link: &Link, address: u64, step: usize) -> Span {
    let first = mapping::start_of(launch.name, address) - (link.rank * step) as u64;
    let parts = Vec::from_iter(
        (0..link.ranks).map(|rank| mapping::part(launch.name, first + (rank * step) as u64)),
    );
    if !parts
        .iter()
        .enumerate()
        .all(|(rank, part)| part.memory.rank == rank)
    {
        violation!("{} takes one rank's window for another's", launch.name);
    }
    launch.memory(parts[link.rank].counters, mapping::COUNTERS_BYTES)
}
