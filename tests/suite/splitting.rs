//! Splitting a communicator.

use nccl::Comm;
use nccl_harness::{Result, Suite};

use crate::rig::{Rig, assert_fails, builder, case, on_a_gpu_only, terms_of};

pub fn register(suite: &mut Suite) {
    case(suite, colours_group_and_keys_order).only(on_a_gpu_only("p2,p3,t2"));
    case(suite, equal_keys_keep_the_order_and_no_colour_leaves).emulator_only();
    case(suite, a_child_splits_and_outlives_its_parent)
        .emulator_only()
        .on("p3,t4");
    case(suite, sharing_resources_means_sharing_a_fate)
        .emulator_only()
        .on("p2,t4");
    case(suite, the_environment_can_turn_sharing_on)
        .env("NCCL_COMM_SPLIT_SHARE_RESOURCES", 1)
        .env("NCCL_COMM_SHRINK_SHARE_RESOURCES", 1)
        .emulator_only()
        .on("p2");
    case(suite, a_colour_or_key_too_large_is_refused);
}

/// `child` has these ranks of the rig, in this order.
#[track_caller]
fn assert_members(rig: &Rig, child: Option<&Comm>, members: &[usize]) -> Result {
    let (src, mut dst) = (rig.terms(3)?, rig.untouched(3 * members.len().max(1))?);
    let own = members.iter().position(|&rank| rank == rig.rank());
    assert_eq!(child.map(Comm::rank), own);
    let Some(child) = child else {
        return rig.assert_untouched(&dst);
    };
    assert_eq!(child.size(), members.len());
    child.all_gather(&src, &mut dst)?;
    child.synchronize()?;
    rig.assert_holds(
        &dst,
        &Vec::from_iter(members.iter().flat_map(|&rank| terms_of(rank, 3))),
    )
}

pub fn colours_group_and_keys_order(rig: &Rig) -> Result {
    let (colour_of, size) = (|rank| rank / 2 % 2 * 1000, rig.size());
    let colour = colour_of(rig.rank());
    let child = rig.quietly(|| Ok(rig.comm.split(Some(colour), 300 * (size - rig.rank()))?))?;
    let members = Vec::from_iter((0..size).rev().filter(|&rank| colour_of(rank) == colour));
    assert_members(rig, child.as_ref(), &members)?;
    rig.assert_usable(&rig.comm)?;
    rig.close(child.ok_or("a colour gives a communicator")?)
}

pub fn equal_keys_keep_the_order_and_no_colour_leaves(rig: &Rig) -> Result {
    let colour = (rig.rank() > 0).then_some(7);
    let child = rig.comm.split(colour, 0)?;
    let members = Vec::from_iter((1..rig.size()).filter(|_| colour.is_some()));
    assert_members(rig, child.as_ref(), &members)
}

fn a_child_splits_and_outlives_its_parent(rig: &Rig) -> Result {
    let parent = rig.join(builder())?;
    let child = parent
        .split(Some(0), 0)?
        .ok_or("a colour gives a communicator")?;
    rig.close(parent)?;
    let grandchild = child.split(Some(rig.rank() % 2), 0)?;
    let members = Vec::from_iter((rig.rank() % 2..rig.size()).step_by(2));
    assert_members(rig, grandchild.as_ref(), &members)?;
    rig.assert_usable(&child)
}

fn sharing_resources_means_sharing_a_fate(rig: &Rig) -> Result {
    for shares in [false, true] {
        let parent = rig.join(builder().split_share(shares))?;
        let child = parent
            .split(Some(0), 0)?
            .ok_or("a colour gives a communicator")?;
        rig.assert_usable(&child)?;
        child.abort_handle().abort();
        if shares {
            assert_fails(parent.status(), "aborted the communicator");
        } else {
            rig.assert_usable(&parent)?;
        }
    }
    Ok(())
}

fn the_environment_can_turn_sharing_on(rig: &Rig) -> Result {
    let parent = rig.join(builder())?;
    let child = parent.split(Some(0), 0)?.ok_or("no child")?;
    child.abort_handle().abort();
    assert_fails(parent.status(), "aborted the communicator");

    let parent = rig.join(builder())?;
    if rig.rank() == 0 {
        parent.shrink(&[1])?.abort_handle().abort();
        assert_fails(parent.status(), "aborted the communicator");
    }
    rig.peers.barrier();
    Ok(())
}

fn a_colour_or_key_too_large_is_refused(rig: &Rig) -> Result {
    // As a C `int` this would be -1, which means no colour.
    let large = u32::MAX as usize;
    let limit = format!("is {large} but can be at most {}", i32::MAX);
    assert_fails(rig.comm.split(Some(large), 0), format!("`color` {limit}"));
    assert_fails(rig.comm.split(Some(0), large), format!("`key` {limit}"));
    rig.assert_usable(&rig.comm)
}
