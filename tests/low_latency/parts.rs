//! All-gathers and reduce-scatters of any length and alignment.

use nccl::AllReducePath::{self, Nccl, OneShot, Pipelined};
use nccl::ReduceOp::{Avg, Sum};
use nccl::{AllGather, DataType, Graph, ReduceScatter};
use nccl_harness::fixture::{Fixture, assert_same, download};
use nccl_harness::{Result, Suite};

use crate::numbers::{Float, assert_bits, each_type, ordered_sum, padded, sums, values};
use crate::worlds::{case, in_parts, together};

pub fn register(suite: &mut Suite) {
    for path in [OneShot, Pipelined] {
        case(suite, path, "reduce_scatters", |fixture, path| {
            each_type!(reduce_scatters(fixture, path))
        })
        .on("p2,p3,t4");
        case(suite, path, "all_gathers", all_gathers).on("p2,p3,t4");
        case(
            suite,
            path,
            "parts_in_a_recorded_group",
            in_a_recorded_group,
        )
        .on("p2,t4");
    }
    case(
        suite,
        OneShot,
        "the_largest_parts_and_beyond",
        the_largest_and_beyond,
    )
    .on("t2");
    case(
        suite,
        Pipelined,
        "more_than_the_inbox_holds",
        more_than_the_inbox_holds,
    )
    .on("t2");
}

fn reduce_scatters<T: Float>(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, rank) = (&*fixture.comm, fixture.rank());
    for (turn, part) in [1, 7, 8, 259, 5001].into_iter().enumerate() {
        let (op, divisor) = [(Sum, 1), (Avg, comm.size())][turn % 2];
        // The ranks need not agree on alignment.
        let (from, to, len) = ((turn + rank) % 8, turn * rank % 3, part * comm.size());
        assert_eq!(
            comm.all_reduce_paths()
                .reduce_scatter_path(T::TYPE, len, op),
            path
        );
        let (mut terms, own) = (values::<T>(rank, len), rank * part..(rank + 1) * part);
        let mut src = fixture.upload(&padded(from, &terms))?;
        let mut dst = fixture.upload(&padded(to, &vec![T::narrow(0.0); part]))?;
        in_parts(fixture, (path, 2), || {
            let mut src = src.slice_mut(from..from + len);
            comm.reduce_scatter(&src, &mut dst.slice_mut(to..to + part), op)?;
            comm.reduce_scatter_in_place(&mut src, op)
        })?;
        let all = ordered_sum(comm.size(), divisor, |rank| values::<T>(rank, len));
        terms[own.clone()].copy_from_slice(&all[own.clone()]);
        assert_bits(fixture, &dst, &padded(to, &terms[own]))?;
        assert_bits(fixture, &src, &padded(from, &terms))?;
    }
    Ok(())
}

fn all_gathers(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, rank) = (&*fixture.comm, fixture.rank());
    for (turn, part) in [1, 15, 16, 259, 20_001].into_iter().enumerate() {
        let (start, len) = ((turn + rank) % 16, part * comm.size());
        assert_eq!(
            comm.all_reduce_paths().all_gather_path(DataType::U8, len),
            path
        );
        let all = Vec::from_iter((0..len).map(|index| (index % 251) as u8 + 1));
        let (own, expected) = (
            rank * part..(rank + 1) * part,
            [&vec![0; start][..], &all, &[0; 17]].concat(),
        );
        let src = fixture.upload(&all)?;
        let mut only_own = vec![0; expected.len()];
        only_own[start..][own.clone()].copy_from_slice(&all[own.clone()]);
        let (mut dst, mut in_place) = (
            fixture.upload(&vec![0; expected.len()])?,
            fixture.upload(&only_own)?,
        );
        in_parts(fixture, (path, 2), || {
            comm.all_gather(&src.slice(own), &mut dst.slice_mut(start..start + len))?;
            comm.all_gather_in_place(&mut in_place.slice_mut(start..start + len))
        })?;
        fixture.assert_holds(&dst, &expected)?;
        fixture.assert_holds(&in_place, &expected)?;
    }
    Ok(())
}

fn in_a_recorded_group(fixture: &Fixture, path: AllReducePath) -> Result {
    let (comm, len) = (&*fixture.comm, 333 * fixture.size());
    let terms = || fixture.upload(&values::<f32>(comm.rank(), len));
    let mut graph = Graph::new(comm, (terms()?, terms()?));
    in_parts(fixture, (path, 4), || {
        graph.record(|recorder, (mut x, mut y)| {
            recorder.reduce_scatter_in_place(&mut x, Sum)?;
            nccl::group(|group| {
                group.add(recorder, AllGather::in_place(&mut x))?;
                group.add(recorder, ReduceScatter::in_place(&mut y, Sum))
            })?;
            recorder.all_gather_in_place(&mut y)
        })
    })?;
    together(fixture, path, || {
        graph.replay().and_then(|()| graph.replay())
    })?;
    let twice = ordered_sum(comm.size(), 1, |_| sums::<f32>(fixture, len));
    assert_bits(fixture, &graph.buffers().0, &twice)?;
    assert_bits(fixture, &graph.buffers().1, &twice)?;
    fixture
        .between_barriers(|| Ok(graph.into_buffers()))
        .map(drop)
}

/// Both halves of an all-reduce, on whole numbers, which NCCL adds exactly too.
fn assert_halves(fixture: &Fixture, path: AllReducePath, len: usize) -> Result {
    let (comm, paths) = (&*fixture.comm, fixture.comm.all_reduce_paths());
    assert_eq!(paths.reduce_scatter_path(DataType::F32, len, Sum), path);
    assert_eq!(paths.all_gather_path(DataType::F32, len), path);
    let repeated = |period: Vec<f32>| Vec::from_iter(period.into_iter().cycle().take(len));
    let terms = |rank| Vec::from_iter((0..1021).map(|index| (index + rank) as f32));
    let mut x = fixture.upload(&repeated(terms(comm.rank())))?;
    in_parts(fixture, (path, 2), || {
        comm.reduce_scatter_in_place(&mut x, Sum)?;
        comm.all_gather_in_place(&mut x)
    })?;
    let result = fixture.between_barriers(|| download(comm, &x))?;
    assert_same(&result, &repeated(ordered_sum(comm.size(), 1, terms)));
    Ok(())
}

fn the_largest_and_beyond(fixture: &Fixture, path: AllReducePath) -> Result {
    let len = fixture.comm.all_reduce_paths().all_gather.one_shot_bytes / 4;
    assert_halves(fixture, path, len)?;
    assert_halves(fixture, Nccl, len + fixture.size())
}

fn more_than_the_inbox_holds(fixture: &Fixture, path: AllReducePath) -> Result {
    assert_halves(
        fixture,
        path,
        ((9 << 20) / fixture.size() + 1) * fixture.size(),
    )
}
