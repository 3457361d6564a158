//! Buckets that have a shard for each rank.

use nccl::{MemoryKind, ReduceOp};
use nccl_harness::fixture::{Fixture, assert_same, download, terms_of, with_fixture};
use nccl_harness::{Result, Suite, why};

use crate::memory::KINDS;

pub fn register(suite: &mut Suite) {
    suite.case(
        "sharding::scatters_and_gathers",
        with_fixture(scatter_and_gather),
    );
    (suite.case(
        "sharding::a_prefetch_overlaps_another_buckets_work",
        with_fixture(prefetch),
    ))
    .emulator_only(why::INJECTS)
    .on("t2");
}

fn scatter_and_gather(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    for (kind, lens) in KINDS.into_iter().zip([&[1][..], &[7, 0, 130], &[64, 3]]) {
        let mut bucket = fixture.together(comm, || comm.alloc_sharded_bucket::<i32>(lens, kind))?;
        let (len, shard) = (bucket.as_view().len(), bucket.shard_range());
        let used = bucket.ranges().last().map_or(0, |last| last.end);
        assert_eq!(len, used.next_multiple_of(4 * comm.size()));
        assert_eq!(
            (shard.start, shard.len()),
            (comm.rank() * shard.len(), len / comm.size())
        );

        (comm.stream()).memcpy_htod(&terms_of(comm.rank(), len), &mut bucket.as_view_mut())?;
        fixture.together(comm, || {
            comm.reduce_scatter_in_place(&mut bucket, ReduceOp::Sum)
        })?;
        assert_same(
            &download(comm, &bucket.shard())?,
            &fixture.sums(len)[shard.clone()],
        );
        let negated = Vec::from_iter(fixture.sums(len).iter().map(|sum| -sum));
        (comm.stream()).memcpy_htod(&negated[shard], &mut bucket.shard_mut())?;
        fixture.together(comm, || comm.all_gather_in_place(&mut bucket))?;
        assert_same(&download(comm, &bucket.as_view())?, &negated);
        fixture.between_barriers(move || {
            drop(bucket);
            Ok(())
        })?;
    }
    Ok(())
}

/// What the manual advises: the gather ends while the other layer's work cannot.
fn prefetch(fixture: &Fixture) -> Result {
    let (comm, side) = (&*fixture.comm, fixture.comm.on(&fixture.side));
    let layer = || comm.alloc_sharded_bucket::<i32>(&[100], MemoryKind::Plain);
    let (mut computed, mut fetched) = (layer()?, layer()?);
    comm.synchronize()?;
    let held = nccl_emulator::hold(comm.stream().cu_stream());
    comm.stream().memset_zeros(&mut computed.as_view_mut())?;
    side.all_gather_in_place(&mut fetched)?;
    side.synchronize()?;
    drop(held);
    Ok(comm.synchronize()?)
}
