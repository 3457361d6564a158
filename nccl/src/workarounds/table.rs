//! The one table of NCCL's faults. `nccl-doctor` compiles this file too.

use std::fmt;

use nccl_sys::Version;

use super::variables::Variables;

macro_rules! table {
    ($($fault:ident, $($first:tt..$($fixed:expr)?),+; if $applies:expr; $condition:literal, $cure:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Fault { $($fault,)* }

        pub(crate) const TABLE: &[Row] = &[$(Row {
            fault: Fault::$fault,
            releases: &[$((release($first), [$(Some(release($fixed)),)? None][0])),+],
            applies: $applies,
            condition: $condition,
            cure: $cure,
        },)*];
    };
}

// A release is its minor and patch numbers, and a range ends at the first without the fault.
table! {
    MixedKinds, (19, 1)..;
    if |setup| setup.ranks > 1;
    "A message, or a part of a gather, scatter or all-to-all, has registered memory at only one end. So has a broadcast from plain into registered memory.",
    "Registered memory above 16 KiB is staged, and a broadcast's root copies first.";

    MixedKindsInSmallMessages, (19, 1)..;
    if |setup| setup.sets_any(&["NCCL_P2P_LL_THRESHOLD", "NCCL_P2P_NET_CHUNKSIZE", "NCCL_CHUNK_SIZE"]);
    "The same below 16 KiB, with a variable that changes the protocol of messages.",
    "Registered memory of any size is staged.";

    MixedKindsInParts, (19, 1)..(29, 2);
    if |setup| setup.ranks > 1;
    "The same in a gather, scatter or all-to-all outside a graph, which later releases check.",
    "Those are staged too.";

    CaptureRegisters, (23, 4)..;
    if |setup| setup.ranks > 1;
    "The same in a graph, whose capture registers memory from `cuMemCreate`, `ncclMemAlloc` or `cudaMalloc`.",
    "In a capture, such memory is staged too.";

    PartOfAllocation, (23, 4)..(32, 3);
    if |_| true;
    "Registered memory spans several of the driver's allocations, and peers map only some.",
    "`register` refuses the range.";

    WindowInsideAllocation, (29, 2)..(31, 2);
    if |_| true;
    "A put to another host comes from a window that starts inside its allocation.",
    "`register` refuses the range.";

    WindowKernels, (27, 3)..(29, 2);
    if |_| true;
    "Window kernels get misaligned buffers wrong, on 2.28.3 groups and odd sizes too, and from 2.28.3 can start too early.",
    "They are given up: a window acts as registered memory, and its `kind()` says so.";

    MisalignedWindows, (29, 2)..(30, 3);
    if |setup| setup.ranks > 1;
    "A window kernel reads a buffer, or a rank's part of one, that is not aligned to 4 bytes.",
    "The buffer is staged.";

    WindowKernelsStartEarly, (29, 2)..(30, 7);
    if |setup| setup.ranks > 1 && setup.gpu >= 9;
    "From Hopper on, a window kernel does not wait for the kernel before it.",
    "An empty kernel is launched between them.";

    WindowKernelsOnPlainMemory, (29, 2)..(30, 7);
    if |setup| setup.ranks > 1
        && (setup.variables.differs_from("NCCL_SYM_NOWIN_ENABLE", "0") || setup.variables.differs_from("NCCL_SYM_KERNEL", "^"));
    "`NCCL_SYM_NOWIN_ENABLE` or `NCCL_SYM_KERNEL` brings the faults of window kernels to plain memory.",
    "Init refuses it. Unset both.";

    NoAverageInWindows, (30, 3)..(32, 7);
    if |setup| setup.ranks > 1;
    "An all-reduce averages floats in a window, for which there is no kernel.",
    "The same factor is passed as a `PreMulSum`.";

    WindowOffsets, (28, 3)..;
    if |setup| setup.ranks > 1;
    "A window is made while some ranks hold one that others have dropped, and NVLS joins the wrong memory.",
    "The new memory is plain, and the log says why.";

    CopyEngineWindow, (29, 2)..;
    if |setup| setup.ranks > 1 && setup.has_nvls() && setup.may_use_copy_engines();
    "The same for the window that NCCL makes in its first collective on copy engines.",
    "A dropped window is freed only by the next window's allocation, once all ranks have dropped it, or with the communicator.";

    CopyEngineParts, (28, 3)..;
    if |setup| setup.may_ask_for_copy_engines;
    "Copy engines run a gather out of place, or a scatter in place from a root other than 0.",
    "It runs as sends and receives.";

    CopyEngineScatter, (28, 3)..(29, 2);
    if |setup| setup.may_ask_for_copy_engines;
    "Copy engines run a scatter out of place.",
    "It runs as sends and receives.";

    CopyEnginesStartEarly, (29, 2)..;
    if |setup| setup.ranks > 1
        && (setup.may_ask_for_copy_engines || setup.may_use_copy_engines() && setup.sets_any(&["NCCL_SYM_CE_THRESHOLD"]));
    "A replay on copy engines that follows their first direct call writes to peers that are not ready.",
    "In a capture, an all-gather, all-to-all, gather or scatter into a window is staged, and so runs as a kernel.";

    LargeGathersStartEarly, (29, 2)..;
    if |setup| setup.ranks > 1 && setup.may_use_copy_engines();
    "The same on Blackwell, where an all-gather of more than 8 MiB from each rank uses them unasked.",
    "The same, for that all-gather.";

    CopyEnginesOnDefaultStream, (28, 3)..(29, 7);
    if |setup| setup.may_use_copy_engines();
    "Copy engines fail on the default stream.",
    "Calls on that stream go through a private one.";

    CopyEnginesIgnoreAborts, (28, 3)..;
    if |_| true;
    "No abort ends a collective on copy engines, or a `wait_signal`.",
    "`regroup` gives `Timeout` and does not reuse the stuck stream.";

    FirstSignalWaits, (29, 2)..(31, 2);
    if |setup| setup.ranks > 1;
    "A rank's first one-sided call waits for that of every other rank.",
    "The first window's allocation makes that call on all ranks.";

    NvlsOrder, (19, 1)..;
    if |setup| setup.has_nvls() && setup.ranks > 2;
    "NVLS permutes the parts of an all-gather or reduce-scatter, since a host's ranks are not in the PCI order of their GPUs.",
    "They run as a group of broadcasts or reduces.";

    NvlsOrderBetweenHosts, (21, 5)..;
    if |setup| setup.has_nvls() && (3..=32).contains(&setup.ranks) && setup.variables.get("NCCL_MNNVL_ENABLE") != "0";
    "Over multi-node NVLink, NVLS permutes those parts unless each host's ranks are consecutive and in the PCI order of their GPUs.",
    "Init refuses it. Order the ranks so, or set `NCCL_NVLS_ENABLE=0`.";

    MisalignedLl128, (12, 10)..(15, 5);
    if |setup| setup.ranks > 1;
    "The LL128 protocol garbles an all-reduce's source that is not aligned to 16 bytes.",
    "The source is staged.";

    RelaxedOrdering, (18, 1)..(18, 3);
    if |setup| setup.variables.get("NCCL_IB_PCI_RELAXED_ORDERING") != "0" && setup.variables.get("NCCL_IB_DISABLE") != "1";
    "Between hosts, the LL128 protocol goes wrong where InfiniBand reorders writes.",
    "Init sets `NCCL_IB_PCI_RELAXED_ORDERING=0`. If it has another value or NCCL may have read it already, init refuses ranks that may be on several hosts. Set it to 0 yourself then.";

    CollNet, (18, 1)..(18, 3);
    if |setup| setup.ranks > 1 && setup.variables.get("NCCL_COLLNET_ENABLE") == "1";
    "CollNet gives wrong sums.",
    "Init refuses it. Unset `NCCL_COLLNET_ENABLE`.";

    ScalingOnOneRank, (19, 1)..(29, 7);
    if |setup| setup.ranks == 1;
    "On one rank, `Avg` and `PreMulSum` can leave the last elements unwritten.",
    "`Avg` runs as `Sum`, and `PreMulSum` as two calls.";

    NoFp8ScalingOnOneRank, (24, 3)..;
    if |setup| setup.ranks == 1;
    "On one rank, there is no kernel to scale fp8.",
    "`Avg` runs as `Sum`, and `PreMulSum` is refused.";

    PatDoesNotScale, (31, 2)..;
    if |_| true;
    "Between hosts, the PAT algorithm gives the plain sum for a reduce-scatter's `Avg` or `PreMulSum`.",
    "That algorithm is ruled out for the call.";

    MessagesToSelf, (12, 10)..(22, 3);
    if |_| true;
    "A group's messages to self are paired with the wrong receives.",
    "This crate copies them.";

    CommunicatorsInTurn, (12, 10)..(26, 2);
    if |setup| setup.ranks > 1;
    "A group launches its communicators in the order of its calls, so a peer may make them one by one.",
    "On one stream, each waits for the ordered sums of those before it.";

    WritesToPeerPools, (12, 10)..(23, 4);
    if |setup| setup.ranks > 1
        && setup.variables.get("NCCL_P2P_DISABLE") != "1"
        && (setup.version < release((12, 12)) || setup.variables.get("NCCL_P2P_DIRECT_DISABLE") != "1");
    "With several GPUs in one process, a kernel faults on its peer's pool memory.",
    "Init opens each GPU's default and current pool to the others, for the life of the process.";

    LastGraphEnds, (19, 4)..(24, 3), (27, 3)..;
    // The graph would block a borrowed communicator's destroy, and in that mode wait for other ranks.
    if |setup| setup.ranks > 1 && !setup.is_borrowed && setup.variables.get("NCCL_LAUNCH_MODE") != "GROUP";
    "Between hosts, the calls that follow the end of a communicator's last graph can hang.",
    "An empty graph is kept from the first capture on.";

    AbortFreesEarly, (31, 2)..;
    if |_| true;
    "An abort frees the communicator while its queued kernels have yet to run. They then fault, and the process loses the GPU.",
    "The abort cancels them, and frees once they have ended.";
}

const fn release((minor, patch): (u32, u32)) -> Version {
    Version::new(2, minor, patch)
}

pub(crate) struct Row {
    pub fault: Fault,
    /// The first release that has it, and the first that does not.
    pub releases: &'static [(Version, Option<Version>)],
    applies: fn(&Setup<'_>) -> bool,
    pub condition: &'static str,
    pub cure: &'static str,
}

impl Fault {
    pub(crate) fn is_in(self, version: Version) -> bool {
        let holds = |&(first, fixed): &(_, Option<_>)| {
            first <= version && fixed.is_none_or(|fixed| version < fixed)
        };
        TABLE[self as usize].releases.iter().any(holds)
    }

    /// The fault and its cure, for a user of `version`.
    pub(crate) fn explain(self, version: Version) -> String {
        let Row {
            condition, cure, ..
        } = &TABLE[self as usize];
        format!("NCCL {version} has a fault. {condition} {cure}")
    }
}

/// What decides whether a communicator can meet a fault.
pub(crate) struct Setup<'s> {
    pub version: Version,
    pub ranks: usize,
    /// The GPU's major compute capability.
    pub gpu: i32,
    pub has_multicast: bool,
    pub variables: &'s Variables,
    pub is_borrowed: bool,
    pub may_ask_for_copy_engines: bool,
}

impl Setup<'_> {
    fn sets_any(&self, names: &[&str]) -> bool {
        names
            .iter()
            .any(|name| !self.variables.get(name).is_empty())
    }

    fn has_nvls(&self) -> bool {
        self.has_multicast && self.variables.get("NCCL_NVLS_ENABLE") != "0"
    }

    /// From 2.29 NCCL chooses them unasked on Blackwell.
    fn may_use_copy_engines(&self) -> bool {
        self.may_ask_for_copy_engines || self.version >= release((29, 0)) && self.gpu >= 10
    }
}

/// The faults that one communicator can meet.
#[derive(Clone, Copy)]
pub(crate) struct Workarounds(u64);

impl Workarounds {
    pub(crate) fn resolve(setup: &Setup<'_>) -> Self {
        let is_met = |row: &&Row| row.fault.is_in(setup.version) && (row.applies)(setup);
        Self(
            TABLE
                .iter()
                .filter(is_met)
                .map(|row| 1 << row.fault as u32)
                .sum(),
        )
    }

    #[inline]
    pub(crate) fn has(self, fault: Fault) -> bool {
        self.0 >> fault as u32 & 1 == 1
    }

    pub(crate) fn without(self, fault: Fault) -> Self {
        Self(self.0 & !(1 << fault as u32))
    }
}

impl fmt::Debug for Workarounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = TABLE.iter().map(|row| row.fault);
        f.debug_list()
            .entries(faults.filter(|&fault| self.has(fault)))
            .finish()
    }
}
