//! The builder's options: the loaded NCCL takes each one, or it is an error.

use nccl::{
    CommBuilder, CtaPolicy, Error, GraphUsage, HostCftMode, NvlsHostMode, UniqueId, Version,
};
use nccl_harness::fixture::{Fixture, assert_fails, builder};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, each_is_taken_or_refused_by_version).gpu_layouts("p2,t2", why::SLOW);
    case(suite, bad_values_are_refused)
        .emulator_only(why::HOST_ONLY)
        .on("p2");
}

type Setter = fn(CommBuilder) -> CommBuilder;

/// Each option's name, and the first NCCL 2 whose `ncclConfig_t` has it.
pub const OPTIONS: &[(&str, (u32, u32), Setter)] = &[
    ("cga_cluster_size", (17, 1), |b| b.cga_cluster_size(2)),
    ("min_ctas", (17, 1), |b| b.min_ctas(2)),
    ("max_ctas", (17, 1), |b| b.max_ctas(4)),
    ("net_name", (17, 1), |b| b.net_name("Socket")),
    ("split_share", (18, 1), |b| b.split_share(true)),
    ("traffic_class", (26, 2), |b| b.traffic_class(0)),
    ("name", (27, 3), |b| b.name("every option")),
    ("collnet_enable", (27, 3), |b| b.collnet_enable(false)),
    ("cta_policy", (27, 3), |b| {
        b.cta_policy(CtaPolicy::Efficiency)
    }),
    ("shrink_share", (27, 3), |b| b.shrink_share(true)),
    ("nvls_ctas", (27, 3), |b| b.nvls_ctas(4)),
    ("channels_per_net_peer", (28, 3), |b| {
        b.channels_per_net_peer(2)
    }),
    ("nvlink_centric_sched", (28, 3), |b| {
        b.nvlink_centric_sched(false)
    }),
    ("graph_usage_mode", (29, 2), |b| {
        b.graph_usage_mode(GraphUsage::Mixed)
    }),
    ("rma_contexts", (29, 2), |b| b.rma_contexts(1)),
    ("max_p2p_peers", (30, 3), |b| b.max_p2p_peers(2)),
    ("graph_stream_ordering", (30, 7), |b| {
        b.graph_stream_ordering(true)
    }),
    ("launch_order_implicit", (31, 2), |b| {
        b.launch_order_implicit(false)
    }),
    ("rma_signals", (31, 2), |b| b.rma_signals(1)),
    ("rma_eager_init", (31, 2), |b| b.rma_eager_init(false)),
    ("host_cft_mode", (31, 2), |b| {
        b.host_cft_mode(HostCftMode::Disable)
    }),
    ("nvls_host_mode", (32, 7), |b| {
        b.nvls_host_mode(NvlsHostMode::Disable)
    }),
];

/// The communicator with all the options that are taken also meets through several ids.
pub fn each_is_taken_or_refused_by_version(fixture: &Fixture) -> Result {
    let (loaded, mut taken) = (nccl::version()?, builder());
    let ids = (0..fixture.size().min(2)).map(|_| fixture.share_id(UniqueId::new));
    let ids = ids.collect::<Result<Vec<_>>>()?;
    let init = |options: CommBuilder| {
        options.init_scalable(fixture.stream.clone(), &ids, fixture.rank(), fixture.size())
    };
    for &(option, (minor, patch), set) in OPTIONS {
        let needs = Version::new(2, minor, patch);
        if loaded >= needs {
            taken = set(taken);
        } else {
            assert_fails(
                init(set(builder())),
                format!("`{option}` needs NCCL {needs}, but {loaded} is loaded"),
            );
        }
    }
    let comm = init(taken)?;
    fixture.assert_usable(&comm)?;
    fixture.close(comm)
}

fn bad_values_are_refused(fixture: &Fixture) -> Result {
    let alone =
        |options: CommBuilder| options.init(fixture.stream.clone(), &UniqueId::new()?, 0, 1);
    let problem = format!("`max_ctas` is {} but can be at most {}", u32::MAX, i32::MAX);
    assert_fails(alone(builder().max_ctas(u32::MAX)), problem);
    assert_fails(
        alone(builder().name("a\0b")),
        "`name` holds a NUL character",
    );
    let error = assert_fails(alone(builder().min_ctas(8).max_ctas(4)), "min/max");
    assert!(matches!(error, Error::Nccl { code: 4, .. }));
    // NCCL refuses a minimum that comes without a maximum.
    Ok(alone(builder().min_ctas(8))?.close()?)
}
