//! Worlds whose fixture takes a known path.

use nccl::{AllReducePath, Comm, DataType, ReduceOp};
use nccl_harness::fixture::{Fixture, with_fixture};
use nccl_harness::{Options, Result, Suite};

pub type Body = fn(&Fixture, AllReducePath) -> Result;

pub const PEER_PATHS: [AllReducePath; 3] = [
    AllReducePath::OneShot,
    AllReducePath::TwoShot,
    AllReducePath::Pipelined,
];

/// Keeps the layouts in which the peer kernels can run, and puts their ranks on one host.
pub fn on_one_host(case: &mut Options) -> &mut Options {
    case.needs_peer_kernels()
        .env("NCCL_HOSTID", "host")
        .env("NCCL_MULTI_RANK_GPU_ENABLE", 1)
}

/// Registers `body` for a fixture whose small sums take `path`.
pub fn case<'s>(
    suite: &'s mut Suite,
    path: AllReducePath,
    name: &str,
    body: Body,
) -> &'s mut Options {
    let is_reproducible = path == AllReducePath::Ordered || name.starts_with("reproducible");
    let label = path.to_string().to_lowercase();
    let case = suite.case(
        format!("{label}::{name}"),
        with_fixture(move |fixture| {
            let paths = fixture.comm.all_reduce_paths();
            let paths = if path == AllReducePath::Direct {
                paths.in_windows()
            } else {
                paths
            };
            assert_eq!(paths.path(DataType::F32, 1, ReduceOp::Sum), path, "{paths}");
            body(fixture, path)
        }),
    );
    case.env("NCCL_RS_FORCE_PATH", label)
        .env("NCCL_RS_REPRODUCIBLE", is_reproducible);
    match PEER_PATHS.contains(&path) || path == AllReducePath::Direct {
        true => on_one_host(case),
        false => case.env("NCCL_HOSTID", "host-{rank}"),
    }
}

#[track_caller]
pub fn assert_path(comm: &Comm, data_type: DataType, count: usize, path: AllReducePath) {
    let paths = comm.all_reduce_paths();
    assert_eq!(paths.path(data_type, count, ReduceOp::Sum), path, "{paths}");
}

/// Makes `calls` and waits for them. On the emulator they fail if one goes to NCCL's all-reduce,
/// unless that is `path`.
pub fn together(
    fixture: &Fixture,
    path: AllReducePath,
    calls: impl FnOnce() -> nccl::Result<()>,
) -> Result {
    let _failure =
        (path != AllReducePath::Nccl).then(|| nccl_emulator::fail_once("ncclAllReduce", 3, 0));
    fixture.together(&fixture.comm, calls)
}

/// As [`together`]. On the emulator so many of the calls take `path`'s kernel for parts, and none another.
pub fn in_parts(
    fixture: &Fixture,
    (path, count): (AllReducePath, usize),
    calls: impl FnOnce() -> nccl::Result<()>,
) -> Result {
    let kernels = [
        (AllReducePath::OneShot, "nccl_rs_one_shot"),
        (AllReducePath::Pipelined, "nccl_rs_pipeline"),
        (AllReducePath::Direct, "nccl_rs_direct"),
    ];
    let expected = kernels
        .map(|(own, name)| nccl_emulator::launches(name) + if own == path { count } else { 0 });
    together(fixture, path, calls)?;
    if nccl_emulator::is_installed() {
        assert_eq!(
            kernels.map(|(_, name)| nccl_emulator::launches(name)),
            expected
        );
    }
    Ok(())
}
