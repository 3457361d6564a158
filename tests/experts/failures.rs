//! Bad input, and ranks that differ or do not come.

use std::time::Duration;

use nccl::{Error, ExpertShape};
use nccl_harness::fixture::{Fixture, assert_fails, assert_says, builder};
use nccl_harness::{Result, Suite};

use crate::launches::shape;
use crate::step::Step;
use crate::{drop_together, experts, on_each_path};

pub fn register(suite: &mut Suite) {
    on_each_path(suite, "bad_shapes", bad_shapes, |case| case.on("t2"));
    on_each_path(suite, "bad_buffers", bad_buffers, |case| case.on("t2"));
    on_each_path(suite, "a_bad_id", a_bad_id, |case| case.on("p2"));
    on_each_path(
        suite,
        "an_aborted_first_dispatch",
        an_aborted_first_dispatch,
        |case| case.on("p2"),
    );
    on_each_path(suite, "swapped_layers", swapped_layers, |case| {
        case.on("p2")
    });
    on_each_path(suite, "an_absent_rank", an_absent_rank, |case| {
        case.on("p3")
    });
}

fn bad_shapes(fixture: &Fixture) -> Result {
    let (comm, good) = (&*fixture.comm, shape(fixture));
    for (shape, problem) in [
        (
            ExpertShape { experts: 3, ..good },
            "`experts` is 3, but must be a multiple of the 2 ranks",
        ),
        (ExpertShape { experts: 0, ..good }, "`experts` is 0"),
        (ExpertShape { top_k: 0, ..good }, "`top_k` is 0"),
        (
            ExpertShape { top_k: 17, ..good },
            "`top_k` is 17, but must be from 1 to 16",
        ),
        (ExpertShape { hidden: 0, ..good }, "`hidden` is 0"),
        (
            ExpertShape {
                hidden: usize::MAX,
                ..good
            },
            "`hidden` is",
        ),
        (
            ExpertShape {
                max_tokens: 0,
                ..good
            },
            "`max_tokens` is 0",
        ),
        (
            ExpertShape {
                max_tokens: usize::MAX,
                ..good
            },
            "`max_tokens` is",
        ),
        (
            ExpertShape {
                max_tokens: 1 + comm.rank(),
                ..good
            },
            "rank 1: ExpertShape { experts: 4, top_k: 3, hidden: 37, max_tokens: 2 } of f32",
        ),
    ] {
        assert_fails(comm.experts::<f32>(shape), problem);
    }
    assert_fails(comm.experts::<f64>(good), "f32, f16 or bf16, not f64");
    fixture.assert_usable(comm)
}

fn bad_buffers(fixture: &Fixture) -> Result {
    let (comm, shape, other) = (&*fixture.comm, shape(fixture), fixture.join(builder())?);
    let mut experts = experts::<f32>(fixture, comm, shape)?;
    let step = Step {
        is_full: true,
        ..Step::new(fixture, shape, 0)
    };
    let (mut it, bytes) = (
        step.buffers::<f32>(fixture)?,
        fixture.upload(&[0_u8; 3 * 37])?,
    );
    let (x, ids, weights) = (&it.x, &it.ids, &it.weights);
    assert_fails(
        experts.dispatch(&it.y, ids, weights),
        "`x` holds 6 tokens, but `max_tokens` is 3",
    );
    assert_fails(
        experts.dispatch(&x.slice(1..), ids, weights),
        "not whole rows of `hidden`, 37",
    );
    assert_fails(
        experts.dispatch(x, &ids.slice(1..), weights),
        "`ids` holds 8",
    );
    assert_fails(
        experts.dispatch(x, ids, &weights.slice(1..)),
        "`weights` holds 8",
    );
    assert_fails(
        experts.on(&other).dispatch(x, ids, weights),
        "another communicator's",
    );
    assert_fails(
        experts.dispatch_scaled(x, weights, 16, ids, weights),
        "a type of one byte",
    );
    assert_fails(
        experts.dispatch_scaled(&bytes, weights, 0, ids, weights),
        "`block` is 0",
    );
    assert_fails(
        experts.dispatch_scaled(&bytes, weights, 32, ids, weights),
        "`scales` holds 9",
    );
    assert_fails(experts.grouped_rows(0), "`alignment` is 0");
    assert_fails(experts.grouped_rows(usize::MAX), "`alignment` is");
    fixture.together(comm, || {
        assert_fails(
            experts.dispatch(x, ids, weights)?.combine(x, &mut it.out),
            "`y` holds 111",
        );
        assert_fails(
            experts
                .dispatch(x, ids, weights)?
                .combine(&it.y, &mut it.out.slice_mut(1..)),
            "`out` holds 110",
        );
        assert_fails(
            experts.dispatch(x, ids, weights)?.group(1, &mut it.out),
            "`rows` holds 111",
        );
        let received = experts.dispatch_scaled(&bytes, weights, 16, ids, weights)?;
        assert_fails(
            received.group(1, &mut comm.stream().alloc_zeros(1)?),
            "`group_scaled` after `dispatch_scaled`",
        );
        experts
            .dispatch(x, ids, weights)?
            .combine(&it.y, &mut it.out)
    })?;
    step.assert_out(fixture, &it.out)?;
    drop_together(fixture, experts)?;
    fixture.close(other)
}

