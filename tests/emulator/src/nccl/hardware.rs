//! What NCCL does only with several GPUs in a process, NVSwitch, multi-node NVLink or copy engines.

use std::ops::Range;

use super::Result;
use super::comm::Comm;
use super::operation::{Collective, Operation};
use super::registration::look_up;
use super::rendezvous::Member;
use super::status::{Status, refuse};
use crate::boundary::{Handle, violation};
use crate::cuda::heap::{self, Span};
use crate::cuda::pool;
use crate::cuda::stream::{Kind, Stream};
use crate::faults;
use crate::settings::{SETTINGS, is_on, variable};

const SEARCH_STACK_BYTES: usize = 8 << 20;
const WINDOW_GRANULARITY: u64 = 2 << 20;
/// Stands for the window through which the copy engines signal.
const OWN_WINDOW: Handle = 0;

/// Whether the GPUs are on NVSwitch, and have multicast.
pub fn has_nvls() -> bool {
    is_on("NCCL_NVLS_ENABLE")
}

pub fn is_blackwell() -> bool {
    is_on("NCCL_EMULATOR_BLACKWELL")
}

/// Whether all hosts are one NVLink domain.
pub fn has_multi_node_nvlink() -> bool {
    is_on("NCCL_MNNVL_ENABLE")
}

/// From 2.24, a collective that has no tree no longer falls back to the ring. In 2.32, a list for
/// all-reduce alone leaves the others nothing.
pub fn require_algorithm(function: &str) -> Result {
    let needs_ring = ["AllGather", "Bcast", "Broadcast", "Reduce", "ReduceScatter"];
    let lacks_ring = match variable("NCCL_ALGO")
        .map(|list| list.to_lowercase())
        .as_deref()
    {
        Some("tree") => SETTINGS.version >= 22400,
        Some("allreduce:tree") => SETTINGS.version >= 23200,
        _ => false,
    };
    if lacks_ring && needs_ring.contains(&&function["nccl".len()..]) {
        return refuse(
            Status::INVALID_USAGE,
            "NCCL_ALGO leaves this collective no algorithm",
        );
    }
    Ok(())
}

/// A sender in the same process may store straight into `output`.
pub fn check_direct_write(comm: &Comm, senders: &[Member], output: Span) {
    let is_disabled =
        is_on("NCCL_P2P_DISABLE") || SETTINGS.version >= 21212 && is_on("NCCL_P2P_DIRECT_DISABLE");
    if !faults::DIRECT_WRITE_TO_POOL.is_present()
        || is_disabled
        || !heap::find(output.address).is_some_and(|found| found.is_pooled)
    {
        return;
    }
    let process = comm.members()[comm.rank()].process;
    for sender in senders.iter().filter(|sender| sender.process == process) {
        if !pool::is_reachable(comm.device, sender.device()) {
            violation!(
                "illegal address: in {}, device {} wrote to the pool of device {}, to which it has \
                 no access",
                output.what,
                sender.device(),
                comm.device
            );
        }
    }
}

/// For a blocking init.
pub fn check_stack() {
    if !faults::DEEP_STACK.is_present() || !has_multi_node_nvlink() {
        return;
    }
    let (mut attributes, mut bytes) = (std::mem::MaybeUninit::uninit(), 0);
    // SAFETY: the attributes are read and destroyed only once they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstacksize(attributes.as_ptr(), &mut bytes);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    if bytes < SEARCH_STACK_BYTES {
        violation!("stack overflow: a communicator was made on a stack of {bytes} bytes");
    }
}

/// Each rank gives a window the first gap among its own.
fn take_offset(comm: &Comm, window: Handle, len: usize) -> u64 {
    let (mut state, len) = (
        comm.state(),
        (len as u64).next_multiple_of(WINDOW_GRANULARITY),
    );
    let mut windows = std::mem::take(&mut state.multicast);
    windows.retain(|(handle, _)| *handle == OWN_WINDOW || state.registrations.contains_key(handle));
    windows.sort_by_key(|(_, taken)| taken.start);
    let skip = |start: u64, (_, taken): &(Handle, Range<u64>)| match start + len <= taken.start {
        true => start,
        false => taken.end,
    };
    let start = windows.iter().fold(0, skip);
    windows.push((window, start..start + len));
    state.multicast = windows;
    start
}

/// Multicast joins the memory that the ranks have at one offset.
pub fn compare_offsets(comm: &Comm, window: &str, start: u64) -> Result {
    let starts = comm.all_gather(window, &[start])?.concat();
    if starts.iter().any(|&other| other != start) {
        violation!("the ranks bound {window} to different multicast offsets: {starts:?}");
    }
    Ok(())
}

/// Every window takes an offset, but only a symmetric one is used through multicast.
pub fn bind_multicast(comm: &Comm, window: Handle, len: usize, is_symmetric: bool) -> Result {
    if faults::WINDOW_OFFSETS.is_present() && has_nvls() {
        let start = take_offset(comm, window, len);
        if is_symmetric {
            compare_offsets(comm, "one window", start)?;
        }
    }
    Ok(())
}

/// For a launch on the copy engines. The first makes NCCL's own window, and gets its offset.
pub fn bind_own_window(comm: &Comm) -> Option<u64> {
    let is_first = || (comm.state().multicast.iter()).all(|(handle, _)| *handle != OWN_WINDOW);
    (faults::COPY_ENGINE_WINDOW.is_present() && has_nvls() && is_first())
        .then(|| take_offset(comm, OWN_WINDOW, 1))
}

/// Such an operation is copies and waits in the stream, with no kernel to read the abort flag.
pub fn uses_copy_engines(comm: &Comm, operation: &Operation) -> bool {
    let is_in_window = |output: Span| {
        matches!(output.what, "ncclAllGather" | "ncclAlltoAll")
            && look_up(comm, output.address).in_window.is_some()
    };
    let is_large_all_gather = matches!(operation, Operation::Collective(Collective { arguments, .. })
        if arguments.function == "ncclAllGather" && arguments.count > 8 << 20);
    let is_unasked = is_large_all_gather && SETTINGS.version >= 22902 && is_blackwell();
    SETTINGS.version >= 22803
        && comm.size() > 1
        && (comm.config.prefers_copy_engines || is_unasked)
        && comm.is_one_host()
        && operation.output().is_some_and(is_in_window)
}

pub fn number_copy_launch(comm: &Comm) -> u64 {
    let mut state = comm.state();
    state.copy_launches += 1;
    state.copy_launches
}

/// A rank says that it is ready with its launch's number, and in a replay with 1.
pub fn check_copy_flag(comm: &Comm, number: u64, is_captured: bool) {
    let before = std::mem::replace(
        &mut comm.state().copy_flag,
        if is_captured { 0 } else { number },
    );
    if faults::COPY_ENGINE_STALE_FLAG.is_present() && is_captured && before == 1 {
        violation!("a replay on the copy engines did not wait for its peers to be ready");
    }
}

/// For a launch on the copy engines.
pub fn check_copy_stream(stream: &Stream) -> Result {
    if faults::COPY_ENGINE_NULL_STREAM.is_present() && stream.kind == Kind::Null {
        return refuse(
            Status::CUDA_ERROR,
            "the null stream takes no batch of copies",
        );
    }
    Ok(())
}
