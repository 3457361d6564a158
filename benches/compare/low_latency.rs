//! Our own kernels against NCCL's, called from C on the same communicator, on random bf16.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use cudarc::driver::CudaViewMut;
use half::bf16;
use nccl::MemoryKind::{Plain, Window};
use nccl::ReduceOp::Sum;
use nccl::{AllReducePaths, Comm, CommBuffer, DataType, Graph};

use crate::Result;
use crate::baseline::Collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::baseline::Rows;
use crate::ranks::{Rank, run_with, size_name};

const ROW_LEN: usize = 4096;
const LARGEST: usize = 256 << 20;
const COLLECTIVES: [Collective; 3] = [AllReduce, AllGather, ReduceScatter];

/// In each graph, and in each round of small eager calls.
const CALLS: usize = 120;

pub fn run(size: usize) -> Result {
    run_with(Comm::builder().low_latency(true), size, |rank| {
        let builder = Comm::builder().timeout(Duration::from_secs(20));
        let start = Instant::now();
        let reproducible = builder.reproducible(true).split(rank.comm, Some(0), 0)?;
        let (reproducible, set_up) = (reproducible.ok_or("no child")?, start.elapsed());
        // First, since NCCL's direct calls are slower on a communicator that has been captured.
        eager(rank, &reproducible)?;
        for kib in [8, 64, 256, 1024, 4096] {
            (COLLECTIVES.iter())
                .try_for_each(|&which| in_a_graph(rank, &reproducible, which, kib << 10))?;
            with_the_norm(rank, kib << 10)?;
        }
        if rank.comm.rank() == 0 {
            println!("\nWith low_latency, {}.", rank.comm.all_reduce_paths());
            println!("With reproducible, {}.", reproducible.all_reduce_paths());
            println!("A split took {set_up:.0?}, with NCCL's connecting and our set-up.");
        }
        rank.barrier();
        Ok(())
    })
}

/// A call, out of place, whose larger buffer has so many bytes.
#[derive(Clone, Copy)]
struct Call(Collective, usize);

impl Call {
    /// Of the input and the output.
    fn lens(self, ranks: usize) -> [usize; 2] {
        let len = self.1 / size_of::<bf16>();
        [AllGather, ReduceScatter].map(|which| if self.0 == which { len / ranks } else { len })
    }

