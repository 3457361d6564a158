//! Seeded routings, with idle ranks, all tokens on one expert, and ids that repeat.

use float8::F8E4M3;
use half::bf16;
use nccl::ExpertShape;
use nccl_harness::fixture::{Fixture, assert_same, with_fixture};
use nccl_harness::{Result, Suite, why};

use crate::numbers::{Float, bits, each_type};
use crate::step::{Step, read};
use crate::{FORCE_PATH, drop_together, experts, on_each_path};

pub fn register(suite: &mut Suite) {
    on_each_path(
        suite,
        "by_token",
        |fixture| each_type!(by_token(fixture)),
        |case| case.on("p1,p2,p3,t4"),
    );
    on_each_path(
        suite,
        "by_expert",
        |fixture| each_type!(by_expert(fixture)),
        |case| case.on("p1,p3,t2"),
    );
    on_each_path(suite, "with_scales", with_scales, |case| case.on("p3,t2"));
    on_each_path(
        suite,
        "only_small_layers_take_packets",
        only_small_layers_take_packets,
        |case| case.emulator_only(why::EMULATOR_JUDGES).on("t2"),
    );
    let timed = with_fixture(|fixture| {
        assert!(
            experts::<f32>(fixture, &fixture.comm, crate::launches::shape(fixture))?
                .is_low_latency()
        );
        by_token::<f32>(fixture)
    });
    (suite.case("flags::even_where_nccl_wins_the_collectives", timed))
        .env("NCCL_RS_LOW_LATENCY", 1)
        .env("NCCL_EMULATOR_PEER_STORES", "slow")
        .emulator_only(why::INJECTS)
        .on("t2");
    let old = with_fixture(by_token::<bf16>);
    (suite
        .case("nccl::by_token_on_the_oldest_release", old)
        .env("NCCL_EMULATOR_VERSION", "2.12.10"))
    .emulator_only(why::INJECTS)
    .on("p3");
}

fn shapes(ranks: usize) -> impl Iterator<Item = ExpertShape> {
    let shape = move |(each, top_k, hidden, max_tokens)| ExpertShape {
        experts: each * ranks,
        top_k,
        hidden,
        max_tokens,
    };
    [(1, 1, 1, 1), (3, 2, 1027, 5), (9, 16, 64, 19)]
        .into_iter()
        .map(shape)
}

fn only_small_layers_take_packets(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    for (hidden, is_small) in [(64, true), (1 << 20, false)] {
        let shape = ExpertShape {
            experts: 2,
            top_k: 1,
            hidden,
            max_tokens: 1,
        };
        let mut experts = experts::<f32>(fixture, comm, shape)?;
        let (x, ids) = (fixture.stream.alloc_zeros(hidden)?, fixture.upload(&[0])?);
        let (weights, count) = (fixture.upload(&[1.0])?, || {
            nccl_emulator::launches("nccl_rs_dispatch_in_packets")
        });
        let before = count();
        fixture.together(comm, || experts.dispatch(&x, &ids, &weights).map(drop))?;
        assert_eq!(
            count() > before,
            is_small && std::env::var(FORCE_PATH).is_ok_and(|path| path == "one-shot")
        );
        drop_together(fixture, experts)?;
    }
    Ok(())
}

