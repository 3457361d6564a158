//! Our own all-reduce against NCCL's, called from C on the same communicator, in bf16.

use std::time::{Duration, Instant};

use cudarc::driver::CudaSlice;
use half::bf16;
use nccl::ReduceOp::Sum;
use nccl::{Comm, DataType, Graph, MemoryKind};

use crate::Result;
use crate::baseline::Rows;
use crate::ranks::{Rank, run_with, size_name};
use crate::timing::{Metric, Row, Times};

const ROW_LEN: usize = 4096;
const LARGEST: usize = 256 << 20;

/// In each graph, and in each round of small eager calls.
const CALLS: usize = 120;

/// `x`, the residual and the weight.
type Buffers = (CudaSlice<bf16>, CudaSlice<bf16>, CudaSlice<bf16>);

pub fn run(size: usize) -> Result {
    run_with(Comm::builder().low_latency(true), size, |rank| {
        let builder = Comm::builder().timeout(Duration::from_secs(20));
        let start = Instant::now();
        let reproducible = builder.reproducible(true).split(rank.comm, Some(0), 0)?;
        let (reproducible, set_up) = (reproducible.ok_or("no child")?, start.elapsed());
        // First, since NCCL's direct calls are slower on a communicator that has been captured.
        eager(rank, &reproducible)?;
        for kib in [8, 64, 256, 1024] {
            in_a_graph(rank, &reproducible, kib << 10, false)?;
            in_a_graph(rank, &reproducible, kib << 10, true)?;
        }
        if rank.comm.rank() == 0 {
            println!("\nWith low_latency, {}.", rank.comm.all_reduce_paths());
            println!("A split took {set_up:.0?}, with NCCL's connecting and our set-up.");
        }
        rank.barrier();
        Ok(())
    })
}

fn report(rank: &Rank<'_>, work: &str, ours: &Times, against: &str, theirs: &Times) {
    rank.report(Row {
        work,
        ours,
        against,
        theirs,
        metric: Metric::Speedup,
        in_c: None,
    });
}

fn record(rank: &Rank<'_>, comm: &Comm, len: usize, has_norm: bool) -> Result<Graph<Buffers>> {
    let zeros = |len| comm.stream().alloc_zeros(len);
    let mut graph = Graph::new(comm, (zeros(len)?, zeros(len)?, zeros(ROW_LEN)?));
    rank.barrier();
    graph.record(|recorder, (mut x, mut residual, weight)| {
        (0..CALLS).try_for_each(|_| match has_norm {
            true => recorder.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, Rows::EPS),
            false => recorder.all_reduce_in_place(&mut x, Sum),
        })
    })?;
    rank.barrier();
    Ok(graph)
}

fn in_a_graph(rank: &Rank<'_>, reproducible: &Comm, bytes: usize, has_norm: bool) -> Result {
    let (comm, len) = (rank.comm, bytes / size_of::<bf16>());
    rank.barrier();
    let window = comm.alloc::<bf16>(len, MemoryKind::Window)?;
    let mut graph = record(rank, comm, len, has_norm)?;
    let mut exact = record(rank, reproducible, len, has_norm)?;
    let (x, residual, weight) = graph.buffers();
    let [c_plain, c_window] = [x.as_view(), window.as_view()].map(|x| {
        let views = [x, residual.as_view(), weight.as_view()];
        // SAFETY: the buffers outlive the measurement, which ends with a wait, and C's graphs.
        let rows = unsafe { Rows::of(&views[..if has_norm { 3 } else { 1 }]) };
        rank.c.record(|c| c.enqueue_sum_rows(&rows, CALLS))
    });
    let (c_plain, c_window) = (c_plain?, c_window?);
    let [ours, ours_exact, plain, windowed] = rank.measure(
        CALLS,
        [
            &mut || rank.repeat(1, || graph.replay()),
            &mut || Ok(exact.replay().and_then(|()| reproducible.synchronize())?),
            &mut || c_plain.replay(1),
            &mut || c_window.replay(1),
        ],
    )?;

    let path = comm.all_reduce_paths().path(DataType::Bf16, len, Sum);
    let norm = if has_norm { " with the norm" } else { "" };
    let work = format!("{}{norm}, in a graph", size_name(bytes));
    let (fast, kind) = (&format!("{work} ({path})"), window.kind());
    report(rank, fast, &ours, "NCCL", &plain);
    report(
        rank,
        fast,
        &ours,
        &format!("NCCL, {kind:?} memory"),
        &windowed,
    );
    report(
        rank,
        &format!("{work}, reproducible"),
        &ours_exact,
        "low_latency",
        &ours,
    );
    Ok(())
}

fn eager(rank: &Rank<'_>, reproducible: &Comm) -> Result {
    let comm = rank.comm;
    rank.barrier();
    let mut buffer = comm.stream().alloc_zeros::<bf16>(LARGEST / 2)?;
    let small = [16, 8 << 10, 64 << 10, 256 << 10];
    for bytes in small
        .into_iter()
        .chain([1, 2, 4, 8, 32, 256].map(|mib| mib << 20))
    {
        let x = std::cell::RefCell::new(buffer.slice_mut(..bytes / 2));
        // SAFETY: the buffer outlives the measurements, which end with a wait.
        let rows = unsafe { Rows::of(&[x.borrow().as_view()]) };
        let times = (LARGEST / bytes).clamp(4, CALLS);
        let sum_on = |comm: &Comm| {
            (0..times).try_for_each(|_| comm.all_reduce_in_place(&mut *x.borrow_mut(), Sum))?;
            Ok(comm.synchronize()?)
        };
        let [ours, theirs] = rank.measure(
            times,
            [&mut || sum_on(comm), &mut || rank.c.sum_rows(&rows, times)],
        )?;
        let path = comm.all_reduce_paths().path(DataType::Bf16, bytes / 2, Sum);
        let work = format!("{}, eager", size_name(bytes));
        report(rank, &format!("{work} ({path})"), &ours, "NCCL", &theirs);
        if bytes == LARGEST {
            let [exact, ours] =
                rank.measure(times, [&mut || sum_on(reproducible), &mut || sum_on(comm)])?;
            report(
                rank,
                &format!("{work}, reproducible"),
                &exact,
                "low_latency",
                &ours,
            );
        }
    }
    Ok(())
}
