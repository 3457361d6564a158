//! The setters of NCCL's own options, and the versions that know them.

use nccl_sys::Version;

use super::builder::CommBuilder;
use super::config::{CtaPolicy, GraphUsage, HostCftMode, NvlsHostMode, Setting};

macro_rules! options {
    ($($(#[$doc:meta])* $method:ident($type:ty) -> $field:ident since $minor:literal, $patch:literal;)*) => {
        /// NCCL's own options.
        impl CommBuilder {$(
            $(#[$doc])*
            #[doc = concat!("\n\nSets `", stringify!($field), "`, which needs NCCL 2.", $minor, ".", $patch, ".")]
            pub fn $method(mut self, value: $type) -> Self {
                let since = Version::new(2, $minor, $patch);
                let title = concat!("the option `", stringify!($method), "`");
                let setting = Setting { title, since, value: value as i64, field: |raw| &mut raw.$field };
                self.config.settings.insert(stringify!($method), setting);
                self
            }
        )*}
    };
}

options! {
    /// The size of the thread-block clusters of NCCL's kernels, 0 to 8.
    #[doc(alias = "cgaClusterSize")]
    cga_cluster_size(u32) -> cgaClusterSize since 17, 1;
    /// The fewest thread blocks that a kernel uses.
    #[doc(alias = "minCTAs")]
    min_ctas(u32) -> minCTAs since 17, 1;
    /// The most thread blocks that a kernel uses, to leave room for compute.
    #[doc(alias = "maxCTAs")]
    max_ctas(u32) -> maxCTAs since 17, 1;
    /// Whether communicators split from this one share its resources. They then also share its
    /// lock, and a failure of one is a failure of all.
    #[doc(alias = "splitShare")]
    split_share(bool) -> splitShare since 18, 1;
    /// The network's traffic class, whose meaning is the network plugin's.
    #[doc(alias = "trafficClass")]
    traffic_class(u32) -> trafficClass since 26, 2;
    /// Whether reductions may run in the network's switches.
    #[doc(alias = "collnetEnable")]
    collnet_enable(bool) -> collnetEnable since 27, 3;
    /// How NCCL trades speed against the share of the GPU that it takes.
    #[doc(alias = "CTAPolicy")]
    cta_policy(CtaPolicy) -> CTAPolicy since 27, 3;
    /// As [`split_share`](Self::split_share), for communicators shrunk from this one.
    #[doc(alias = "shrinkShare")]
    shrink_share(bool) -> shrinkShare since 27, 3;
    /// The thread blocks that NVLink SHARP kernels use.
    #[doc(alias = "nvlsCTAs")]
    nvls_ctas(u32) -> nvlsCTAs since 27, 3;
    /// The channels used for sends and receives with each peer on the network.
    #[doc(alias = "nChannelsPerNetPeer")]
    channels_per_net_peer(u32) -> nChannelsPerNetPeer since 28, 3;
    /// Whether kernels are scheduled with NVLink in mind.
    #[doc(alias = "nvlinkCentricSched")]
    nvlink_centric_sched(bool) -> nvlinkCentricSched since 28, 3;
    /// How the program will use CUDA graphs. With anything but the default, `Mixed`, this crate
    /// orders a [`Graph`](crate::Graph)'s replays in NCCL's place: the next direct call then waits
    /// on the host for the replay to finish.
    #[doc(alias = "graphUsageMode")]
    graph_usage_mode(GraphUsage) -> graphUsageMode since 29, 2;
    /// The number of contexts for one-sided operations.
    #[doc(alias = "numRmaCtx")]
    rma_contexts(u32) -> numRmaCtx since 29, 2;
    /// The most peers that a rank exchanges messages with at once.
    #[doc(alias = "maxP2pPeers")]
    max_p2p_peers(u32) -> maxP2pPeers since 30, 3;
    /// Whether NCCL orders the captured kernels of one communicator across streams. If not, this
    /// crate does, as for [`graph_usage_mode`](Self::graph_usage_mode).
    #[doc(alias = "graphStreamOrdering")]
    graph_stream_ordering(bool) -> graphStreamOrdering since 30, 7;
    /// Whether NCCL orders the kernels of the communicators on one GPU as the host launched them.
    #[doc(alias = "launchOrderImplicit")]
    launch_order_implicit(bool) -> launchOrderImplicit since 31, 2;
    /// The number of signals for one-sided operations.
    #[doc(alias = "numRmaSig")]
    rma_signals(u32) -> numRmaSig since 31, 2;
    /// Whether one-sided operations are set up with the communicator rather than on first use.
    #[doc(alias = "rmaEagerInit")]
    rma_eager_init(bool) -> rmaEagerInit since 31, 2;
    /// Whether NCCL sets up its host-side CFT support.
    #[doc(alias = "hostCftMode")]
    host_cft_mode(HostCftMode) -> hostCftMode since 31, 2;
    /// Which host-side parts of NVLink SHARP NCCL may use.
    #[doc(alias = "nvlsHostMode")]
    nvls_host_mode(NvlsHostMode) -> nvlsHostMode since 32, 7;
}

impl CommBuilder {
    /// The network plugin to use, such as `Socket` or `IB`.
    ///
    /// Sets `netName`, which needs NCCL 2.17.1.
    #[doc(alias = "netName")]
    pub fn net_name(mut self, name: impl Into<String>) -> Self {
        self.config.net_name = Some(name.into());
        self
    }

    /// The communicator's name in NCCL's logs and in profilers.
    ///
    /// Sets `commName`, which needs NCCL 2.27.3.
    #[doc(alias = "commName")]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.name = Some(name.into());
        self
    }
}