fn by_token<T: Float>(fixture: &Fixture) -> Result {
    let (comm, rank) = (&*fixture.comm, fixture.rank());
    for shape in shapes(comm.size()) {
        let mut experts = experts::<T>(fixture, comm, shape)?;
        for step in (0..4).map(|seed| Step::new(fixture, shape, seed + shape.hidden)) {
            let (mut it, mut seen, has_floats) = (
                step.buffers::<T>(fixture)?,
                step.seen(fixture)?,
                step.seed % 2 == 0,
            );
            let floats_of = |rank| step.values::<f32>(3, rank, step.rows() * shape.top_k);
            let (floats, mut floats_out) = (
                fixture.upload(&floats_of(rank))?,
                fixture.upload(&step.weights(rank))?,
            );
            fixture.together(comm, || {
                let received = experts.dispatch(&it.x, &it.ids, &it.weights)?;
                seen.copy(comm, &received)?;
                match has_floats {
                    true => {
                        received.combine_with_floats(&it.y, &floats, &mut it.out, &mut floats_out)
                    }
                    false => received.combine(&it.y, &mut it.out),
                }
            })?;
            step.assert_choices(fixture, &seen)?;
            step.assert_rows(rank, &bits(&read(fixture, &seen.rows)?), |from| {
                bits(&step.x::<T>(from))
            });
            step.assert_out(fixture, &it.out)?;
            if has_floats {
                let first = rank * shape.max_tokens * shape.top_k;
                let float =
                    |(choice, id)| step.owner(id).map_or(0.0, |owner| floats_of(owner)[choice]);
                assert_same(
                    &read(fixture, &floats_out)?,
                    &Vec::from_iter((first..).zip(step.ids(rank)).map(float)),
                );
            }
        }
        drop_together(fixture, experts)?;
    }
    Ok(())
}

/// The choices of each of a rank's experts, padded with `None`.
fn groups(step: &Step, rank: usize, alignment: usize) -> Vec<Vec<Option<usize>>> {
    let (choices, each) = (step.choices(rank), step.shape.experts / step.ranks);
    let group = |expert| {
        let mut own = Vec::from_iter(
            (0..choices.len())
                .filter(|&choice| choices[choice].0 == expert as i32)
                .map(Some),
        );
        own.resize(own.len().next_multiple_of(alignment), None);
        own
    };
    (rank * each..(rank + 1) * each).map(group).collect()
}

/// The rows of `len` that grouping must give, of those that each rank has `sent`.
fn grouped<V: Clone>(
    step: &Step,
    (rank, alignment): (usize, usize),
    (len, zero): (usize, V),
    sent: impl Fn(usize) -> Vec<V>,
) -> Vec<V> {
    let rows = step.received(rank, len, sent);
    let row = |choice: Option<usize>| {
        choice
            .and_then(|it| rows[it / step.shape.top_k].clone())
            .unwrap_or(vec![zero.clone(); len])
    };
    groups(step, rank, alignment)
        .concat()
        .into_iter()
        .flat_map(row)
        .collect()
}

fn by_expert<T: Float>(fixture: &Fixture) -> Result {
    let (comm, rank) = (&*fixture.comm, fixture.rank());
    for shape in shapes(comm.size()) {
        let (mut experts, hidden) = (experts::<T>(fixture, comm, shape)?, shape.hidden);
        for (seed, alignment) in [1, 4, 3, 8].into_iter().enumerate() {
            let (step, len) = (
                Step::new(fixture, shape, seed),
                experts.grouped_rows(alignment)? * hidden,
            );
            let (mut it, y_of) = (step.buffers::<T>(fixture)?, |rank| {
                step.values::<T>(4, rank, len)
            });
            let (mut rows, y) = (fixture.upload(&y_of(rank))?, fixture.upload(&y_of(rank))?);
            let own = experts.own_experts().len();
            let (mut counts, mut offsets) = (
                fixture.upload(&vec![0; own])?,
                fixture.upload(&vec![0; own + 1])?,
            );
            fixture.together(comm, || {
                let grouped = experts
                    .dispatch(&it.x, &it.ids, &it.weights)?
                    .group(alignment, &mut rows)?;
                comm.stream().memcpy_dtod(&grouped.counts(), &mut counts)?;
                comm.stream()
                    .memcpy_dtod(&grouped.offsets(), &mut offsets)?;
                grouped.combine(&y, &mut it.out)
            })?;

            let own = groups(&step, rank, alignment);
            fixture.assert_holds(
                &counts,
                &Vec::from_iter(own.iter().map(|it| it.iter().flatten().count() as i32)),
            )?;
            fixture.assert_holds(
                &offsets,
                &Vec::from_iter((0..=own.len()).map(|end| own[..end].concat().len() as i32)),
            )?;
            let mut expected =
                grouped(&step, (rank, alignment), (hidden, T::narrow(0.0)), |from| {
                    step.x(from)
                });
            expected.extend(&y_of(rank)[expected.len()..]);
            assert_same(&bits(&read(fixture, &rows)?), &bits(&expected));

            let weighed = |rank| {
                let (mut totals, y, choices) = (
                    vec![-0.0_f32; step.rows() * hidden],
                    y_of(rank),
                    step.choices(rank),
                );
                let places = groups(&step, rank, alignment)
                    .concat()
                    .into_iter()
                    .enumerate();
                let mut places =
                    Vec::from_iter(places.filter_map(|(row, choice)| Some((choice?, row))));
                places.sort_unstable();
                for (choice, row) in places {
                    let totals = totals[choice / shape.top_k * hidden..]
                        .iter_mut()
                        .zip(&y[row * hidden..][..hidden]);
                    totals.for_each(|(total, term)| {
                        *total = term.widen().mul_add(choices[choice].1, *total)
                    });
                }
                Vec::from_iter(totals.into_iter().map(T::narrow))
            };
            assert_same(
                &bits(&read(fixture, &it.out)?),
                &bits(&step.combined(rank, weighed)),
            );
        }
        drop_together(fixture, experts)?;
    }
    Ok(())
}