fn a_bad_id(fixture: &Fixture) -> Result {
    for bad in [4, -2, i32::MAX, i32::MIN] {
        let (comm, shape) = (fixture.join(builder())?, shape(fixture));
        let mut experts = experts::<f32>(fixture, &comm, shape)?;
        let step = Step {
            is_full: true,
            ..Step::new(fixture, shape, 0)
        };
        let (mut it, mut ids) = (step.buffers::<f32>(fixture)?, step.ids(comm.rank()));
        if fixture.is_last() {
            ids[2 * shape.top_k + 1] = bad;
        }
        let received = experts.dispatch(&it.x, &fixture.upload(&ids)?, &it.weights);
        let outcome = received
            .and_then(|received| received.combine(&it.y, &mut it.out))
            .and_then(|()| comm.synchronize());
        let problem = format!("expert id {bad} for token 2");
        if fixture.is_last() {
            let error = outcome.err().ok_or("the wait said Ok")?;
            assert!(!error.communicator_survived());
            assert_says(error, &[&problem]);
        }
        fixture.barrier();
        assert_fails(comm.barrier(), &problem);
        fixture.barrier();
    }
    Ok(())
}

/// The experts behind it run all the same, so they must find no id but their own.
fn an_aborted_first_dispatch(fixture: &Fixture) -> Result {
    let (comm, shape) = (fixture.join(builder())?, shape(fixture));
    let mut experts = experts::<f32>(fixture, &comm, shape)?;
    let (it, own) = (
        Step::new(fixture, shape, 0).buffers::<f32>(fixture)?,
        experts.own_experts(),
    );
    fixture.together(&comm, || comm.connect())?;
    if fixture.is_last() {
        let received = experts.dispatch(&it.x, &it.ids, &it.weights)?;
        comm.abort_handle().abort();
        let ids = fixture.stream.clone_dtoh(&received.ids())?;
        assert!(
            ids.iter()
                .all(|&id| id == -1 || own.contains(&(id as usize))),
            "{ids:?}"
        );
    }
    fixture.barrier();
    Ok(())
}

/// Their shapes are equal, so only their numbers tell them apart.
fn swapped_layers(fixture: &Fixture) -> Result {
    let (comm, shape) = (fixture.join(builder())?, shape(fixture));
    let mut both = [
        experts::<f32>(fixture, &comm, shape)?,
        experts(fixture, &comm, shape)?,
    ];
    let it = Step::new(fixture, shape, 0).buffers::<f32>(fixture)?;
    let outcome = both[comm.rank()]
        .dispatch(&it.x, &it.ids, &it.weights)
        .map(drop);
    let outcome = outcome.and_then(|()| comm.synchronize());
    assert!(
        matches!(outcome, Err(Error::Mismatch { .. })),
        "{outcome:?}"
    );
    assert_fails(outcome, "on the `Experts` and scales #");
    fixture.barrier();
    Ok(())
}

fn an_absent_rank(fixture: &Fixture) -> Result {
    let (comm, shape) = (fixture.join(builder())?, shape(fixture));
    let mut experts = experts::<f32>(fixture, &comm, shape)?;
    let mut it = Step::new(fixture, shape, 0).buffers::<f32>(fixture)?;
    fixture.together(&comm, || {
        experts
            .dispatch(&it.x, &it.ids, &it.weights)?
            .combine(&it.y, &mut it.out)
    })?;
    if comm.rank() == 0 {
        comm.set_timeout(Duration::from_secs(1));
    }
    if !fixture.is_last() {
        drop(experts.dispatch(&it.x, &it.ids, &it.weights)?);
        let error = comm.synchronize().err().ok_or("the wait said Ok")?;
        let absent = if experts.is_low_latency() {
            "rank 2 did not arrive"
        } else {
            "rank 2"
        };
        assert_says(
            &error,
            &["timed out", "dispatch(111 x f32, rows of 37)", file!()],
        );
        // Rank 1 hears only that rank 0 timed out.
        assert!(
            comm.rank() == 1 || error.to_string().contains(absent),
            "{error}"
        );
    }
    fixture.barrier();
    Ok(())
}
