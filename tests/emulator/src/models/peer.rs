//! `peer.cu`, as its host sees it. A rank's stores travel as one message to each peer.
//!
//! The protocol itself is tested in `tests/kernels`, which runs the kernel's own source.

use std::sync::Arc;
use std::time::Duration;

use super::arithmetic::{Float, Rows, THREADS, VECTOR_BYTES};
use crate::boundary::violation;
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::kernel::{Kernel, Launch};
use crate::cuda::mapping::{self, Part};
use crate::cuda::marks::{self, Garbage};
use crate::cuda::races::Mode;
use crate::nccl::inbox::tag;
use crate::nccl::network::Payload;
use crate::nccl::piece::Piece;
use crate::settings::{PeerStores, SETTINGS};

const WARP: usize = 32;
const ABORT_CHECK_INTERVAL: Duration = Duration::from_millis(2);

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
            let own = [(call.input, Mode::Read), (call.counters, Mode::Write)];
            [&own[..], &call.out.uses()].concat()
        },
        run: |launch| Call::read(launch).run(Float::of(launch)),
    }
}

struct Call {
    out: Rows,
    input: Span,
    inboxes: Vec<Arc<Part>>,
    counters: Span,
    abort: Span,
    missing: Span,
    rank: usize,
    divisor: usize,
    is_two_shot: bool,
}

impl Call {
    fn read(launch: &Launch) -> Self {
        let (name, fields) = (launch.name, &mut launch.fields());
        let out = Rows::read(launch, fields);
        let [input, inboxes, counters, host] = [(); 4].map(|()| fields.u64());
        let [inbox_bytes, slots, rank, ranks, divisor, is_two_shot] =
            [(); 6].map(|()| fields.u32());

        let ([blocks, ..], [threads, ..]) = (launch.grid, launch.block);
        if blocks > 32 || threads > THREADS || !(threads as usize).is_multiple_of(WARP) {
            violation!("{name} cannot run as {blocks} blocks of {threads} threads");
        }
        let needed = match is_two_shot {
            0 => out.vectors,
            _ => 2 * out.vectors.div_ceil(WARP * ranks) * WARP,
        };
        let start = |rank| inboxes + (rank * inbox_bytes) as u64;
        let slots_end = start(rank) + (2 * ranks * slots * 2 * VECTOR_BYTES) as u64;
        if needed > slots || !(slots_end..start(rank + 1)).contains(&counters) {
            violation!("{name} overruns its inbox: it needs {needed} slots of {slots}");
        }
        let inboxes = Vec::from_iter((0..ranks).map(|rank| mapping::part(name, start(rank))));
        Self {
            input: launch.memory(input, out.x.len),
            counters: launch.memory(inboxes[rank].counters, mapping::COUNTERS_BYTES),
            abort: launch.memory(host, 8),
            missing: launch.memory(host + 8, 8),
            is_two_shot: is_two_shot != 0,
            out,
            inboxes,
            rank,
            divisor,
        }
    }

    fn run(&self, float: Float) {
        // The last byte says that a kernel was aborted.
        let mut counters = self.counters.read();
        let epoch = u32::from_ne_bytes(counters[..4].try_into().unwrap()).wrapping_add(1);
        counters[..4].copy_from_slice(&epoch.to_ne_bytes());
        let terms = (counters[4] == 0).then(|| self.exchange(epoch, float));
        match terms.flatten() {
            Some(terms) => {
                let terms = Vec::from_iter(
                    terms
                        .iter()
                        .flat_map(|term| Piece::unpack(term))
                        .map(|term| term.data),
                );
                self.out.write(&float.sum(&terms, self.divisor));
            }
            None => {
                counters[4] = 1;
                marks::note(Some(Garbage::Cancelled));
                self.out.write(&vec![JUNK; self.input.len]);
            }
        }
        // They do not depend on the data.
        marks::track(|| self.counters.write(&counters));
    }

    /// Every rank's input, unless the host aborts first.
    fn exchange(&self, epoch: u32, float: Float) -> Option<Vec<Payload>> {
        let shape = [self.input.len, self.out.vectors, float as usize];
        let call = [epoch.into(), self.is_two_shot.into()];
        let tag = tag(
            "peer kernel",
            &[&call[..], &shape.map(|n| n as u64)].concat(),
        );
        let input = Piece::pack(self.input.read(), 0);
        let memories = Vec::from_iter(self.inboxes.iter().map(|part| &*part.memory));
        for (peer, memory) in memories.iter().enumerate() {
            match SETTINGS.peer_stores {
                PeerStores::Lost if peer != self.rank => {}
                PeerStores::Garbled if peer != self.rank => {
                    memory.send(tag, Piece::pack(vec![JUNK; self.input.len], 0))
                }
                _ => memory.send(tag, input.clone()),
            }
        }
        let expected = Vec::from_iter(memories.iter().map(|memory| memory.expect(tag)));
        loop {
            let inbox = &memories[self.rank].own.0;
            let outcome = inbox.receive_within(&expected, ABORT_CHECK_INTERVAL);
            let missing = outcome.as_ref().err().into_iter().flatten();
            let bits: u64 = missing.map(|rank| 1 << rank).sum();
            self.missing.write(&bits.to_ne_bytes());
            if outcome.is_ok() || self.abort.read() != [0; 8] {
                return outcome.ok();
            }
        }
    }
}
