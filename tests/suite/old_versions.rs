//! An NCCL that lacks a function gives the same results through a fallback, or a clear error.

use std::collections::BTreeSet;

use nccl::{Barrier, CtaPolicy, ReduceOp, Version};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::{loaded_is_at_least, named_case};
use crate::{bad_input, options, programs, splitting};

pub fn register(suite: &mut Suite) {
    let mut add = |version: Version, layouts, name: &str, body: fn(&Fixture) -> Result| {
        let checked = move |fixture: &Fixture| {
            assert_eq!(nccl::version()?, version);
            body(fixture)
        };
        named_case(suite, format!("old_versions::{version}::{name}"), checked)
            .env("NCCL_EMULATOR_VERSION", version)
            .emulator_only(why::OTHER_RELEASE)
            .on(layouts);
    };
    for (minor, patch) in [(12, 10), (15, 5), (21, 5), (27, 7)] {
        let mut add = |name, body| add(Version::new(2, minor, patch), "p1,p3,t4", name, body);
        add("every_operation", programs::every_operation);
        add("fp8", bad_input::fp8_is_reduced_or_refused_by_version);
        add("split", splitting::colours_group_and_keys_order);
        add(
            "no_colour",
            splitting::equal_keys_keep_the_order_and_no_colour_leaves,
        );
        add("nonblocking_and_zero_ctas", nonblocking_and_zero_ctas);
    }
    add(
        Version::new(2, 30, 7),
        "p3",
        "averages_in_a_window",
        programs::averages_in_a_window,
    );
    add(
        Version::new(2, 23, 4),
        "p3",
        "nonblocking_messages",
        nonblocking_messages,
    );
    add(
        Version::new(2, 23, 4),
        "p3",
        "two_nonblocking",
        two_nonblocking,
    );
    add(
        Version::new(2, 12, 10),
        "p1",
        "two_streams_in_a_group",
        |fixture| {
            let outcome = nccl::group(|g| {
                g.add(&fixture.comm, Barrier::new())?;
                g.add(&fixture.comm.on(&fixture.side), Barrier::new())
            });
            assert_fails(
                outcome,
                "several streams for one communicator needs NCCL 2.13.4",
            );
            fixture.assert_usable(&fixture.comm)
        },
    );
    // The release that brought each option, and the number just below it.
    let edges = options::OPTIONS.iter().flat_map(|&(_, (minor, patch), _)| {
        [patch - 1, patch].map(|patch| Version::new(2, minor, patch))
    });
    for version in BTreeSet::from_iter(edges) {
        add(
            version,
            "t2",
            "options",
            options::each_is_taken_or_refused_by_version,
        );
    }
}

/// Only the stream is waited for, so each call must have launched by the time it returns.
fn nonblocking_messages(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().blocking(false))?;
    let mut buffer = fixture.terms(64)?;
    match comm.rank() {
        0 => comm.send(&buffer, 1)?,
        1 => {
            comm.recv(&mut buffer, 0)?;
            assert_eq!(fixture.stream.clone_dtoh(&buffer)?, terms_of(0, 64));
        }
        _ => {}
    }
    fixture.assert_usable(&comm)
}

/// One thread takes turns on them.
fn two_nonblocking(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().blocking(false))?;
    let child = comm.split(Some(0), 0)?.ok_or("no child")?;
    let (mut x, mut y) = (fixture.terms(7)?, fixture.terms(7)?);
    comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    child.all_reduce_in_place(&mut y, ReduceOp::Sum)?;
    comm.synchronize().and_then(|()| child.synchronize())?;
    fixture.assert_holds(&x, &fixture.sums(7))?;
    fixture.assert_holds(&y, &fixture.sums(7))
}

fn nonblocking_and_zero_ctas(fixture: &Fixture) -> Result {
    let init = |options: nccl::CommBuilder| options.init(fixture.stream.clone(), &fixture.id, 0, 1);
    if loaded_is_at_least(27, 3) {
        let outcome = init(builder().cta_policy(CtaPolicy::Zero));
        assert_fails(outcome, "`CtaPolicy::Zero` needs NCCL 2.28.3");
    }
    if loaded_is_at_least(14, 3) {
        return fixture.assert_usable(&fixture.join(builder().blocking(false))?);
    }
    assert_fails(
        init(builder().blocking(false)),
        "`blocking` needs NCCL 2.14.3",
    );
    Ok(())
}