    fn make(
        self,
        comm: &Comm,
        [src, dst]: [&mut CudaViewMut<'_, bf16>; 2],
        times: usize,
    ) -> nccl::Result<()> {
        let [input, output] = self.lens(comm.size());
        let (src, mut dst) = (src.slice(..input), dst.slice_mut(..output));
        (0..times).try_for_each(|_| match self.0 {
            AllReduce => comm.all_reduce(&src, &mut dst, Sum),
            AllGather => comm.all_gather(&src, &mut dst),
            ReduceScatter => comm.reduce_scatter(&src, &mut dst, Sum),
        })
    }

    fn make_in_c(
        self,
        rank: &Rank<'_>,
        [src, dst]: [&mut CudaViewMut<'_, bf16>; 2],
        times: usize,
    ) -> Result {
        let [input, output] = self.lens(rank.comm.size());
        // SAFETY: the lengths suit it, and the buffers outlive the measurement, which ends with a wait.
        unsafe {
            (rank.c).enqueue_collective(self.0, [&src.slice(..input), &dst.slice(..output)], times)
        }
    }

    fn name(self, how: &str, paths: &AllReducePaths) -> String {
        let (data_type, len) = (DataType::Bf16, self.1 / size_of::<bf16>());
        let (name, path) = match self.0 {
            AllReduce => ("all-reduce", paths.path(data_type, len, Sum)),
            AllGather => ("all-gather", paths.all_gather_path(data_type, len)),
            ReduceScatter => (
                "reduce-scatter",
                paths.reduce_scatter_path(data_type, len, Sum),
            ),
        };
        format!("{name} of {}, {how} ({path})", size_name(self.1))
    }
}

fn eager(rank: &Rank<'_>, reproducible: &Comm) -> Result {
    let (comm, paths) = (rank.comm, rank.comm.all_reduce_paths());
    let buffers = |kind| {
        Result::Ok(RefCell::new([
            rank.random(comm, LARGEST / 2, kind)?,
            rank.random(comm, LARGEST / 2, kind)?,
        ]))
    };
    let (plain, windows) = (buffers(Plain)?, buffers(Window)?);
    let kib = [
        8,
        64,
        256,
        1 << 10,
        2 << 10,
        4 << 10,
        8 << 10,
        32 << 10,
        256 << 10,
    ];
    for call in COLLECTIVES
        .into_iter()
        .flat_map(|which| kib.map(|kib| Call(which, kib << 10)))
    {
        let times = (LARGEST / call.1).clamp(4, CALLS);
        // With no communicator, C makes the calls.
        let on = |buffers: &RefCell<[CommBuffer<bf16>; 2]>, comm: Option<&Comm>| {
            let mut buffers = buffers.borrow_mut();
            let mut views = buffers.each_mut().map(CommBuffer::as_view_mut);
            match comm {
                Some(comm) => Ok(call
                    .make(comm, views.each_mut(), times)
                    .and_then(|()| comm.synchronize())?),
                None => (call.make_in_c(rank, views.each_mut(), times))
                    .and_then(|()| rank.c.synchronize()),
            }
        };
        let [ours, exact, theirs, ours_in_windows, theirs_in_windows] = rank.measure(
            times,
            [
                &mut || on(&plain, Some(comm)),
                &mut || on(&plain, Some(reproducible)),
                &mut || on(&plain, None),
                &mut || on(&windows, Some(comm)),
                &mut || on(&windows, None),
            ],
        )?;
        rank.report_speed(&call.name("eager", paths), &ours, "NCCL", &theirs);
        rank.report_speed(
            &call.name("eager, reproducible", reproducible.all_reduce_paths()),
            &exact,
            "NCCL",
            &theirs,
        );
        rank.report_speed(
            &call.name("eager, in windows", paths.in_windows()),
            &ours_in_windows,
            "NCCL in windows",
            &theirs_in_windows,
        );
    }
    Ok(())
}

fn in_a_graph(rank: &Rank<'_>, reproducible: &Comm, which: Collective, bytes: usize) -> Result {
    let (comm, paths, call) = (rank.comm, rank.comm.all_reduce_paths(), Call(which, bytes));
    let record = |comm: &Comm, kind| {
        let [input, output] = call.lens(comm.size());
        let mut graph = Graph::new(
            comm,
            (
                rank.random(comm, input, kind)?,
                rank.random(comm, output, kind)?,
            ),
        );
        graph.record(|recorder, (mut src, mut dst)| {
            call.make(recorder, [&mut src, &mut dst], CALLS)
        })?;
        rank.barrier();
        Result::Ok(graph)
    };
    let (mut plain, mut exact, mut windows) = (
        record(comm, Plain)?,
        record(reproducible, Plain)?,
        record(comm, Window)?,
    );
    let [c_plain, c_windows] = [&mut plain, &mut windows].map(|graph| {
        let (mut src, mut dst) = graph.views_mut();
        rank.c
            .record(|_| call.make_in_c(rank, [&mut src, &mut dst], CALLS))
    });
    let (c_plain, c_windows) = (c_plain?, c_windows?);
    let [ours, ours_exact, ours_in_windows, theirs, theirs_in_windows] = rank.measure(
        CALLS,
        [
            &mut || rank.repeat(1, || plain.replay()),
            &mut || Ok(exact.replay().and_then(|()| reproducible.synchronize())?),
            &mut || rank.repeat(1, || windows.replay()),
            &mut || c_plain.replay(1),
            &mut || c_windows.replay(1),
        ],
    )?;
    for (work, ours) in [
        (call.name("in a graph", paths), &ours),
        (
            call.name("in a graph, reproducible", reproducible.all_reduce_paths()),
            &ours_exact,
        ),
    ] {
        rank.report_speed(&work, ours, "NCCL", &theirs);
        rank.report_speed(&work, ours, "NCCL in windows", &theirs_in_windows);
    }
    let work = call.name("in a graph, in windows", paths.in_windows());
    rank.report_speed(
        &work,
        &ours_in_windows,
        "NCCL in windows",
        &theirs_in_windows,
    );
    Ok(())
}

fn with_the_norm(rank: &Rank<'_>, bytes: usize) -> Result {
    let (comm, len) = (rank.comm, bytes / size_of::<bf16>());
    let random = |len| rank.random(comm, len, Plain);
    let mut graph = Graph::new(comm, (random(len)?, random(len)?, random(ROW_LEN)?));
    graph.record(|recorder, (mut x, mut residual, weight)| {
        (0..CALLS).try_for_each(|_| {
            recorder.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, Rows::EPS)
        })
    })?;
    rank.barrier();
    let (x, residual, weight) = graph.buffers();
    // SAFETY: the buffers outlive the measurement, which ends with a wait, and C's graph.
    let rows = unsafe { Rows::of([x, residual, weight].map(|buffer| buffer.as_view())) };
    let in_c = rank.c.record(|c| c.enqueue_sum_rows(&rows, CALLS))?;
    let [ours, theirs] = rank.measure(
        CALLS,
        [&mut || rank.repeat(1, || graph.replay()), &mut || {
            in_c.replay(1)
        }],
    )?;
    let work = Call(AllReduce, bytes).name("with the norm, in a graph", comm.all_reduce_paths());
    rank.report_speed(&work, &ours, "NCCL", &theirs);
    Ok(())
}
