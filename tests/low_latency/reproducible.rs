//! An element's sum has the same bits wherever it stands, and on every path.

use half::bf16;
use nccl::AllReducePath::{self, OneShot, Ordered, Pipelined, TwoShot};
use nccl::ReduceOp::{Avg, Max, Prod, Sum};
use nccl::{DataType, PreMulSum};
use nccl_harness::fixture::{Fixture, assert_fails, builder};
use nccl_harness::{Result, Suite};

use crate::numbers::{Float, assert_bits, each_type, ordered_sum, read, sums, values};
use crate::worlds::{assert_path, case, together};

pub fn register(suite: &mut Suite) {
    for path in [OneShot, TwoShot, Pipelined, Ordered] {
        case(suite, path, "reproducible::averages", |fixture, path| {
            each_type!(averages(fixture, path))
        })
        .on("p1,p3,t4");
    }
    case(suite, Ordered, "reproducible::parts", |fixture, path| {
        each_type!(parts(fixture, path))
    })
    .on("p1,p3,t4");
    case(
        suite,
        Ordered,
        "reproducible::large_parts",
        |fixture, path| parts_of::<bf16>(fixture, path, 250_001),
    )
    .on("p3");
    case(suite, OneShot, "reproducible::parts", parts::<bf16>).on("p3");
    case(suite, Pipelined, "reproducible::parts", |fixture, path| {
        each_type!(parts(fixture, path))
    })
    .on("p3,t4");
    case(
        suite,
        Ordered,
        "reproducible::parts_in_slices",
        parts_in_slices,
    )
    .on("p3");
    case(suite, Ordered, "reproducible::in_chunks", in_chunks).on("p3");
    case(
        suite,
        OneShot,
        "reproducible::fused_and_scalar",
        fused_and_scalar,
    )
    .on("p3");
    case(
        suite,
        Ordered,
        "reproducible::fused_and_scalar",
        fused_and_scalar,
    )
    .on("p3");
    case(
        suite,
        OneShot,
        "reproducible::a_row_in_any_batch",
        a_row_in_any_batch,
    )
    .on("p3,t4");
    case(
        suite,
        Ordered,
        "reproducible::the_rest_is_refused",
        the_rest_is_refused,
    )
    .on("p2");
}

fn averages<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, size) = (&*fixture.comm, fixture.size());
    assert_eq!(comm.all_reduce_paths().path(T::TYPE, 1001, Avg), path);
    let mut x = fixture.upload(&values::<T>(comm.rank(), 1001))?;
    together(fixture, path, || comm.all_reduce_in_place(&mut x, Avg))?;
    assert_bits(
        fixture,
        &x,
        &ordered_sum(size, size, |rank| values(rank, 1001)),
    )
}

/// A little more than the path takes at a time.
fn in_chunks(fixture: &Fixture, path: AllReducePath) -> Result {
    const PERIOD: usize = 1021;
    let (comm, repeats) = (&*fixture.comm, (4 << 20) / PERIOD + 2);
    let mut x = fixture.upload(&values::<f32>(comm.rank(), PERIOD).repeat(repeats))?;
    assert_path(comm, DataType::F32, x.len(), path);
    together(fixture, path, || comm.all_reduce_in_place(&mut x, Sum))?;
    let is_right = read(fixture, &x)? == sums::<f32>(fixture, PERIOD).repeat(repeats);
    assert!(is_right);
    Ok(())
}

fn parts<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    parts_of::<T>(fixture, path, 333)
}

/// Each gives its part of an all-reduce's bits. The parts are no whole vectors.
fn parts_of<T: Float>(fixture: &Fixture, path: AllReducePath, each: usize) -> Result {
    let (comm, rank, size) = (&*fixture.comm, fixture.rank(), fixture.size());
    let (len, root) = (size * each, size - 1);
    let terms = || fixture.upload(&values::<T>(rank, len));
    // Rank 0 has none, unless it is alone.
    let mut counts = vec![each; size];
    counts[0] -= each;
    counts[root] += each;
    let (own, start) = (
        rank * each..(rank + 1) * each,
        counts[..rank].iter().sum::<usize>(),
    );
    for (op, divisor) in [(Sum, 1), (Avg, size)] {
        let all = ordered_sum(size, divisor, |rank| values::<T>(rank, len));
        let (src, mut part) = (terms()?, fixture.upload(&values::<T>(0, each))?);
        let (mut in_place, mut reduced) = (terms()?, terms()?);
        let mut uneven = fixture.upload(&values::<T>(0, counts[rank]))?;
        let mut whole = terms()?;
        together(fixture, path, || {
            comm.all_reduce_in_place(&mut whole, op)?;
            comm.reduce_scatter(&src, &mut part, op)?;
            comm.reduce_scatter_uneven(&src, &mut uneven, &counts, op)?;
            comm.reduce_scatter_in_place(&mut in_place, op)?;
            comm.all_gather_in_place(&mut in_place)?;
            comm.reduce_in_place(&mut reduced, op, root)
        })?;
        assert_bits(fixture, &part, &all[own.clone()])?;
        assert_bits(fixture, &uneven, &all[start..start + counts[rank]])?;
        assert_bits(fixture, &in_place, &all)?;
        assert_bits(fixture, &whole, &all)?;
        assert_bits(
            fixture,
            &reduced,
            &if rank == root { all } else { values(rank, len) },
        )?;
    }
    Ok(())
}

