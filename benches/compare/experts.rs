//! A dispatch and a combine against what NCCL offers for that, called from C, on random bf16.

use std::time::Duration;

use half::bf16;
use nccl::MemoryKind::{self, Plain, Window};
use nccl::{Comm, CommBuffer, ExpertShape, Graph, GraphBuffers};

use crate::Result;
use crate::baseline::{Tokens, address};
use crate::ranks::{Rank, noise, run_with};

/// Hidden, experts and top-k.
const MODELS: [[usize; 3]; 3] = [[7168, 256, 8], [2048, 128, 8], [4096, 8, 2]];
const ALIGNMENT: usize = 16;

/// In a round, up to 128 tokens. With few, the launch and the wait would be much of the time.
const CALLS: usize = 60;

pub fn run(size: usize) -> Result {
    run_with(Comm::builder().low_latency(true), size, |rank| {
        let builder = Comm::builder()
            .timeout(Duration::from_secs(20))
            .low_latency(false);
        let through_nccl = builder.split(rank.comm, Some(0), 0)?.ok_or("no child")?;
        // A first message would wait for the whole GPU, which the ranks may share.
        [rank.comm, &through_nccl]
            .into_iter()
            .try_for_each(Comm::connect)?;
        let decoding = MODELS
            .into_iter()
            .flat_map(|model| [1, 8, 32, 128].map(|tokens| (model, tokens)));
        for ([hidden, experts, top_k], max_tokens) in decoding.chain([(MODELS[1], 4096)]) {
            compare(
                rank,
                &through_nccl,
                ExpertShape {
                    experts,
                    top_k,
                    hidden,
                    max_tokens,
                },
            )?;
        }
        rank.barrier();
        Ok(())
    })
}

/// Each token's experts differ.
fn ids(rank: usize, shape: ExpertShape) -> Vec<i32> {
    let choose = |token| {
        let mut all = Vec::from_iter(0..shape.experts as i32);
        all.sort_by_cached_key(|&id| noise(rank, token * shape.experts + id as usize));
        all.into_iter().take(shape.top_k)
    };
    (0..shape.max_tokens).flat_map(choose).collect()
}

fn record(
    rank: &Rank<'_>,
    comm: &Comm,
    shape: ExpertShape,
    (is_grouped, calls): (bool, usize),
) -> Result<Graph<impl GraphBuffers + use<>>> {
    rank.barrier();
    let (stream, experts) = (comm.stream(), comm.experts::<bf16>(shape)?);
    let rows = if is_grouped {
        experts.grouped_rows(ALIGNMENT)?
    } else {
        comm.size() * shape.max_tokens
    };
    let random = |rows| rank.random(comm, rows * shape.hidden, Plain);
    let ids = stream.clone_htod(&ids(comm.rank(), shape))?;
    let weights = stream.clone_htod(&vec![0.5; ids.len()])?;
    let buffers = (
        experts,
        random(shape.max_tokens)?,
        ids,
        weights,
        random(rows)?,
        random(shape.max_tokens)?,
    );
    let mut graph = Graph::new(comm, buffers);
    graph.record(|recorder, (mut experts, x, ids, weights, mut y, mut out)| {
        (0..calls).try_for_each(|_| {
            let received = experts.on(recorder).dispatch(&x, &ids, &weights)?;
            match is_grouped {
                true => received.group(ALIGNMENT, &mut y)?.combine(&y, &mut out),
                false => received.combine(&y, &mut out),
            }
        })
    })?;
    rank.barrier();
    Ok(graph)
}

/// C's buffers, which must outlive the use of its description of them.
fn tokens(
    rank: &Rank<'_>,
    shape: ExpertShape,
    kind: MemoryKind,
) -> Result<(Tokens, Vec<CommBuffer<bf16>>)> {
    let (ranks, rows, choices) = (
        rank.comm.size(),
        shape.max_tokens * shape.hidden,
        4 * shape.max_tokens * shape.top_k,
    );
    let lens = [
        rows,
        ranks * rows,
        ranks * rows,
        rows,
        choices,
        ranks * choices,
    ];
    let buffers =
        (lens.iter().map(|&len| rank.random(rank.comm, len, kind))).collect::<Result<Vec<_>>>()?;
    let addresses = std::array::from_fn(|index| address(&buffers[index].as_view()));
    Ok((
        Tokens {
            addresses,
            count: shape.max_tokens,
            hidden: shape.hidden,
            top_k: shape.top_k,
        },
        buffers,
    ))
}

fn compare(rank: &Rank<'_>, through_nccl: &Comm, shape: ExpertShape) -> Result {
    let (comm, calls) = (rank.comm, (128 * CALLS / shape.max_tokens).clamp(1, CALLS));
    let (own, each) = (ids(comm.rank(), shape), shape.experts / comm.size());
    let count = |to| {
        own.chunks(shape.top_k)
            .filter(|ids| ids.iter().any(|&id| id as usize / each == to))
            .count() as i32
    };
    let counts = comm
        .stream()
        .clone_htod(&Vec::from_iter((0..2 * comm.size()).map(count)))?;
    let ((plain, _plain), (windows, _windows)) =
        (tokens(rank, shape, Plain)?, tokens(rank, shape, Window)?);
    let mut by_token = record(rank, comm, shape, (false, calls))?;
    let mut grouped = record(rank, comm, shape, (true, calls))?;
    let mut by_nccl = record(rank, through_nccl, shape, (false, calls))?;
    let [c_plain, c_windows] = [&plain, &windows].map(|tokens| {
        // SAFETY: the buffers have those sizes, and outlive the measurement and C's graphs.
        (rank.c).record(|c| unsafe { c.enqueue_gathering(tokens, calls) })
    });
    let (c_plain, c_windows) = (c_plain?, c_windows?);
    let [
        ours,
        ours_grouped,
        ours_by_nccl,
        gathering,
        in_windows,
        sending,
    ] = rank.measure(
        calls,
        [
            &mut || rank.repeat(1, || by_token.replay()),
            &mut || rank.repeat(1, || grouped.replay()),
            &mut || Ok(by_nccl.replay().and_then(|()| through_nccl.synchronize())?),
            &mut || c_plain.replay(1),
            &mut || c_windows.replay(1),
            // SAFETY: as above, and each count is of this rank's tokens.
            &mut || unsafe { rank.c.send_tokens(&plain, &counts.as_view(), calls) },
        ],
    )?;
    let ExpertShape {
        experts,
        top_k,
        hidden,
        max_tokens,
    } = shape;
    let work = format!("{max_tokens} tokens of {hidden}, top {top_k} of {experts}");
    let gather = "all-gather and reduce-scatter";
    rank.report_speed(&work, &ours, gather, &gathering);
    rank.report_speed(&work, &ours, "the same in windows", &in_windows);
    rank.report_speed(&work, &ours, "counts on the host, then messages", &sending);
    rank.report_speed(
        &format!("{work}, grouped"),
        &ours_grouped,
        gather,
        &gathering,
    );
    rank.report_speed(
        &format!("{work}, without low_latency"),
        &ours_by_nccl,
        gather,
        &gathering,
    );
    Ok(())
}
