//! The releases of NCCL that have each fault.
//!
//! `nccl` keeps its own ranges, so that a slip in either table shows. They come from NCCL's source,
//! which ends at 2.30.7, and after that from its release notes and from runs on a GPU.

use nccl_sys::Version;

use crate::settings::SETTINGS;

/// A way in which NCCL gives wrong data, hangs or fails where it should work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// That of its constant.
    pub name: &'static str,
    /// The first release that has it, or the oldest that `nccl` supports.
    pub first: Version,
    /// The first release after that which is known not to.
    pub fixed: Option<Version>,
}

impl Fault {
    /// Whether `version` has it.
    pub fn is_in(&self, version: Version) -> bool {
        self.first <= version && self.fixed.is_none_or(|fixed| version < fixed)
    }

    pub(crate) fn is_present(&self) -> bool {
        self.is_in(Version::from_code(SETTINGS.version))
    }
}

/// A release is its minor and patch numbers.
macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident: $first:tt..$($fixed:expr)?;)*) => {
        $($(#[$doc])*
        pub const $name: Fault = Fault {
            name: stringify!($name),
            first: release($first),
            fixed: [$(Some(release($fixed)),)? None][0],
        };)*

        /// Every fault.
        pub const ALL: &[Fault] = &[$($name),*];
    };
}

const fn release((minor, patch): (u32, u32)) -> Version {
    Version::new(2, minor, patch)
}

faults! {
    /// On one host, each end of a message and each rank of a ring or tree decides from its own
    /// registered memory whether data goes straight between the buffers.
    MIXED_REGISTRATION: (23, 4)..;
    /// The same for a message between hosts.
    MIXED_NETWORK_MESSAGE: (20, 3)..;
    /// The same for a ring or tree between hosts.
    MIXED_NETWORK_COLLECTIVE: (24, 3)..;
    /// Ranks with registered memory wait for the others to bind theirs for NVLS.
    MIXED_NVLS: (19, 1)..;
    /// Each rank decides from its own windows whether to run a window kernel.
    MIXED_WINDOWS: (27, 3)..;
    /// Outside a graph, the parts of an all-to-all, gather or scatter go direct like messages.
    UNCHECKED_PARTS: (28, 3)..(29, 2);
    /// On one host too, a ring goes direct only where the input is registered.
    RING_NEEDS_INPUT: (24, 3)..(29, 2);
    /// A capture registers all memory from `cuMemCreate`, as `ncclMemAlloc`'s is.
    CAPTURE_REGISTERS: (23, 4)..;
    /// Between processes of one host, it registers memory from `cuMemAlloc` too.
    CAPTURE_REGISTERS_LEGACY: (23, 4)..(24, 3);
    /// It does so between hosts, and on one under `NCCL_LEGACY_CUDA_REGISTER`.
    CAPTURE_MAY_REGISTER_LEGACY: (24, 3)..;
    /// Peers map only the segments of a registered range that its first call uses.
    SEVERAL_SEGMENTS: (23, 4)..(32, 3);

    /// A window kernel garbles a source that is not aligned to 4 bytes.
    WINDOW_ALIGNMENT: (27, 3)..(30, 3);
    /// Window kernels get groups wrong, and parts that are no multiple of 8 bytes.
    WINDOW_GROUPS: (28, 3)..(28, 7);
    /// A window kernel does not wait for the kernel before it.
    WINDOW_STARTS_EARLY: (28, 3)..(30, 7);
    /// A window kernel is chosen to average floats, but none was built.
    WINDOW_AVERAGE: (30, 3)..(31, 2);
    /// Each rank gives a window its own first free offset, and multicast joins equal offsets.
    WINDOW_OFFSETS: (28, 3)..;
    /// So it is with the window that the first collective on copy engines makes.
    COPY_ENGINE_WINDOW: (28, 3)..;
    /// The copy engines work out a peer's address from this rank's own arguments.
    COPY_ENGINE_ADDRESSES: (28, 3)..;
    /// The first direct call on copy engines leaves in its flags the value that replays wait for.
    COPY_ENGINE_STALE_FLAG: (28, 3)..;
    /// The copy engines get a batch of copies, which the null stream does not take.
    COPY_ENGINE_NULL_STREAM: (28, 3)..(29, 7);
    /// A put to another host counts a window's offsets from the start of its allocation.
    PUT_OFFSET: (29, 2)..(31, 2);
    /// A rank's first one-sided call waits for that of every other rank.
    FIRST_SIGNAL_WAITS: (29, 2)..(31, 2);

    /// A tree all-reduce with the LL128 protocol garbles a source that is not aligned to 16 bytes.
    LL128_ALIGNMENT: (12, 10)..(15, 5);
    /// Between hosts, such an all-reduce crosses the CPU, where relaxed ordering breaks it.
    LL128_RELAXED_ORDERING: (18, 1)..(18, 3);
    /// An all-reduce with CollNet gives wrong sums.
    COLLNET: (18, 1)..(18, 3);
    /// One rank's scaling kernel can stop short of the last elements.
    ONE_RANK_TAIL: (19, 1)..(29, 7);
    /// NVLS takes the parts of an all-gather or reduce-scatter in the order of the PCI tree.
    NVLS_ORDER: (19, 1)..;
    /// A reduce-scatter may take the PAT algorithm, which adds but does not scale.
    PAT_DOES_NOT_SCALE: (32, 7)..;

    /// A sender in the same process writes straight into memory of a pool that it cannot reach.
    DIRECT_WRITE_TO_POOL: (12, 10)..(23, 4);
    /// Several messages to self in one group are paired wrongly.
    MESSAGES_TO_SELF: (12, 10)..(22, 3);
    /// A nonblocking send or receive says that it has launched before it has.
    MESSAGE_SAYS_LAUNCHED: (14, 3)..(24, 3);
    /// A nonblocking launch stays in its thread's group until the next call on its own communicator, other
    /// than for the status. A launch on another then crashes.
    JOB_STAYS_IN_GROUP: (19, 1)..(26, 2);
    /// After a communicator's last graph, network transfers can overtake earlier ones. Older
    /// releases do so too, but `nccl` has no remedy there, so they are let pass.
    PROXY_ORDER: (19, 4)..(24, 3);
    /// The same fault came back.
    PROXY_ORDER_AGAIN: (27, 3)..;
    /// A blocking init searches the topology on the calling thread, recursively.
    DEEP_STACK: (28, 3)..;
    /// An abort frees the communicator although many of its kernels have yet to run.
    ABORT_FREES_EARLY: (32, 7)..;
    /// A parent keeps pointing to the abort flag of a child that failed, and its own abort writes there.
    FAILED_CHILD_STAYS_LINKED: (18, 1)..;
    /// A destroy that is refused leaves a group open, so the thread's later calls launch nothing.
    DESTROY_LEAVES_GROUP: (24, 3)..;
}
