//! Sums of any length, alignment and bit pattern.

use nccl::AllReducePath::{self, Nccl, OneShot, Ordered, Pipelined, TwoShot};
use nccl::ReduceOp::{Avg, Max, Sum};
use nccl::{DataType, MemoryKind};
use nccl_harness::fixture::{Fixture, assert_same, download};
use nccl_harness::{Result, Suite};

use crate::numbers::{Float, assert_bits, bits, each_type, ordered_sum, padded, sums, values};
use crate::worlds::{assert_path, case, together};

pub fn register(suite: &mut Suite) {
    for path in [OneShot, TwoShot, Pipelined, Ordered] {
        case(suite, path, "any_length_and_alignment", |fixture, path| {
            each_type!(any_length_and_alignment(fixture, path))
        });
        case(suite, path, "every_bit_pattern", |fixture, path| {
            each_type!(every_bit_pattern(fixture, path))
        })
        .on("p2,t4");
        case(suite, path, "any_kind_of_memory", any_kind_of_memory).on("p2,t2");
    }
    for path in [OneShot, TwoShot] {
        case(
            suite,
            path,
            "the_largest_and_beyond",
            the_largest_and_beyond,
        )
        .on("t4");
    }
    case(
        suite,
        OneShot,
        "the_rest_goes_to_nccl",
        the_rest_goes_to_nccl,
    )
    .on("p2,t4");
}

fn any_length_and_alignment<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    let comm = &*fixture.comm;
    for (turn, len) in [1, 7, 8, 259, 4096, 20_001].into_iter().enumerate() {
        // The ranks need not agree on alignment.
        let (from, to) = ((turn + comm.rank()) % 8, turn * comm.rank() % 3);
        assert_path(comm, T::TYPE, len, path);
        let mut src = fixture.upload(&padded(from, &values::<T>(comm.rank(), len)))?;
        let mut dst = fixture.upload(&padded(to, &vec![T::narrow(0.0); len]))?;
        together(fixture, path, || {
            let mut src = src.slice_mut(from..from + len);
            comm.all_reduce(&src, &mut dst.slice_mut(to..to + len), Sum)?;
            comm.all_reduce_in_place(&mut src, Sum)
        })?;
        let expected = sums(fixture, len);
        assert_bits(fixture, &dst, &padded(to, &expected))?;
        assert_bits(fixture, &src, &padded(from, &expected))?;
    }
    Ok(())
}

/// The other ranks add -0.0, which changes nothing.
fn every_bit_pattern<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    let patterns = (0..1 << 16).flat_map(|bits| [bits, bits << 16, bits << 16 | bits]);
    let patterns = Vec::from_iter(patterns.map(T::from_pattern));
    let terms = |rank| {
        let term = |(index, &value)| match index % fixture.size() == rank {
            true => value,
            false => T::narrow(-0.0),
        };
        Vec::from_iter(patterns.iter().enumerate().map(term))
    };
    assert_path(&fixture.comm, T::TYPE, patterns.len(), path);
    let mut x = fixture.upload(&terms(fixture.rank()))?;
    together(fixture, path, || {
        fixture.comm.all_reduce_in_place(&mut x, Sum)
    })?;
    assert_bits(fixture, &x, &patterns)
}

fn any_kind_of_memory(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, len) = (&*fixture.comm, 9001);
    let plain = fixture.upload(&values::<f32>(comm.rank(), len))?;
    for kind in [MemoryKind::Registered, MemoryKind::Window] {
        let mut buffer = fixture.between_barriers(|| Ok(comm.alloc::<f32>(len, kind)?))?;
        together(fixture, path, || {
            comm.all_reduce(&plain, &mut buffer, Sum)?;
            comm.all_reduce_in_place(&mut buffer, Sum)
        })?;
        let twice = ordered_sum(comm.size(), 1, |_| sums::<f32>(fixture, len));
        assert_same(&bits(&download(comm, &buffer.as_view())?), &bits(&twice));
        fixture.between_barriers(|| {
            drop(buffer);
            Ok(())
        })?;
    }
    Ok(())
}

fn the_largest_and_beyond(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, paths) = (&*fixture.comm, fixture.comm.all_reduce_paths());
    let (bytes, next) = match path {
        OneShot => (paths.one_shot_bytes, TwoShot),
        _ => (paths.two_shot_bytes, Nccl),
    };
    for (len, path) in [(bytes / 4, path), (bytes / 4 + 1, next)] {
        assert_path(comm, DataType::F32, len, path);
        // Whole numbers, which NCCL adds exactly too.
        let terms = |rank| Vec::from_iter((0..len).map(|index| (index + rank) as f32));
        let mut x = fixture.upload(&terms(comm.rank()))?;
        together(fixture, path, || comm.all_reduce_in_place(&mut x, Sum))?;
        fixture.assert_holds(&x, &ordered_sum(comm.size(), 1, terms))?;
    }
    Ok(())
}

fn the_rest_goes_to_nccl(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, paths) = (&*fixture.comm, fixture.comm.all_reduce_paths());
    for (data_type, count, op) in [
        (DataType::F32, 0, Sum),
        (DataType::F32, 4, Max),
        (DataType::F32, 4, Avg),
        (DataType::F64, 4, Sum),
        (DataType::I32, 4, Sum),
        (DataType::Bf16, usize::MAX, Sum),
    ] {
        assert_eq!(paths.path(data_type, count, op), Nccl);
    }
    let mut x = fixture.upload(&[comm.rank() as f32; 4])?;
    fixture.together(comm, || {
        comm.all_reduce_in_place(&mut x.slice_mut(..0), Sum)?;
        comm.all_reduce_in_place(&mut x, Max)
    })?;
    fixture.assert_holds(&x, &[(comm.size() - 1) as f32; 4])?;
    fixture.assert_usable(comm)
}
