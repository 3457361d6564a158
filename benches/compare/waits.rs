//! What it costs that a wait can be trusted.

use nccl::ReduceOp::Sum;
use nccl::{Comm, UniqueId};

use crate::Result;
use crate::ranks::{Rank, size_name};
use crate::timing::{Metric, Row, Times};

const WAITS: usize = 40;
const CALLS: usize = 512;

fn report(rank: &Rank<'_>, (work, ours): (&str, &Times), (against, theirs): (&str, &Times)) {
    rank.report(Row {
        work,
        ours,
        against,
        theirs,
        metric: Metric::Difference,
        in_c: None,
    });
}

pub fn run(rank: &Rank<'_>) -> Result {
    let (comm, stream) = (rank.comm, rank.comm.stream());
    let alone = Comm::new(stream.clone(), &UniqueId::new()?, 0, 1)?;
    for bytes in [8, 32 << 20] {
        let (src, mut dst, mut other) = (rank.ones(bytes)?, rank.ones(bytes)?, rank.ones(bytes)?);
        let [ours, theirs] = rank.measure(
            WAITS,
            [
                &mut || {
                    (0..WAITS).try_for_each(|_| {
                        comm.all_reduce(&src, &mut dst, Sum)?;
                        Ok(comm.synchronize()?)
                    })
                },
                &mut || {
                    (0..WAITS).try_for_each(|_| {
                        comm.all_reduce(&src, &mut other, Sum)?;
                        Ok(stream.synchronize()?)
                    })
                },
            ],
        )?;
        let work = format!("all-reduce of {} and its wait", size_name(bytes));
        report(rank, (&work, &ours), ("the stream's own wait", &theirs));
    }

    // NCCL is not given an empty call, so this is the most that ranks can contend for their board.
    let (mut one, mut other) = (rank.ones(8)?, rank.ones(8)?);
    let [ours, theirs] = rank.measure(
        CALLS,
        [
            &mut || {
                Ok((0..CALLS)
                    .try_for_each(|_| comm.all_reduce_in_place(&mut one.slice_mut(..0), Sum))?)
            },
            &mut || {
                Ok((0..CALLS)
                    .try_for_each(|_| alone.all_reduce_in_place(&mut other.slice_mut(..0), Sum))?)
            },
        ],
    )?;
    report(
        rank,
        ("an empty call", &ours),
        ("one with no peer", &theirs),
    );
    Ok(comm.synchronize()?)
}