/// A little more than the path takes of a part at a time.
fn parts_in_slices(fixture: &Fixture, path: AllReducePath) -> Result {
    const PERIOD: usize = 1021;
    let (comm, repeats) = (&*fixture.comm, (4 << 20) / fixture.size() / PERIOD + 2);
    let mut x =
        fixture.upload(&values::<f32>(comm.rank(), PERIOD).repeat(repeats * comm.size()))?;
    together(fixture, path, || {
        comm.reduce_scatter_in_place(&mut x, Sum)?;
        comm.all_gather_in_place(&mut x)
    })?;
    let is_right = read(fixture, &x)? == sums::<f32>(fixture, PERIOD).repeat(repeats * comm.size());
    assert!(is_right);
    Ok(())
}

fn fused_and_scalar(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, own) = (&*fixture.comm, values::<bf16>(fixture.rank(), 40));
    let upload = |len| fixture.upload(&own[..len]);
    let mut buffers = (1..=40).map(upload).collect::<Result<Vec<_>>>()?;
    together(fixture, path, || comm.all_reduce_fused(&mut buffers, Sum))?;
    for buffer in &buffers {
        assert_bits(fixture, buffer, &sums(fixture, buffer.len()))?;
    }
    for (&term, sum) in own.iter().zip(sums::<bf16>(fixture, 40)) {
        assert_eq!(comm.all_reduce_scalar(term, Sum)?, sum);
    }
    Ok(())
}

/// The norm of the last row is the same alone, in a batch, and from each kernel.
fn a_row_in_any_batch(fixture: &Fixture, _: AllReducePath) -> Result {
    const ROW: usize = 5121;
    let (weight, mut results) = (fixture.upload(&values::<f32>(100, ROW))?, Vec::new());
    for path in [OneShot, TwoShot, Pipelined, Ordered] {
        let comm = fixture.join(builder().force_path(path))?;
        for rows in [1, 6] {
            let paths = comm.all_reduce_paths();
            assert_eq!(paths.path_with_norm(DataType::F32, rows, ROW), path);
            let batch = |seed| [values(200, (rows - 1) * ROW), values::<f32>(seed, ROW)].concat();
            let mut x = fixture.upload(&batch(comm.rank()))?;
            let mut residual = fixture.upload(&batch(101))?;
            fixture.together(&comm, || {
                comm.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, 1e-6)
            })?;
            let row = read(fixture, &x)?.split_off((rows - 1) * ROW);
            results.extend(fixture.all_gather(row.iter().flat_map(|x| x.to_ne_bytes()).collect()));
        }
        fixture.close(comm)?;
    }
    assert!(results.iter().all(|row| *row == results[0]));
    Ok(())
}

fn the_rest_is_refused(fixture: &Fixture, _: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    let (mut x, mut part) = (fixture.upload(&[2_f32; 4])?, fixture.upload(&[0_f32; 2])?);
    let mut doubles = fixture.upload(&[2_f64; 4])?;
    for outcome in [
        comm.all_reduce_in_place(&mut x, Prod),
        comm.all_reduce_in_place(&mut x, PreMulSum(2_f32)),
        comm.all_reduce_in_place(&mut doubles, Sum),
        comm.all_reduce_fused([&mut doubles], Sum),
        comm.all_reduce_scalar(1_f64, Avg).map(drop),
        comm.reduce_in_place(&mut doubles, Sum, 0),
        comm.reduce_scatter(&x, &mut part, Prod),
    ] {
        assert_fails(outcome, "would not be reproducible");
    }
    fixture.together(comm, || comm.all_reduce_in_place(&mut doubles, Max))?;
    fixture.assert_holds(&x, &[2.0; 4])?;
    fixture.assert_usable(comm)
}
