//! No way of leaving a group launches half of it, or leaves one open.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use nccl::ReduceOp::Sum;
use nccl::{AllReduce, AllToAll, Error, RecvFrom, SendRecv, SendTo};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, a_panic_launches_nothing);
    case(suite, an_error_launches_nothing);
    case(suite, an_ignored_refusal_launches_nothing);
    case(suite, forgetting_launches_nothing);
    case(suite, inner_calls_launch_first);
    case(suite, messages_to_one_peer_keep_their_order);
    case(suite, an_all_to_all_inside_a_message_to_self_is_refused)
        .emulator_only(why::HOST_ONLY)
        .on("p1,p2");
    case(suite, views_made_inside_are_taken_by_value);
    case(suite, a_communicator_dropped_inside_lasts_until_the_launch).gpu_layouts("p3", why::SLOW);
    case(suite, blocking_and_nonblocking_do_not_mix)
        .emulator_only(why::SLOW)
        .on("p2");
}

fn a_panic_launches_nothing(fixture: &Fixture) -> Result {
    let (comm, (next, previous)) = (&fixture.comm, fixture.neighbours());
    let (src, mut dst) = (fixture.terms(8)?, fixture.untouched(8)?);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        nccl::group::<()>(|g| {
            g.add(comm, SendRecv::new(&src, &mut dst, next, previous))?;
            resume_unwind(Box::new("halfway"))
        })
    }));
    assert!(outcome.is_err_and(|panic| panic.downcast_ref() == Some(&"halfway")));
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn an_error_launches_nothing(fixture: &Fixture) -> Result {
    let (comm, (next, _)) = (&fixture.comm, fixture.neighbours());
    let (src, mut dst) = (fixture.terms(8)?, fixture.untouched(8)?);
    let outcome = nccl::group::<()>(|g| {
        g.add(comm, AllReduce::new(&src, &mut dst, Sum))?;
        g.add(comm, SendTo::new(&src, next))?;
        Err(Error::NoGpu)
    });
    assert!(matches!(outcome, Err(Error::NoGpu)));
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn an_ignored_refusal_launches_nothing(fixture: &Fixture) -> Result {
    let (comm, src, mut dst) = (&fixture.comm, fixture.terms(8)?, fixture.untouched(15)?);
    let (fits, short) = dst.split_at_mut(8);
    let outcome = nccl::group(|g| {
        assert!(g.add(comm, AllReduce::new(&src, short, Sum)).is_err());
        g.add(comm, AllReduce::new(&src, fits, Sum))
    });
    assert_fails(outcome, "`dst` holds 7 elements but needs 8");
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

#[allow(
    clippy::forget_non_drop,
    reason = "this must still hold if they gain one"
)]
fn forgetting_launches_nothing(fixture: &Fixture) -> Result {
    let (comm, (_, previous)) = (&fixture.comm, fixture.neighbours());
    let mut dst = fixture.untouched(8)?;
    let value = nccl::group(|_| {
        std::mem::forget(RecvFrom::new(&mut dst, previous));
        Ok(42)
    })?;
    assert_eq!(value, 42);
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn inner_calls_launch_first(fixture: &Fixture) -> Result {
    let (comm, src) = (&fixture.comm, fixture.terms(8)?);
    let (mut outer, mut inner, mut direct) = (
        fixture.untouched(8)?,
        fixture.untouched(8)?,
        fixture.terms(8)?,
    );
    nccl::group(|g| {
        g.add(comm, AllReduce::new(&src, &mut outer, Sum))?;
        nccl::group(|g| g.add(comm, AllReduce::new(&src, &mut inner, Sum)))?;
        comm.all_reduce_in_place(&mut direct, Sum)?;
        for done in [inner, direct] {
            fixture
                .assert_holds(&done, &fixture.sums(8))
                .expect("the inner calls finish");
        }
        Ok(())
    })?;
    fixture.assert_holds(&outer, &fixture.sums(8))
}

fn messages_to_one_peer_keep_their_order(fixture: &Fixture) -> Result {
    let (comm, (next, previous)) = (&fixture.comm, fixture.neighbours());
    let (src, mut dst) = (fixture.terms(40)?, fixture.untouched(40)?);
    nccl::group(|g| {
        for part in dst.as_view_mut().chunks_exact_mut(8) {
            g.add(comm, RecvFrom::new(part, previous))?;
        }
        src.as_view()
            .chunks_exact(8)
            .try_for_each(|part| g.add(comm, SendTo::new(part, next)))
    })?;
    fixture.assert_holds(&dst, &terms_of(previous, 40))
}

fn views_made_inside_are_taken_by_value(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let (src, mut dst) = (fixture.terms(4)?, fixture.untouched(3 * size)?);
    nccl::group(|g| {
        for (peer, part) in dst.as_view_mut().chunks_exact_mut(3).enumerate() {
            g.add(comm, SendTo::new(src.slice(..3), peer))?;
            g.add(comm, RecvFrom::new(part, peer))?;
        }
        Ok(())
    })?;
    fixture.assert_holds(
        &dst,
        &Vec::from_iter((0..size).flat_map(|rank| terms_of(rank, 3))),
    )
}

/// The group then holds the last handle, and drops it right behind the launch.
fn a_communicator_dropped_inside_lasts_until_the_launch(fixture: &Fixture) -> Result {
    let doomed = fixture.join(builder())?;
    let (mut first, mut second) = (fixture.terms(8)?, fixture.terms(50_000)?);
    nccl::group(|g| {
        g.add(&fixture.comm, AllReduce::in_place(&mut first, Sum))?;
        g.add(&doomed, AllReduce::in_place(&mut second, Sum))?;
        drop(doomed);
        Ok(())
    })?;
    fixture.assert_holds(&first, &fixture.sums(8))?;
    fixture.assert_holds(&second, &fixture.sums(50_000))
}

fn blocking_and_nonblocking_do_not_mix(fixture: &Fixture) -> Result {
    let nonblocking = fixture.join(builder().blocking(false))?;
    let (mut first, mut second) = (fixture.untouched(8)?, fixture.untouched(8)?);
    let outcome = nccl::group(|g| {
        g.add(&fixture.comm, AllReduce::in_place(&mut first, Sum))?;
        g.add(&nonblocking, AllReduce::in_place(&mut second, Sum))
    });
    assert_fails(outcome, "it mixes blocking and nonblocking communicators");
    fixture.assert_untouched(&first)?;
    fixture.assert_usable(&fixture.comm)?;
    fixture.assert_usable(&nonblocking)
}

/// NCCL would pair the send with a part of the all-to-all, which is of another size.
fn an_all_to_all_inside_a_message_to_self_is_refused(fixture: &Fixture) -> Result {
    let (comm, me) = (&fixture.comm, fixture.rank());
    let (src, mut dst) = (fixture.terms(8)?, fixture.untouched(8)?);
    let mut parts = fixture.untouched(fixture.size())?;
    let outcome = nccl::group(|g| {
        g.add(comm, SendTo::new(&src, me))?;
        g.add(comm, AllToAll::in_place(&mut parts))?;
        g.add(comm, RecvFrom::new(&mut dst, me))
    });
    assert_fails(outcome, "between a send to self and its receive");
    fixture.assert_untouched(&dst)?;
    nccl::group(|g| {
        g.add(comm, SendTo::new(&src, me))?;
        g.add(comm, RecvFrom::new(&mut dst, me))?;
        g.add(comm, AllToAll::in_place(&mut parts))
    })?;
    fixture.assert_holds(&dst, &terms_of(me, 8))
}
