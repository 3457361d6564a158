//! The mixes of plain, registered and window memory that give wrong data or hang, by version.
//!
//! Each of NCCL's ranks chooses a path from its own pointers, and assumes that its peers chose the
//! same. Where that also depends on the machine or on tuning, we assume the worst. The rules come
//! from NCCL's source up to 2.30.7, and later versions are taken to be like that one.

use std::fmt::Debug;

use super::Result;
use super::comm::Comm;
use super::operation::Arguments;
use super::placement::{Circumstances, Memory, Placement};
use super::reduce::DataType;
use super::status::{Status, refuse};
use crate::boundary::violation;
use crate::faults;
use crate::settings::SETTINGS;

/// Up to this, a message takes the LL protocol or fits one chunk, and registration does not matter.
const SMALL_MESSAGE_BYTES: usize = 16 << 10;

fn since(minor: i32) -> bool {
    SETTINGS.version >= 20000 + 100 * minor
}

/// Each end is a rank, and whether NCCL uses its memory as registered.
pub fn check_message(
    comm: &Comm,
    what: &str,
    bytes: usize,
    (sender, sends_directly): (usize, bool),
    (receiver, receives_directly): (usize, bool),
) {
    let host = |rank: usize| comm.members()[rank].host();
    let fault = match host(sender) == host(receiver) {
        true => faults::MIXED_REGISTRATION,
        false => faults::MIXED_NETWORK_MESSAGE,
    };
    let matters = fault.is_present() && sender != receiver && bytes > SMALL_MESSAGE_BYTES;
    if matters && sends_directly != receives_directly {
        let side = if sends_directly { "sender" } else { "receiver" };
        violation!(
            "registered memory on one side only: {what} of {bytes} bytes from rank {sender} to \
             rank {receiver} has it at the {side}"
        );
    }
}

/// For an all-reduce that averages.
pub fn require_average(comm: &Comm, buffers: [u64; 2], data_type: DataType) -> Result {
    let in_window = |&address: &u64| Memory::at(comm, address, false).in_window.is_some();
    let lacks_kernel = faults::WINDOW_AVERAGE.is_present() && data_type.is_short_float();
    if lacks_kernel && comm.size() > 1 && buffers.iter().any(in_window) {
        return refuse(Status::CUDA_ERROR, "Cuda failure 'invalid device function'");
    }
    Ok(())
}

pub fn check_collective(
    comm: &Comm,
    arguments: Arguments,
    circumstances: Circumstances,
    ranks: &[Placement],
) {
    if ranks.iter().all(|rank| *rank == Placement::default()) {
        return;
    }
    let call = Call {
        comm,
        arguments,
        circumstances,
        ranks,
        is_one_host: comm.is_one_host(),
    };
    if call.uses_copy_engines() {
        return call.check_copy_engines();
    }
    match arguments.function {
        "ncclAlltoAll" | "ncclGather" | "ncclScatter" => call.check_as_messages(),
        // It has no path for registered memory.
        "ncclReduce" => {}
        _ => {
            call.check_ring_and_tree();
            call.check_nvls();
            call.check_symmetric_kernels();
        }
    }
}

/// A collective, with every rank's placement.
struct Call<'a> {
    comm: &'a Comm,
    arguments: Arguments,
    circumstances: Circumstances,
    ranks: &'a [Placement],
    is_one_host: bool,
}

