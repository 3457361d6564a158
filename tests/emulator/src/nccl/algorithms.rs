//! The faults of NCCL's algorithms and protocols.
//!
//! Which of them a call takes depends on the machine and on tuning, so it may take any that the
//! settings allow.

use std::sync::OnceLock;

use super::comm::Comm;
use super::hardware;
use super::operation::{Arguments, Collective};
use super::reduce::Operator;
use super::rendezvous::Member;
use crate::boundary::violation;
use crate::faults;
use crate::settings::{SETTINGS, is_on, variable};

/// Whether a list like `Ring,Tree` or `^LL128;allreduce:Simple` leaves `function` that `choice`.
pub fn allows(list: Option<&str>, function: &str, choice: &str) -> bool {
    let is = |text: &str, name: &str| text.trim().eq_ignore_ascii_case(name);
    let mut parts = list.unwrap_or_default().rsplit(';');
    let names = parts.find_map(|part| match part.split_once(':') {
        Some((prefix, names)) => is(prefix, &function["nccl".len()..]).then_some(names),
        None => Some(part).filter(|names| !names.is_empty()),
    });
    names.is_none_or(|names| {
        let mut listed = names.trim_start_matches('^').split(',');
        listed.any(|name| is(name, choice)) != names.starts_with('^')
    })
}

/// NCCL reads the variable in the process's first init, and never again.
pub fn has_relaxed_ordering() -> bool {
    static IS_RELAXED: OnceLock<bool> = OnceLock::new();
    *IS_RELAXED.get_or_init(|| {
        if !faults::LL128_RELAXED_ORDERING.is_present() || is_on("NCCL_IB_DISABLE") {
            return false;
        }
        crate::install::load_verbs();
        variable("NCCL_IB_PCI_RELAXED_ORDERING").as_deref() != Some("0")
    })
}

/// For a collective that runs neither as a window kernel nor on the copy engines.
pub fn check(comm: &Comm, collective: &Collective) {
    match collective.arguments.function {
        _ if comm.size() == 1 => check_one_rank(collective),
        "ncclAllReduce" => check_all_reduce(comm, collective.arguments),
        "ncclAllGather" | "ncclReduceScatter" => check_nvls_order(comm, collective.arguments),
        _ => {}
    }
}

fn variable_allows(name: &str, function: &str, choice: &str) -> bool {
    allows(variable(name).as_deref(), function, choice)
}

/// Each block's share is rounded down to whole elements, and then up to 16 bytes.
fn check_one_rank(collective: &Collective) {
    let Arguments {
        function,
        from,
        to,
        bytes,
        count,
        ..
    } = collective.arguments;
    let scales = match collective.operator {
        Some(Operator::PreMulSum(_)) => true,
        // It multiplies floats by one, which in place changes nothing.
        Some(Operator::Avg) => collective.data_type.is_float() && from != to,
        _ => false,
    };
    let blocks = bytes.div_ceil(16 << 10).clamp(1, 32);
    let written = blocks * (count / blocks * (bytes / count)).next_multiple_of(16);
    if faults::ONE_RANK_TAIL.is_present() && scales && written < bytes {
        violation!("{function} on one rank scales only {written} of its {bytes} bytes");
    }
}

fn check_all_reduce(comm: &Comm, Arguments { function, from, .. }: Arguments) {
    let may_be_ll128_tree = || {
        variable_allows("NCCL_ALGO", function, "Tree")
            && variable_allows("NCCL_PROTO", function, "LL128")
    };
    if faults::LL128_ALIGNMENT.is_present() && from % 16 != 0 && may_be_ll128_tree() {
        violation!("LL128 meets an all-reduce's source that is not aligned to 16 bytes");
    }
    if comm.is_one_host() {
        return;
    }
    if has_relaxed_ordering() && may_be_ll128_tree() {
        violation!(
            "LL128 crosses the CPU with relaxed ordering: NCCL_IB_PCI_RELAXED_ORDERING was not 0 \
             at the first init"
        );
    }
    if faults::COLLNET.is_present() && is_on("NCCL_COLLNET_ENABLE") {
        violation!("CollNet gives wrong sums in this release");
    }
}

fn check_nvls_order(comm: &Comm, arguments: Arguments) {
    let function = arguments.function;
    let may_use_nvls = hardware::has_nvls()
        && comm.size() > 2
        && (comm.is_one_host() || hardware::has_multi_node_nvlink())
        && comm.config.allows_nvls
        && arguments.allows_nvls
        && variable_allows("NCCL_ALGO", function, "NVLS");
    if faults::NVLS_ORDER.is_present() && may_use_nvls && !is_in_tree_order(comm.members()) {
        violation!("NVLS permutes the parts of {function}: the ranks are not in PCI order");
    }
}

/// Here each two devices share a PCI switch. From 2.22.3 the branches of NCCL's tree stand in the
/// order of their first ranks, and before that in the order of their bus ids.
fn is_in_tree_order(members: &[Member]) -> bool {
    let are_consecutive = |branch: fn(&Member) -> (u64, i32)| {
        let mut runs = Vec::from_iter(members.iter().map(branch));
        runs.dedup();
        (1..runs.len()).all(|run| !runs[..run].contains(&runs[run]))
    };
    let mut hosts = members.chunk_by(|one, next| one.host() == next.host());
    are_consecutive(|member| (member.host(), 0))
        && are_consecutive(|member| (member.host(), member.device() / 2))
        && (SETTINGS.version >= 22203 || hosts.all(|host| host.is_sorted_by_key(Member::device)))
}
