//! The CUDA driver and NCCL entry points that `nccl` uses, on host memory, so that tests and
//! examples run without a GPU. It sits beneath the real cudarc and `nccl-sys`. It is a test aid
//! and never a back end: call [`install`] first in each test, or [`install_if_no_gpu`] first in
//! `main`. A [`model`] stands in for each of your own kernels.
//!
//! # Strictness
//!
//! Each stream runs on a thread of its own, and memory is checked when the stream gets to the
//! access. What a GPU would let pass in silence prints a line that starts with `nccl-emulator:`
//! and ends the process with [`VIOLATION_STATUS`]:
//!
//! - an access outside an allocation, after its release, or to another device's memory;
//! - a destroyed stream, event, graph or communicator, or two threads in one communicator;
//! - releasing registered memory, or destroying a communicator that has registrations;
//! - communicating on a suspended or finalized communicator, or on another device's stream;
//! - before NCCL 2.23, receiving into pool memory that a sender in this process cannot reach;
//! - between hosts, a launch after a communicator's last graph was destroyed, where NCCL can hang;
//! - a mix of plain, registered and window memory that the emulated version gets wrong: see below;
//! - a call of NCCL in a forked child, in which the driver's calls fail;
//! - an abort or destroy that is in progress when the exit handlers run, or starts afterwards.
//!
//! With `RUST_BACKTRACE=1` the report shows the call.
//!
//! Fresh memory holds junk. Calls that differ in function or in bytes hang until they are aborted.
//! Of a communicator's ranks in one process, only the last to abort waits for their kernels.
//! A rank's death is an error for peers with another `NCCL_HOSTID`; the others' kernels hang.
//! Ranks in different processes talk over TCP, on loopback unless `NCCL_SOCKET_IFNAME` names
//! another interface. The sockets and their threads belong to the process, not to a communicator.
//!
//! # Garbage
//!
//! A cancelled kernel runs to its end, and so do those queued behind it. The ranks of its host then
//! finish that call on garbage, even if another rank never made it. Each of them that is not
//! cancelled itself passes a collective's garbage on to the other hosts.
//!
//! Calls of equal bytes finish even if they differ in type, operator or root. A message of `u8`
//! matches any type. The root of a broadcast or scatter keeps its own data in all of these cases.
//!
//! Such results are marked, and [`garbage`] finds the mark. A copy, a collective, a message or a
//! kernel's model that reads a marked byte marks all that it then writes, in any process. Any other
//! write clears the mark. Host memory keeps no marks.
//!
//! # Order
//!
//! Work is also checked as it is submitted, so these are reported whatever the timing:
//!
//! | Report | Nothing orders |
//! |---|---|
//! | `use after free` | a free after every access. An access submitted after the free counts too. |
//! | `use before allocation` | an access after its `cuMemAllocAsync`. |
//! | `data race` | two accesses to the same bytes, of which one writes. |
//!
//! The report names both calls, their streams, and the lines of your source that made them. A call
//! in a graph has the line that captured it.
//!
//! Order comes from a stream, an event, the null stream's rules, NCCL's order among one
//! communicator's kernels, and the host's waits: a synchronize, a query that succeeds, a copy to
//! pageable memory, or an NCCL call that waits for kernels. One thread's wait counts for all
//! threads. A graph's nodes count as a sequence. Not checked are the target of a put, the host's
//! own accesses to pinned memory, and races between in-place collectives of one byte, which are
//! barriers.
//!
//! # Kinds of memory
//!
//! A window counts as registered, and one without `NCCL_WIN_COLL_SYMMETRIC` as no more than that.
//! From 2.23.4 a captured call registers all memory from `ncclMemAlloc`. It registers that from
//! `cuMemAlloc` too: between processes on 2.23.4, and later between hosts or under
//! `NCCL_LEGACY_CUDA_REGISTER`.
//!
//! | Report | Versions | When |
//! |---|---|---|
//! | `registered memory on one side only` | from 2.23; between hosts from 2.20 | a message of more than 16 KiB. Parts of an all-to-all, gather or scatter count on 2.28, and later in graphs. |
//! | `disagree on writing directly` | from 2.23 | only some ranks of an all-reduce, all-gather or broadcast have a registered output, or all-reduce in place. On 2.24 to 2.28, and between hosts, the input counts too. |
//! | `disagree on registering memory for NVLS` | from 2.19 | three or more ranks of one host differ in what they registered |
//! | `disagree on which buffers are in windows`, `their offsets` | from 2.27 | an all-reduce, all-gather or reduce-scatter |
//! | `copy engines` | from 2.28 | under CTA policy zero, the ranks' `recvbuff`s are not the same place of a window, even off a gather's root; or a scatter is in place from a root other than 0 |
//!
//! # Faults of some releases
//!
//! A call is reported if NCCL may choose the faulty algorithm under the settings in force.
//!
//! | Report | Versions | When |
//! |---|---|---|
//! | `not aligned to 16 bytes` | before 2.15.5 | such a source of an all-reduce |
//! | `relaxed ordering`, `CollNet` | 2.18.1 | an all-reduce between hosts, unless `NCCL_IB_PCI_RELAXED_ORDERING` was 0 at the first init; or one under `NCCL_COLLNET_ENABLE=1` |
//! | `on one rank scales only` | 2.19.1 to 2.29.3 | `PreMulSum` or `Avg` of some counts above 16 KiB, such as 4097 floats |
//! | `NVLS permutes` | from 2.19.1 | with NVSwitch, an all-gather or reduce-scatter of ranks that are not in PCI order. Each two devices share a PCI switch. |
//! | `peers have not mapped` | 2.23.4 to 2.31 | a call in other segments of a registered range than its first call |
//! | `not aligned to 4 bytes` | 2.27.3 to 2.29.7 | such a source, or part of one, in a window kernel |
//! | `wrong ranges` | 2.28.3 | window kernels in a group, or with parts that are no multiple of 8 bytes |
//! | `does not wait for the kernel` | 2.28.3 to 2.30.4 | a window kernel reads what the stream's kernel just before it wrote |
//! | `did not wait for its peers` | from 2.28.3 | a replay on the copy engines, if the call before it there was their first, and direct |
//! | `starts inside its allocation` | 2.29.2 to 2.30.7 | a put to another host, from or into such a window |
//!
//! # Peer addresses
//!
//! The ranks of one host get addresses for each other's windows. Copies reach those of the same
//! process, and the models of `nccl`'s own kernels reach all. Two such kernels of a rank
//! must be ordered, and must have been awaited when their memory is unmapped.
//!
//! # Hooks
//!
//! [`hold`] keeps a stream back, and [`fail_once`] makes one call of NCCL or the driver fail.
//! [`fail_connection`] makes NCCL cancel a rank's kernels by itself.
//! [`split_into_segments`] makes one allocation stand for several mappings.
//!
//! # The launch queue
//!
//! As on an H100, a stream holds 1021 unfinished launches of kernels or graphs, and the next one
//! blocks its thread. It holds only 25 launches of a graph with NCCL's kernels. Nothing else takes room. While a launch is blocked, so is any call that
//! queries that stream or adds to it, and `cuEventCreate` and `cuStreamCreate` in its context. So
//! does `cuEventQuery`, which is stricter than the driver: it stands for any query that is held up.
//!
//! # Settings
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NCCL_EMULATOR_DEVICES` | How many devices of 1 GiB there are (default 2), unless [`install`] says. `0` is a driver with no GPU. |
//! | `NCCL_EMULATOR_VERSION` | The NCCL version to report, such as `2.15.5`. Later functions are absent. |
//! | `NCCL_EMULATOR_QUEUE` | How many unfinished launches a stream holds (default 1021). |
//! | `NCCL_EMULATOR_ABORT_MS` | How long an abort goes on after it has cancelled the kernels (default 0; about 500 on a GPU). |
//! | `NCCL_EMULATOR_CONNECTIONS_MIB` | How much of its device's memory a rank's first message, all-to-all, gather or scatter takes for good (default 0; about 3,000 on eight H100s). |
//! | `NCCL_EMULATOR_EXIT_WAITS` | With `1` the exit handler waits for the first device's work, as CUDA's can. |
//! | `NCCL_EMULATOR_BLACKWELL` | With `1` the devices are Blackwell's, and not Hopper's. |
//! | `NCCL_EMULATOR_NO_NVLINK` | With `1` the devices have only a PCIe host bridge in common. |
//! | `NCCL_EMULATOR_BUFFERS_SENDS` | With `1`, a send of up to 1 KiB finishes without its receive, as it can on NCCL. |
//! | `NCCL_EMULATOR_NO_POOLS` | With `1` the devices have no memory pools. |
//! | `NCCL_EMULATOR_DRIVER_WAITS` | With `1`, loading a module waits for the device's work. Where a process has several ranks, `cuMemAlloc` or `cuMemHostAlloc` between a thread's init and its first launch is a violation. |
//! | `NCCL_EMULATOR_PEER_STORES` | With `lost`, `garbled` or `slow`, a kernel's stores to another rank's window are that. With `unsupported`, NCCL gives no address for them. |
//! | `NCCL_EMULATOR_FAIL` | `ncclAllReduce=3` makes that function return status 3. `ncclAllReduce=3@2` lets two calls through first. Separate several with commas. |
//!
//! NCCL's own `NCCL_ALGO`, `NCCL_COMM_BLOCKING`, `NCCL_CTA_POLICY`, `NCCL_GRAPH_REGISTER`, `NCCL_HOSTID`,
//! `NCCL_IB_DISABLE`, `NCCL_MULTI_RANK_GPU_ENABLE`, `NCCL_PROTO`, `NCCL_SYM_KERNEL` and
//! `NCCL_SYM_NOWIN_ENABLE` apply too. These stand for hardware:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NCCL_NVLS_ENABLE=1` | NVSwitch. From 2.28.3, a window must get the same offset on all ranks. So must the one that the first collective on copy engines makes. |
//! | `NCCL_MNNVL_ENABLE=1` | Multi-node NVLink. A cancelled kernel's garbage reaches all hosts directly. From 2.28.3, init needs a stack of 8 MiB. |
//!
//! From 2.28.3, `NCCL_CTA_POLICY_ZERO` puts a host's all-gathers and all-to-alls into windows on copy
//! engines. No abort ends those, and before 2.29.7 they fail on the null stream.

mod boundary;
mod caller;
mod cuda;
mod devices;
#[doc(hidden)]
pub mod faults;
mod hooks;
mod install;
mod models;
mod nccl;
mod nvml;
mod settings;
mod user_models;

pub use boundary::{VIOLATION_STATUS, inside_call};
pub use cuda::marks::Garbage;
pub use hooks::{
    FALLIBLE_DRIVER_FUNCTIONS, Failure, Hold, fail_connection, fail_once, garbage, hold, launches,
    split_into_segments,
};
pub use install::{InstallError, has_gpu, install, install_if_no_gpu, is_installed};
pub use user_models::{Input, Launch, Output, model};