impl Call<'_> {
    /// The value that every rank must have.
    fn agreed<T: PartialEq + Debug>(&self, what: &str, of: impl Fn(&Placement) -> T) -> T {
        let mut values = Vec::from_iter(self.ranks.iter().map(of));
        if values.iter().any(|value| *value != values[0]) {
            let function = self.arguments.function;
            violation!("the ranks of {function} disagree on {what}: {values:x?}");
        }
        values.swap_remove(0)
    }

    fn uses_copy_engines(&self) -> bool {
        let functions = ["ncclAllGather", "ncclAlltoAll", "ncclGather", "ncclScatter"];
        let may = faults::COPY_ENGINE_ADDRESSES.is_present()
            && self.is_one_host
            && self.comm.config.prefers_copy_engines
            && functions.contains(&self.arguments.function);
        may && self.agreed("using the copy engines", |rank| {
            rank.recv.in_window.is_some() && (since(29) || rank.send.in_window.is_some())
        })
    }

    /// A rank that writes works out its peer's address from its own `recvbuff`.
    fn check_copy_engines(&self) {
        let Arguments { root, bytes, .. } = self.arguments;
        let part = |start: Option<u64>, rank: usize| start.map(|at| at + (rank * bytes) as u64);
        let Placement { send, recv, .. } = self.ranks[root];
        if self.arguments.function != "ncclScatter" || recv.in_window != part(send.in_window, root)
        {
            self.agreed("where the copy engines write", |rank| rank.recv.in_window);
            return;
        }
        // In place, NCCL counts the parts from the root's own, and not from the first.
        let is_missed = |&rank: &usize| {
            rank != root && self.ranks[rank].recv.in_window != part(recv.in_window, rank)
        };
        if let Some(rank) = (0..self.ranks.len()).find(is_missed) {
            violation!(
                "the copy engines miss rank {rank}'s buffer in ncclScatter in place from rank {root}"
            );
        }
    }

    fn check_as_messages(&self) {
        let Arguments {
            function,
            root,
            bytes,
            ..
        } = self.arguments;
        let end = |rank: usize, side: fn(&Placement) -> Memory| {
            let own = &self.ranks[rank];
            let has_both = own.send.is_registered && own.recv.is_registered;
            let is_allowed = faults::UNCHECKED_PARTS.is_present()
                || self.circumstances.is_captured
                || function == "ncclAlltoAll" && has_both;
            (rank, is_allowed && side(own).is_registered)
        };
        let me = self.comm.rank();
        let sends_to_me = |&sender: &usize| match function {
            "ncclGather" => me == root,
            "ncclScatter" => sender == root,
            _ => true,
        };
        for sender in (0..self.ranks.len()).filter(sends_to_me) {
            let (sender, receiver) = (end(sender, |own| own.send), end(me, |own| own.recv));
            let what = format!("a part of {function}");
            check_message(self.comm, &what, bytes, sender, receiver);
        }
    }

    /// The simple protocol, which NCCL can choose at any size, writes to a registered output.
    fn check_ring_and_tree(&self) {
        let function = self.arguments.function;
        let has_path = match function {
            "ncclReduceScatter" => false,
            // Those of several roots become one kernel, which does not look at registration.
            "ncclBroadcast" => !(since(29) && self.circumstances.has_several_broadcast_roots),
            _ => true,
        };
        let fault = match self.is_one_host {
            true => faults::MIXED_REGISTRATION,
            false => faults::MIXED_NETWORK_COLLECTIVE,
        };
        if has_path && fault.is_present() {
            let needs_input = !self.is_one_host
                || faults::RING_NEEDS_INPUT.is_present() && !self.circumstances.is_captured;
            self.agreed("writing directly to registered memory", |rank| {
                rank.recv.is_registered
                    && (rank.send.is_registered || !needs_input)
                    && !(rank.is_in_place && function == "ncclAllReduce")
            });
        }
    }

    /// The buffers that peers reach through NVSwitch or a window.
    fn shared_buffers(&self, rank: &Placement) -> Vec<Memory> {
        match self.arguments.function {
            "ncclAllReduce" => vec![rank.send, rank.recv],
            "ncclAllGather" => vec![rank.recv],
            "ncclReduceScatter" => vec![rank.send],
            _ => Vec::new(),
        }
    }

    /// Ranks with registered memory wait on the host for the others to bind theirs.
    fn check_nvls(&self) {
        if faults::MIXED_NVLS.is_present() && self.is_one_host && self.ranks.len() > 2 {
            self.agreed("registering memory for NVLS", |rank| {
                (self.shared_buffers(rank).iter()).all(|buffer| buffer.is_registered)
            });
        }
    }

    fn check_symmetric_kernels(&self) {
        if !faults::MIXED_WINDOWS.is_present()
            || !self.is_one_host
            || self.arguments.function == "ncclBroadcast"
        {
            return;
        }
        let windows = self.agreed("which buffers are in windows", |rank| {
            let windows = [rank.send, rank.recv].map(|buffer| buffer.in_window.is_some());
            // Before 2.29, one window alone counts for nothing.
            windows.map(|is_one| is_one && (since(29) || windows == [true; 2]))
        });
        if windows != [false; 2] {
            self.agreed("their offsets in the windows", |rank| {
                let addresses = self.shared_buffers(rank).into_iter();
                Option::<Vec<_>>::from_iter(addresses.map(|buffer| buffer.in_window))
            });
        }
    }
}
