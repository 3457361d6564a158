//! Splitting a communicator.

use nccl::{Comm, Version};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, colours_group_and_keys_order).gpu_layouts("p2,p3,t2", why::SLOW);
    case(suite, equal_keys_keep_the_order_and_no_colour_leaves).emulator_only(why::SLOW);
    case(suite, a_child_splits_and_outlives_its_parent)
        .emulator_only(why::SLOW)
        .on("p3,t4");
    case(suite, those_that_share_resources_fail_together)
        .emulator_only(why::SLOW)
        .on("p2,t4");
    case(suite, the_environment_can_turn_sharing_on)
        .env("NCCL_COMM_SPLIT_SHARE_RESOURCES", 1)
        .env("NCCL_COMM_SHRINK_SHARE_RESOURCES", 1)
        .emulator_only(why::SLOW)
        .on("p2");
    case(suite, a_closed_child_no_longer_shares)
        .needs_nccl(Version::new(2, 29, 7))
        .on("p2,t4")
        .gpu_layouts("p2", why::SLOW);
    case(suite, a_colour_or_key_too_large_is_refused);
}

/// `child` has these ranks of the fixture, in this order.
#[track_caller]
fn assert_members(fixture: &Fixture, child: Option<&Comm>, members: &[usize]) -> Result {
    let (src, mut dst) = (
        fixture.terms(3)?,
        fixture.untouched(3 * members.len().max(1))?,
    );
    let own = members.iter().position(|&rank| rank == fixture.rank());
    assert_eq!(child.map(Comm::rank), own);
    let Some(child) = child else {
        return fixture.assert_untouched(&dst);
    };
    assert_eq!(child.size(), members.len());
    child.all_gather(&src, &mut dst)?;
    child.synchronize()?;
    fixture.assert_holds(
        &dst,
        &Vec::from_iter(members.iter().flat_map(|&rank| terms_of(rank, 3))),
    )
}

pub fn colours_group_and_keys_order(fixture: &Fixture) -> Result {
    let (colour_of, size) = (|rank| rank / 2 % 2 * 1000, fixture.size());
    let colour = colour_of(fixture.rank());
    let child = fixture.between_barriers(|| {
        Ok(fixture
            .comm
            .split(Some(colour), 300 * (size - fixture.rank()))?)
    })?;
    let members = Vec::from_iter((0..size).rev().filter(|&rank| colour_of(rank) == colour));
    assert_members(fixture, child.as_ref(), &members)?;
    fixture.assert_usable(&fixture.comm)?;
    fixture.close(child.ok_or("a colour gives a communicator")?)
}

pub fn equal_keys_keep_the_order_and_no_colour_leaves(fixture: &Fixture) -> Result {
    let colour = (fixture.rank() > 0).then_some(7);
    let child = fixture.comm.split(colour, 0)?;
    let members = Vec::from_iter((1..fixture.size()).filter(|_| colour.is_some()));
    assert_members(fixture, child.as_ref(), &members)
}

fn a_child_splits_and_outlives_its_parent(fixture: &Fixture) -> Result {
    let parent = fixture.join(builder())?;
    let child = parent
        .split(Some(0), 0)?
        .ok_or("a colour gives a communicator")?;
    fixture.close(parent)?;
    let grandchild = child.split(Some(fixture.rank() % 2), 0)?;
    let members = Vec::from_iter((fixture.rank() % 2..fixture.size()).step_by(2));
    assert_members(fixture, grandchild.as_ref(), &members)?;
    fixture.assert_usable(&child)
}

fn those_that_share_resources_fail_together(fixture: &Fixture) -> Result {
    for shares in [false, true] {
        let parent = fixture.join(builder().split_share(shares))?;
        let child = parent
            .split(Some(0), 0)?
            .ok_or("a colour gives a communicator")?;
        fixture.assert_usable(&child)?;
        child.abort_handle().abort();
        if shares {
            assert_fails(parent.status(), "aborted the communicator");
        } else {
            fixture.assert_usable(&parent)?;
        }
    }
    Ok(())
}

fn the_environment_can_turn_sharing_on(fixture: &Fixture) -> Result {
    let parent = fixture.join(builder())?;
    let child = parent.split(Some(0), 0)?.ok_or("no child")?;
    child.abort_handle().abort();
    assert_fails(parent.status(), "aborted the communicator");

    let parent = fixture.join(builder())?;
    if fixture.rank() == 0 {
        parent.shrink(&[1])?.abort_handle().abort();
        assert_fails(parent.status(), "aborted the communicator");
    }
    fixture.barrier();
    Ok(())
}

/// A completion outlives the child, and must not count as a user of the shared resources.
fn a_closed_child_no_longer_shares(fixture: &Fixture) -> Result {
    let parent = fixture.join(builder().split_share(true))?;
    let child = parent.split(Some(0), 0)?.ok_or("no child")?;
    fixture.assert_usable(&child)?;
    let completion = child.completion()?;
    completion.wait()?;
    assert_fails(parent.suspend(), "shares its resources");
    fixture.close(child)?;

    parent.suspend()?;
    assert!(completion.is_complete()?);
    parent.resume()?;
    completion.wait()?;
    fixture.assert_usable(&parent)?;
    fixture.close(parent)
}

fn a_colour_or_key_too_large_is_refused(fixture: &Fixture) -> Result {
    // As a C `int` this would be -1, which means no colour.
    let large = u32::MAX as usize;
    let limit = format!("is {large} but can be at most {}", i32::MAX);
    assert_fails(
        fixture.comm.split(Some(large), 0),
        format!("`color` {limit}"),
    );
    assert_fails(fixture.comm.split(Some(0), large), format!("`key` {limit}"));
    fixture.assert_usable(&fixture.comm)
}
