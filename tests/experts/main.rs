//! Dispatch and combine, in this crate's kernels and through NCCL, against the host.

mod failures;
mod launches;
#[path = "../low_latency/numbers.rs"]
#[expect(dead_code, reason = "the sums are another test's")]
mod numbers;
mod routings;
mod step;

use nccl::{Comm, ExpertShape, Experts};
use nccl_harness::fixture::{Fixture, with_fixture};
use nccl_harness::{Options, Result, Suite};

use crate::numbers::Float;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::new();
    routings::register(&mut suite);
    launches::register(&mut suite);
    failures::register(&mut suite);
    suite.run()
}

const FORCE_PATH: &str = "NCCL_RS_FORCE_PATH";

/// Registers `body` for our kernels with flags and in packets, and for NCCL between hosts.
fn on_each_path(
    suite: &mut Suite,
    name: &str,
    body: fn(&Fixture) -> Result,
    options: impl Fn(&mut Options) -> &mut Options,
) {
    for (kernels, path) in [("flags", "direct"), ("packets", "one-shot")] {
        options(suite.case(format!("{kernels}::{name}"), with_fixture(body)))
            .needs_peer_kernels()
            .env(FORCE_PATH, path)
            .env("NCCL_HOSTID", "host")
            .env("NCCL_MULTI_RANK_GPU_ENABLE", 1);
    }
    options(suite.case(format!("nccl::{name}"), with_fixture(body)))
        .env("NCCL_HOSTID", "host-{rank}");
}

/// Makes them, and checks that they take the path of the test.
fn experts<T: Float>(fixture: &Fixture, comm: &Comm, shape: ExpertShape) -> Result<Experts<T>> {
    let experts = fixture.between_barriers(|| Ok(comm.experts(shape)?))?;
    let why_not = comm.all_reduce_paths().why_not.as_ref();
    assert_eq!(
        experts.is_low_latency(),
        why_not.is_none_or(|why| why.starts_with("NCCL was faster"))
    );
    Ok(experts)
}

fn drop_together<T>(fixture: &Fixture, value: T) -> Result {
    fixture.between_barriers(|| {
        drop(value);
        Ok(())
    })
}
