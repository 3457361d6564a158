//! The kinds of memory that a rank passed to a call, and how its peers learn them.
//!
//! NCCL's ranks never compare these. Ours do, so that `memory_rules` can report a bad mix.

use super::comm::Comm;
use super::inbox::{Expected, tag};
use super::operation::Operation;
use super::{memory_rules, registration, to_bytes, to_words};
use crate::cuda::heap::{self, Allocation, Origin};
use crate::faults;
use crate::settings::variable;

/// What NCCL finds out about one pointer.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Memory {
    /// Windows are registered too.
    pub is_registered: bool,
    /// In a symmetric window, the address of the same byte on rank 0, so that ranks can compare it.
    pub in_window: Option<u64>,
}

/// The default is that of a call on plain memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Placement {
    pub send: Memory,
    pub recv: Memory,
    /// Whether registered memory was passed as both.
    pub is_in_place: bool,
}

/// What holds for all operations of one kernel.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub is_captured: bool,
    pub has_several_broadcast_roots: bool,
}

impl Circumstances {
    pub fn of(operations: &[Operation], is_captured: bool) -> Self {
        let mut roots = operations.iter().filter_map(|operation| match operation {
            Operation::Collective(collective) => {
                let call = collective.arguments;
                (call.function == "ncclBroadcast").then_some(call.root)
            }
            _ => None,
        });
        let first = roots.next();
        Self {
            is_captured,
            has_several_broadcast_roots: roots.any(|root| Some(root) != first),
        }
    }
}

/// A capture registers whatever peers can map, which a stream-ordered pool's memory is not.
fn capture_registers(comm: &Comm, allocation: Allocation) -> bool {
    if allocation.origin == Origin::Nccl {
        return faults::CAPTURE_REGISTERS.is_present();
    }
    let may = faults::CAPTURE_MAY_REGISTER_LEGACY.is_present();
    let is_asked = variable("NCCL_LEGACY_CUDA_REGISTER").is_some_and(|value| value != "0");
    let between_processes = faults::CAPTURE_REGISTERS_LEGACY.is_present() || may && is_asked;
    allocation.is_legacy()
        && match comm.is_one_host() {
            true => between_processes && comm.is_alone_in_process(),
            false => may,
        }
}

impl Memory {
    pub fn at(comm: &Comm, address: u64, is_captured: bool) -> Self {
        let mut memory = registration::look_up(comm, address);
        memory.is_registered |= is_captured
            && variable("NCCL_GRAPH_REGISTER").as_deref() != Some("0")
            && heap::find(address).is_some_and(|found| capture_registers(comm, found));
        memory
    }
}

impl Placement {
    pub fn of(comm: &Comm, operation: &Operation, is_captured: bool) -> Self {
        let (from, to) = match operation {
            Operation::Collective(collective) => {
                (collective.arguments.from, collective.arguments.to)
            }
            Operation::Send { input, .. } => (input.address, 0),
            Operation::Recv { output, .. } => (0, output.address),
            Operation::Signal { .. } | Operation::WaitSignal(_) => (0, 0),
        };
        let [send, recv] = [from, to].map(|address| Memory::at(comm, address, is_captured));
        Self {
            send,
            recv,
            is_in_place: recv.is_registered && from == to,
        }
    }

    /// Goes before the data that has `data_tag`, so it has arrived when that has. Calls on plain
    /// memory send nothing.
    pub fn announce(self, comm: &Comm, peer: usize, data_tag: u64) {
        if self != Self::default() {
            let words = [
                self.send.is_registered.into(),
                self.send.in_window.unwrap_or(0),
                self.recv.is_registered.into(),
                self.recv.in_window.unwrap_or(0),
                self.is_in_place.into(),
            ];
            comm.send(peer, tag("placement", &[data_tag]), to_bytes(&words).into());
        }
    }

    /// That of the rank whose `data` has arrived.
    fn announced(comm: &Comm, data: &Expected) -> Self {
        let expected = comm.expect(data.source, tag("placement", &[data.tag]));
        let Some(bytes) = comm.inbox.take_if_there(&expected) else {
            return Self::default();
        };
        let words = to_words(&bytes);
        let memory = |at: usize| Memory {
            is_registered: words[at] != 0,
            in_window: Some(words[at + 1]).filter(|&address| address != 0),
        };
        Self {
            send: memory(0),
            recv: memory(2),
            is_in_place: words[4] != 0,
        }
    }

    /// Compares the ranks' placements, once the `data` of `operation` has arrived.
    pub fn check(
        self,
        comm: &Comm,
        operation: &Operation,
        data: &[Expected],
        circumstances: Circumstances,
    ) {
        match operation {
            Operation::Collective(collective) => {
                let ranks = Vec::from_iter(data.iter().map(|data| Self::announced(comm, data)));
                memory_rules::check_collective(comm, collective.arguments, circumstances, &ranks);
            }
            &Operation::Recv { peer, output, .. } => {
                let sender = (peer, Self::announced(comm, &data[0]).send.is_registered);
                let receiver = (comm.rank(), self.recv.is_registered);
                memory_rules::check_message(comm, "a message", output.len, sender, receiver);
            }
            _ => {}
        }
    }
}
