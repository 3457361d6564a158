//! Registering cases.

use nccl::Version;
use nccl_harness::fixture::{Fixture, deadline, with_fixture};
use nccl_harness::{Options, Rank, Result, Suite};

/// Registers `body` under its own path, such as `groups::a_panic_launches_nothing`.
pub fn case(
    suite: &mut Suite,
    body: impl Fn(&Fixture) -> Result + Send + Sync + 'static,
) -> &mut Options {
    named_case(suite, name_of(&body), body)
}

pub fn named_case(
    suite: &mut Suite,
    name: impl Into<String>,
    body: impl Fn(&Fixture) -> Result + Send + Sync + 'static,
) -> &mut Options {
    suite.case(name, with_fixture(body)).timeout(2 * deadline())
}

/// Registers a case that needs no communicator to start from.
pub fn bare_case(
    suite: &mut Suite,
    body: impl Fn(&Rank) -> Result + Send + Sync + 'static,
) -> &mut Options {
    let name = name_of(&body);
    suite
        .case(name, move |rank| body(rank))
        .timeout(2 * deadline())
}

pub fn name_of<F>(function: &F) -> &'static str {
    let path = std::any::type_name_of_val(function);
    path.split_once("::").map_or(path, |(_crate, name)| name)
}

pub fn loaded_is_at_least(minor: u32, patch: u32) -> bool {
    nccl::version().expect("NCCL is loaded") >= Version::new(2, minor, patch)
}
