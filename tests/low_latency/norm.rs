//! The sum with a residual and an RMSNorm.

use nccl::AllReducePath::{self, Nccl, OneShot, Ordered, Pipelined, TwoShot};
use nccl::Error;
use nccl_harness::fixture::{Fixture, assert_fails, assert_says, builder};
use nccl_harness::{Result, Suite};

use crate::numbers::{Float, assert_bits, bits, each_type, ordered_sum, padded, read, values};
use crate::worlds::{case, together};

const EPS: f32 = 0.01;

pub fn register(suite: &mut Suite) {
    for path in [OneShot, TwoShot, Pipelined, Ordered, Nccl] {
        case(suite, path, "norm::any_hidden_size", |fixture, path| {
            each_type!(any_hidden_size(fixture, path))
        });
    }
    case(suite, Nccl, "norm::bad_input_is_refused", bad_input).on("p2");
    case(suite, OneShot, "norm::rows_are_compared", rows_are_compared).on("t2");
}

fn any_hidden_size<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    let shapes = [(1, 1), (37, 5), (2, 4096), (3, 4099), (1, 16_384), (0, 8)];
    for (offset, (rows, row_len)) in shapes.into_iter().enumerate() {
        let len = rows * row_len;
        let paths = comm.all_reduce_paths();
        assert!(rows == 0 || paths.path_with_norm(T::TYPE, rows, row_len) == path);
        // Quarters, which NCCL adds exactly too.
        let terms = |rank| {
            let quarters = |value: f32| T::narrow((value * 2.0).round() / 4.0 + 0.0);
            Vec::from_iter(values(rank, len).into_iter().map(quarters))
        };
        let (before, weights) = (values::<T>(100, len), values::<T>(101, row_len));
        let mut x = fixture.upload(&padded(offset, &terms(comm.rank())))?;
        let mut residual = fixture.upload(&padded(offset / 2, &before))?;
        let weight = fixture.upload(&padded(offset / 3, &weights))?;
        together(fixture, path, || {
            comm.all_reduce_add_rms_norm(
                &mut x.slice_mut(offset..offset + len),
                &mut residual.slice_mut(offset / 2..offset / 2 + len),
                &weight.slice(offset / 3..offset / 3 + row_len),
                EPS,
            )
        })?;

        let parts = [ordered_sum(comm.size(), 1, terms), before];
        let after = ordered_sum(2, 1, |index| parts[index].clone());
        assert_bits(fixture, &residual, &padded(offset / 2, &after))?;
        let x = read(fixture, &x)?;
        let normed = &x[offset..offset + len];
        assert_eq!(bits(&x), bits(&padded(offset, normed)));
        for (actual, row) in normed.chunks(row_len).zip(after.chunks(row_len)) {
            assert_is_norm(actual, row, &weights);
        }
    }
    Ok(())
}

fn assert_is_norm<T: Float>(actual: &[T], row: &[T], weights: &[T]) {
    let wide = |value: &T| f64::from(value.widen());
    let mean = row.iter().map(|value| wide(value).powi(2)).sum::<f64>() / row.len() as f64;
    for ((actual, value), weight) in actual.iter().zip(row).zip(weights) {
        let expected = wide(value) / (mean + f64::from(EPS)).sqrt() * wide(weight);
        // One rounding to the type, a few in f32, and the gap between f16's smallest numbers.
        let limit = expected.abs() * (f64::from(T::EPSILON) / 2.0 + 1e-6) + 3e-8;
        let actual = wide(actual);
        assert!(
            (actual - expected).abs() <= limit,
            "{actual}, not {expected}"
        );
    }
}

fn bad_input(fixture: &Fixture, _: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    let [mut x, mut residual, weight] = [(); 3].map(|()| fixture.upload(&[1_f32; 8]).unwrap());
    let mut call = |residual_len, row_len, eps| {
        let (residual, weight) = (
            &mut residual.slice_mut(..residual_len),
            weight.slice(..row_len),
        );
        comm.all_reduce_add_rms_norm(&mut x, residual, &weight, eps)
    };
    let short = assert_fails(call(4, 4, EPS), "`residual` holds 4");
    assert!(matches!(short, Error::Length { .. }));
    assert_fails(call(8, 3, EPS), "not whole rows as long as `weight`, 3");
    assert_fails(call(8, 0, EPS), "`weight` holds 0 elements");
    for eps in [-1.0, f32::NAN, f32::INFINITY] {
        assert_fails(call(8, 4, eps), "must be finite and not negative");
    }
    fixture.assert_holds(&x, &[1.0; 8])?;

    let [mut x, mut residual, weight] = [(); 3].map(|()| fixture.terms(8).unwrap());
    let integers = comm.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, EPS);
    assert_fails(integers, "holds i32, but a norm takes f32, f16 or bf16");
    fixture.assert_usable(comm)
}

fn rows_are_compared(fixture: &Fixture, _: AllReducePath) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let [mut x, mut residual] = [(); 2].map(|()| fixture.upload(&[1_f32; 8]).unwrap());
    let weight = fixture.upload(&vec![1_f32; 4 << comm.rank()])?;
    let outcome = comm.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, EPS);
    assert_says(assert_fails(outcome, "rows of 4"), &["rows of 8"]);
    fixture.barrier();
    Ok(())
}
