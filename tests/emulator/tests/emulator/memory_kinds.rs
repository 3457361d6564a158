//! Mixes of plain, registered and window memory, on the versions at either side of each rule.

use std::ffi::c_void;

use cudarc::driver::result;
use nccl_harness::{Layout, Rank, Result, Suite};
use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, ncclDataType_t, ncclRedOp_t};

use crate::by_version::{FINE, expect};
use crate::raw::{Raw, allocate, at, nccl};
use crate::results::capture;

const LARGE: usize = (16 << 10) + 1;
const ALLOCATION: usize = 16 * LARGE;

const ONE_SIDE: Option<&str> = Some("registered memory on one side only");
const DIRECT: Option<&str> = Some("disagree on writing directly");
const NVLS: Option<&str> = Some("disagree on registering memory for NVLS");
const WINDOWS: Option<&str> = Some("disagree on which buffers are in windows");
const OFFSETS: Option<&str> = Some("disagree on their offsets");
const ENGINES: Option<&str> = Some("disagree on using the copy engines");
const ADDRESS: Option<&str> = Some("disagree on where the copy engines write");
const MISSED: Option<&str> = Some("the copy engines miss rank");

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// From a pool.
    Plain,
    /// From `cuMemAlloc`.
    Legacy,
    /// From `ncclMemAlloc`, and no more.
    Unregistered,
    Registered,
    Window,
    /// Without `NCCL_WIN_COLL_SYMMETRIC`.
    BareWindow,
}
use Kind::*;

/// A kind of memory, and how many parts into its allocation the pointer is.
type Pointer = (Kind, usize);

#[derive(Clone, Copy)]
enum Function {
    /// From rank 0 to rank 1.
    Message,
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Reduce,
    Broadcast,
    Gather,
    Scatter(i32),
}
use Function::*;

#[derive(Clone, Copy)]
struct Call {
    function: Function,
    /// The `sendbuff` and `recvbuff` of rank 0, and of the others.
    pointers: [[Pointer; 2]; 2],
    bytes: usize,
    is_captured: bool,
}

/// Inputs and outputs that do not overlap.
fn call(function: Function, first: [Kind; 2], others: [Kind; 2]) -> Call {
    let apart = |[send, recv]: [Kind; 2]| [(send, 0), (recv, 8)];
    placed(function, apart(first), apart(others))
}

fn placed(function: Function, first: [Pointer; 2], others: [Pointer; 2]) -> Call {
    Call {
        function,
        pointers: [first, others],
        bytes: LARGE,
        is_captured: false,
    }
}

