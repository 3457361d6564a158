//! The kernels that NCCL has for collectives in symmetric windows, and their faults.

use super::comm::Comm;
use super::hardware;
use super::operation::{Arguments, Collective};
use super::reduce::Operator;
use super::registration::look_up;
use crate::boundary::violation;
use crate::cuda::heap::Span;
use crate::cuda::order::Order;
use crate::faults;
use crate::settings::{SETTINGS, variable};

/// Whether NCCL may choose one. That also depends on tuning, so we assume the worst.
pub fn may_run(comm: &Comm, collective: &Collective) -> bool {
    let Arguments {
        function, from, to, ..
    } = collective.arguments;
    let adds = match collective.operator {
        Some(Operator::Sum) => true,
        Some(Operator::Avg) => SETTINGS.version >= 23003,
        _ => false,
    };
    let exists = match function {
        "ncclAllGather" => true,
        "ncclAllReduce" | "ncclReduceScatter" => adds && collective.data_type.is_short_float(),
        _ => false,
    };
    if !exists || comm.size() == 1 || !(comm.is_one_host() || hardware::has_multi_node_nvlink()) {
        return false;
    }
    match [from, to].map(|address| look_up(comm, address).in_window.is_some()) {
        [true, true] => true,
        _ if SETTINGS.version < 22902 => false,
        [false, false] => takes_plain_memory(comm),
        _ => true,
    }
}

fn takes_plain_memory(comm: &Comm) -> bool {
    let is_asked = variable("NCCL_SYM_NOWIN_ENABLE").is_some_and(|value| value != "0")
        || variable("NCCL_SYM_KERNEL").is_some_and(|name| name != "^");
    is_asked && comm.is_alone_in_process()
}

/// Checks the collectives of one launch for which [`may_run`] holds.
pub fn check(collectives: &[&Collective]) {
    for (index, collective) in collectives.iter().enumerate() {
        let Arguments {
            function,
            from,
            bytes,
            ..
        } = collective.arguments;
        let stride = if collective.scatters { bytes } else { 0 };
        if faults::WINDOW_ALIGNMENT.is_present() && !(from | stride as u64).is_multiple_of(4) {
            violation!(
                "a window kernel reads a source of {function} that is not aligned to 4 bytes"
            );
        }
        let is_grouped =
            (collectives[..index].iter()).any(|earlier| earlier.arguments.function == function);
        let has_odd_parts = function != "ncclAllReduce" && bytes % 8 != 0;
        if faults::WINDOW_GROUPS.is_present() && (is_grouped || has_odd_parts) {
            violation!(
                "a window kernel gets wrong ranges for {function}, which is grouped or has parts \
                 that are no multiple of 8 bytes"
            );
        }
    }
}

/// For a window kernel that is about to take its place in `order`, and reads `inputs`.
pub fn check_start(inputs: &[Span], order: &Order) {
    let is_missed = |input: &&Span| order.may_miss(input.address..input.address + input.len as u64);
    if faults::WINDOW_STARTS_EARLY.is_present()
        && let Some(Span { what, .. }) = inputs.iter().find(is_missed)
    {
        violation!("a window kernel does not wait for the kernel that writes the source of {what}");
    }
}