fn with_scales(fixture: &Fixture) -> Result {
    let (comm, rank) = (&*fixture.comm, fixture.rank());
    let bytes = |values: Vec<F8E4M3>| Vec::from_iter(values.iter().map(F8E4M3::to_bits));
    for (shape, block) in shapes(comm.size()).zip([1, 128, 16]) {
        let (mut experts, step) = (
            experts::<bf16>(fixture, comm, shape)?,
            Step::new(fixture, shape, 3),
        );
        let (step, per_row) = (
            Step {
                is_full: true,
                ..step
            },
            shape.hidden.div_ceil(block),
        );
        let x_of = |rank| Vec::from_iter(step.x::<f32>(rank).into_iter().map(F8E4M3::from_f32));
        let scales_of = |rank| step.values::<f32>(5, rank, shape.max_tokens * per_row);
        let (mut it, mut seen) = (step.buffers::<bf16>(fixture)?, step.seen(fixture)?);
        let (x, scales) = (
            fixture.upload(&x_of(rank))?,
            fixture.upload(&scales_of(rank))?,
        );
        let (mut seen_scales, most) = (
            fixture.stream.alloc_zeros(step.rows() * per_row)?,
            experts.grouped_rows(2)?,
        );
        let (mut grouped_rows, mut grouped_scales) = (
            fixture.stream.alloc_zeros(most * shape.hidden)?,
            fixture.stream.alloc_zeros(most * per_row)?,
        );
        fixture.together(comm, || {
            let received = experts.dispatch_scaled(&x, &scales, block, &it.ids, &it.weights)?;
            drop(received.group_scaled(2, &mut grouped_rows, &mut grouped_scales)?);
            let received = experts.dispatch_scaled(&x, &scales, block, &it.ids, &it.weights)?;
            seen.copy(comm, &received)?;
            comm.stream()
                .memcpy_dtod(&received.scales(), &mut seen_scales)?;
            received.combine(&it.y, &mut it.out)
        })?;
        step.assert_choices(fixture, &seen)?;
        step.assert_rows(rank, &bytes(read(fixture, &seen.rows)?), |from| {
            bytes(x_of(from))
        });
        step.assert_rows(rank, &read(fixture, &seen_scales)?, scales_of);
        step.assert_out(fixture, &it.out)?;
        let rows = grouped(&step, (rank, 2), (shape.hidden, 0), |from| {
            bytes(x_of(from))
        });
        assert_same(&bytes(read(fixture, &grouped_rows)?)[..rows.len()], &rows);
        let scales = grouped(&step, (rank, 2), (per_row, 0.0), scales_of);
        assert_same(&read(fixture, &grouped_scales)?[..scales.len()], &scales);
        drop_together(fixture, experts)?;
    }
    Ok(())
}