impl Call {
    fn of(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    fn captured(self) -> Self {
        Self {
            is_captured: true,
            ..self
        }
    }

    fn issue(self, raw: &Raw, rank: usize, [from, to]: [*mut c_void; 2]) {
        let (count, comm, stream) = (self.bytes, raw.comm, raw.cu());
        let (bytes, sum) = (ncclDataType_t::ncclUint8, ncclRedOp_t::ncclSum);
        match self.function {
            Message if rank == 0 => nccl!(ncclSend(from, count, bytes, 1, comm, stream)),
            Message => nccl!(ncclRecv(to, count, bytes, 0, comm, stream)),
            AllReduce => nccl!(ncclAllReduce(from, to, count, bytes, sum, comm, stream)),
            AllGather => nccl!(ncclAllGather(from, to, count, bytes, comm, stream)),
            ReduceScatter => nccl!(ncclReduceScatter(from, to, count, bytes, sum, comm, stream)),
            AllToAll => nccl!(ncclAlltoAll?(from, to, count, bytes, comm, stream)),
            Reduce => nccl!(ncclReduce(from, to, count, bytes, sum, 0, comm, stream)),
            Broadcast => nccl!(ncclBroadcast(from, to, count, bytes, 0, comm, stream)),
            Gather => nccl!(ncclGather?(from, to, count, bytes, 0, comm, stream)),
            Scatter(root) => nccl!(ncclScatter?(from, to, count, bytes, root, comm, stream)),
        }
    }

    fn run(self, rank: &mut Rank) -> Result {
        // Never destroyed, which spares the deregistration.
        let raw = std::mem::ManuallyDrop::new(Raw::new(rank)?);
        let plain = raw.stream.alloc_zeros::<u8>(ALLOCATION)?;
        let mut starts = [at(&plain); 6];
        for kind in [Legacy, Unregistered, Registered, Window, BareWindow] {
            let is_used = |pointer: &Pointer| pointer.0 == kind;
            if !self.pointers.as_flattened().iter().any(is_used) {
                continue;
            }
            let start = match kind {
                Legacy => unsafe { result::malloc_sync(ALLOCATION)? as _ },
                _ => allocate(ALLOCATION),
            };
            match kind {
                Registered => raw.register(start, ALLOCATION),
                Window => _ = raw.window(start, ALLOCATION, NCCL_WIN_COLL_SYMMETRIC),
                BareWindow => _ = raw.window(start, ALLOCATION, 0),
                Plain | Legacy | Unregistered => {}
            }
            starts[kind as usize] = start;
        }
        let pointers = self.pointers[rank.rank().min(1)]
            .map(|(kind, part)| starts[kind as usize].wrapping_byte_add(part * self.bytes));
        let issue = || self.issue(&raw, rank.rank(), pointers);
        match self.is_captured {
            true => capture(&raw.stream, issue)?.launch()?,
            false => issue(),
        }
        Ok(raw.stream.synchronize()?)
    }
}

#[rustfmt::skip]
pub fn register(suite: &mut Suite) {
    let (two, three) = (&Layout::processes(2), &Layout::processes(3));
    let threads = &Layout::threads(2);
    let hosts = &Layout::processes(2).env("NCCL_HOSTID", "host-{rank}");
    let zero = &Layout::processes(2).env("NCCL_CTA_POLICY", 2);
    let zero_by_name = &Layout::processes(2).env("NCCL_CTA_POLICY", "zero");
    let no_graph_registration = &Layout::processes(2).env("NCCL_GRAPH_REGISTER", 0);
    let mut add = |name, layout, call: Call, reports| {
        expect(suite, (format!("memory_kinds::{name}"), layout), move |rank| call.run(rank), reports);
    };
    let (plain, registered, windows) = ([Plain; 2], [Registered; 2], [Window; 2]);

    let message = call(Message, plain, registered);
    add("a_registered_receiver", two, message, &[("2.22.3", FINE), ("2.23.4", ONE_SIDE), ("2.32.7", ONE_SIDE)]);
    add("a_receiver_on_another_host", hosts, message, &[("2.19.4", FINE), ("2.20.5", ONE_SIDE)]);
    add("a_small_message", two, message.of(LARGE - 1), &[("2.32.7", FINE)]);
    add("a_sender_in_a_window", two, call(Message, windows, plain), &[("2.27.7", ONE_SIDE)]);
    add("both_ends_registered", two, call(Message, windows, registered), &[("2.32.7", FINE)]);
    let message = call(Message, plain, [Unregistered; 2]);
    add("unregistered_memory", two, message, &[("2.32.7", FINE)]);
    add("a_graph_registers", two, message.captured(), &[("2.22.3", FINE), ("2.23.4", ONE_SIDE), ("2.32.7", ONE_SIDE)]);
    add("unless_told_not_to", no_graph_registration, message.captured(), &[("2.32.7", FINE)]);
    let (message, asked) = (call(Message, plain, [Legacy; 2]).captured(), &two.clone().env("NCCL_LEGACY_CUDA_REGISTER", 1));
    add("legacy_memory_in_a_graph", two, message, &[("2.22.3", FINE), ("2.23.4", ONE_SIDE), ("2.24.3", FINE)]);
    add("legacy_memory_on_request", asked, message, &[("2.32.7", ONE_SIDE)]);
    add("legacy_memory_of_threads", threads, message, &[("2.23.4", FINE)]);
    add("legacy_memory_between_hosts", hosts, message, &[("2.23.4", FINE), ("2.24.3", ONE_SIDE), ("2.32.7", ONE_SIDE)]);
    add("a_bare_window_is_registered", two, call(Message, [BareWindow; 2], plain), &[("2.28.9", ONE_SIDE)]);

    let mixed = [Plain, Registered];
    for (name, in_a_graph, function) in [
        ("all_to_all", "all_to_all_in_a_graph", AllToAll),
        ("gather", "gather_in_a_graph", Gather),
        ("scatter", "scatter_in_a_graph", Scatter(0)),
    ] {
        add(name, two, call(function, mixed, mixed), &[("2.28.9", ONE_SIDE), ("2.29.2", FINE)]);
        add(in_a_graph, two, call(function, mixed, mixed).captured(), &[("2.32.7", ONE_SIDE)]);
    }
    add("all_to_all_of_unlike_ranks", two, call(AllToAll, plain, registered), &[("2.32.7", ONE_SIDE)]);

    let broadcast = call(Broadcast, mixed, registered).of(1);
    add("broadcast", two, broadcast, &[("2.23.4", FINE), ("2.24.3", DIRECT), ("2.28.9", DIRECT), ("2.29.2", FINE)]);
    add("broadcast_in_a_graph", two, broadcast.captured(), &[("2.28.9", FINE)]);
    add("broadcast_between_hosts", hosts, broadcast, &[("2.23.4", FINE), ("2.32.7", DIRECT)]);
    add("reduce", two, call(Reduce, plain, windows), &[("2.32.7", FINE)]);
    add("all_gather", two, call(AllGather, plain, registered), &[("2.22.3", FINE), ("2.23.4", DIRECT)]);
    add("all_reduce_of_like_ranks", three, call(AllReduce, mixed, mixed), &[("2.27.7", FINE), ("2.32.7", FINE)]);
    let (in_place, apart) = ([(Registered, 0); 2], [(Registered, 0), (Registered, 1)]);
    add("all_reduce_in_place_on_one_rank", two, placed(AllReduce, in_place, apart), &[("2.32.7", DIRECT)]);
    add("reduce_scatter_of_two", two, call(ReduceScatter, plain, registered), &[("2.32.7", FINE)]);
    add("reduce_scatter_of_three", three, call(ReduceScatter, plain, registered), &[("2.19.4", NVLS)]);

    add("windows_on_one_rank", two, call(AllReduce, windows, registered), &[("2.27.7", WINDOWS)]);
    add("a_bare_window_on_one_rank", two, call(AllReduce, [BareWindow; 2], registered), &[("2.27.7", FINE), ("2.32.7", FINE)]);
    add("one_window_on_one_rank", two, call(AllReduce, [Window, Plain], plain), &[("2.28.9", FINE), ("2.29.2", WINDOWS)]);
    let at = |send, recv| [(Window, send), (Window, recv)];
    add("offsets_in_windows", two, placed(AllGather, at(0, 4), at(0, 5)), &[("2.27.7", OFFSETS)]);
    add("all_gather_in_place", zero, placed(AllGather, at(0, 0), at(1, 0)).of(8), &[("2.27.7", FINE), ("2.32.7", FINE)]);

    let gather = placed(Gather, at(0, 4), at(0, 0));
    add("gather_by_kernel", two, gather, &[("2.32.7", FINE)]);
    add("gather_by_copy_engines", zero, gather, &[("2.28.3", ADDRESS), ("2.32.7", ADDRESS)]);
    add("the_policy_by_name", zero_by_name, gather, &[("2.28.9", FINE), ("2.29.2", ADDRESS)]);
    add("gather_in_place", zero, placed(Gather, at(0, 0), at(1, 0)), &[("2.32.7", FINE)]);
    add("gather_into_a_window", zero, call(Gather, [Plain, Window], plain).of(1), &[("2.28.9", FINE), ("2.29.2", ENGINES)]);
    add("scatter_from_plain_memory", zero, call(Scatter(0), [Plain, Window], windows), &[("2.28.9", ENGINES), ("2.29.2", FINE)]);
    add("scatter_in_place_from_0", zero, placed(Scatter(0), at(0, 0), at(0, 1)), &[("2.32.7", FINE)]);
    add("scatter_in_place_from_1", zero, placed(Scatter(1), at(0, 0), at(0, 1)), &[("2.28.3", MISSED), ("2.32.7", MISSED)]);
}
