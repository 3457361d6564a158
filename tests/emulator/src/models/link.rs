//! `peers.cuh`, as its host sees it. A rank's stores travel as one message to each peer.
//!
//! The protocols themselves are tested in `tests/kernels`, which runs the kernels' own source.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::arithmetic::{THREADS, VECTOR_BYTES};
use crate::boundary::violation;
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::kernel::{Fields, Launch};
use crate::cuda::mapping::{self, Part};
use crate::cuda::marks::{self, Garbage};
use crate::cuda::races::Mode;
use crate::nccl::inbox::tag;
use crate::nccl::piece::Piece;
use crate::settings::{PeerStores, SETTINGS};

pub const WARP: usize = 32;
const COUNTERS_BYTES: usize = 8 << 10;
const ABORT_CHECK_INTERVAL: Duration = Duration::from_millis(2);
const SLOW_STORES: Duration = Duration::from_millis(5);

pub struct Link {
    name: &'static str,
    inboxes: Vec<Arc<Part>>,
    /// Where the kernel's counters lie in an inbox.
    counters_offset: usize,
    counters: Span,
    abort: Span,
    missing: Span,
    /// Of this rank's inbox.
    start: u64,
    slots: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Link {
    pub fn read(launch: &Launch, fields: &mut Fields) -> Self {
        let (name, [blocks, ..], [threads, ..]) = (launch.name, launch.grid, launch.block);
        let most_threads = match name.trim_start_matches("nccl_rs_") {
            "direct" | "dispatch" | "combine" => 2 * THREADS,
            "pipeline" => THREADS + WARP as u32,
            _ => THREADS,
        };
        if blocks > 32 || threads > most_threads || !(threads as usize).is_multiple_of(WARP) {
            violation!("{name} cannot run as {blocks} blocks of {threads} threads");
        }
        let [inboxes, counters, host] = [(); 3].map(|()| fields.u64());
        let [inbox_bytes, slots, rank, ranks] = [(); 4].map(|()| fields.u32());
        let start = |rank| inboxes + (rank * inbox_bytes) as u64;
        if !(start(rank)..=start(rank + 1) - COUNTERS_BYTES as u64).contains(&counters) {
            violation!("the counters of {name} lie outside its inbox");
        }
        let inboxes = Vec::from_iter((0..ranks).map(|rank| mapping::part(name, start(rank))));
        Self {
            name,
            counters_offset: (counters - start(rank)) as usize,
            counters: launch.memory(inboxes[rank].counters, mapping::COUNTERS_BYTES),
            abort: launch.memory(host, 8),
            missing: launch.memory(host + 8, 8),
            start: start(rank),
            inboxes,
            slots,
            rank,
            ranks,
        }
    }

    pub fn uses(&self) -> (Span, Mode) {
        (self.counters, Mode::Write)
    }

    /// The part of an inbox that is for packets alone.
    pub fn packets(&self) -> Range<usize> {
        0..2 * self.ranks * self.slots * 2 * VECTOR_BYTES
    }

    pub fn require_slots(&self, needed: usize) {
        if needed > self.slots || self.packets().end > self.counters_offset {
            violation!(
                "{} overruns its inbox: it needs {needed} slots of {}",
                self.name,
                self.slots
            );
        }
    }

    /// Checks that the peers can reach what lies at this rank's `address`.
    pub fn require_mapped(&self, address: u64, bytes: usize) {
        let start = address.wrapping_sub(self.start) as usize;
        self.require_room(start..start.saturating_add(bytes));
    }

    /// Checks a part of the inbox that plain data is written to.
    pub fn require_room(&self, offsets: Range<usize>) {
        let counters = self.counters_offset..self.counters_offset + COUNTERS_BYTES;
        let overlaps = |other: Range<usize>| other.start < offsets.end && offsets.start < other.end;
        if overlaps(self.packets())
            || overlaps(counters)
            || offsets.end > self.inboxes[0].memory.len
        {
            violation!(
                "{} has no room for data at {offsets:?} of its inbox",
                self.name
            );
        }
    }

    /// Sends each rank `data(rank)`, and returns what each has sent, unless the host aborts first. Ranks
    /// whose `shape` differs wait for good.
    pub fn exchange(
        &self,
        shape: &[usize],
        data: impl Fn(usize) -> Vec<u8>,
    ) -> Option<Vec<Vec<u8>>> {
        // The last byte says that a kernel was aborted.
        let mut counters = self.counters.read();
        let epoch = u32::from_ne_bytes(counters[..4].try_into().unwrap()).wrapping_add(1);
        counters[..4].copy_from_slice(&epoch.to_ne_bytes());
        let shape = Vec::from_iter(
            shape
                .iter()
                .map(|&number| number as u64)
                .chain([epoch.into()]),
        );
        let received = (counters[4] == 0)
            .then(|| self.send_and_receive(tag(self.name, &shape), data))
            .flatten();
        if received.is_none() {
            counters[4] = 1;
            marks::note(Some(Garbage::Cancelled));
        }
        // They do not depend on the data.
        marks::track(|| self.counters.write(&counters));
        received
    }

    fn send_and_receive(&self, tag: u64, data: impl Fn(usize) -> Vec<u8>) -> Option<Vec<Vec<u8>>> {
        let memories = Vec::from_iter(self.inboxes.iter().map(|part| &*part.memory));
        for (peer, memory) in memories.iter().enumerate() {
            let mut data = data(peer);
            match SETTINGS.peer_stores {
                PeerStores::Lost if peer != self.rank => continue,
                PeerStores::Garbled if peer != self.rank => data.fill(JUNK),
                PeerStores::Slow if peer != self.rank => std::thread::sleep(SLOW_STORES),
                _ => {}
            }
            memory.send(tag, Piece::pack(data, 0));
        }
        let expected = Vec::from_iter(memories.iter().map(|memory| memory.expect(tag)));
        loop {
            let inbox = &memories[self.rank].own.0;
            let outcome = inbox.receive_within(&expected, ABORT_CHECK_INTERVAL);
            let missing = outcome.as_ref().err().into_iter().flatten();
            let bits: u64 = missing.map(|rank| 1 << rank).sum();
            self.missing.write(&bits.to_ne_bytes());
            if outcome.is_ok() || self.abort.read() != [0; 8] {
                return (outcome.ok()?.iter())
                    .map(|sent| Some(Piece::unpack(sent)?.data.to_vec()))
                    .collect();
            }
        }
    }
}
