//! Recording and replaying.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::cudarc::driver::{CudaSlice, result};
use nccl::{Comm, Error, Graph, RecvFrom, ReduceOp, SendTo};
use nccl_harness::fixture::{
    Fixture, assert_fails, builder, download, with_fixture, without_tracking,
};
use nccl_harness::{Result, Suite};

use crate::memory::{KINDS, sum_of_ranks};

pub fn register(suite: &mut Suite) {
    suite.case(
        "replay::inputs_are_rewritten_in_every_kind_of_memory",
        with_fixture(rewritten_inputs),
    );
    suite.case(
        "replay::groups_copies_and_own_work_are_recorded",
        with_fixture(mixed_work),
    );
    suite
        .case(
            "replay::a_refused_recording_changes_nothing",
            with_fixture(refusals),
        )
        .on("p1,p2,t2");
    suite
        .case(
            "replay::the_communicator_and_the_graph_can_go_first",
            with_fixture(drop_orders),
        )
        .on("p2,t2");
    suite
        .case("replay::an_abort_ends_a_stuck_replay", with_fixture(abort))
        .on("p2,t2");
    suite
        .case(
            "replay::checking_mode_compares_recordings_and_replays",
            with_fixture(checking),
        )
        .on("p2,t2");
    suite
        .case(
            "replay::a_framework_captures_for_itself",
            with_fixture(own_capture),
        )
        .on("p2,t2");
    suite
        .case("replay::works_without_blocking", with_fixture(mixed_work))
        .on("t2")
        .env("NCCL_COMM_BLOCKING", 0);
}

/// Sums four ones in place.
pub fn summing_graph(fixture: &Fixture, comm: &Comm) -> Result<Graph<CudaSlice<u32>>> {
    let mut graph = Graph::new(comm, comm.stream().clone_htod(&[1; 4])?);
    fixture.together(comm, || {
        graph.record(|recorder, mut x| recorder.all_reduce_in_place(&mut x, ReduceOp::Sum))
    })?;
    Ok(graph)
}

fn rewritten_inputs(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    for kind in KINDS {
        fixture.barrier();
        let mut graph = Graph::new(
            comm,
            (
                comm.alloc::<f32>(4, kind)?,
                comm.alloc::<f32>(4 * comm.size(), kind)?,
            ),
        );
        fixture.together(comm, || {
            graph.record(|recorder, (mut x, mut all)| {
                recorder.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
                recorder.all_gather(&x, &mut all)
            })
        })?;
        for step in 1..4 {
            let own = [(step * (comm.rank() + 1)) as f32; 4];
            comm.stream().memcpy_htod(&own, &mut graph.views_mut().0)?;
            fixture.together(comm, || graph.replay())?;
            let expected = vec![(step * sum_of_ranks(comm)) as f32; 4 * comm.size()];
            assert_eq!(
                download(comm, &graph.buffers().1.as_view())?,
                expected,
                "{kind:?}"
            );
        }
    }
    Ok(())
}

fn mixed_work(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let (me, size) = (comm.rank(), comm.size());
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let stream = comm.stream();
    let buffers = vec![
        stream.clone_htod(&vec![me as u32; size])?,
        stream.alloc_zeros(size)?,
        stream.alloc_zeros(size)?,
    ];
    let mut graph = Graph::new(comm, buffers);
    fixture.together(comm, || {
        graph.record(|recorder, mut views| {
            let [own, received, copy] = &mut views[..] else {
                unreachable!()
            };
            nccl::group(|g| {
                g.add(recorder, SendTo::new(&*own, next))?;
                g.add(recorder, RecvFrom::new(&mut *received, previous))
            })?;
            let (to, from) = (recorder.address(copy)?, recorder.address(received)?);
            // SAFETY: both buffers are the graph's, and hold `size` elements.
            unsafe { result::memcpy_dtod_async(to, from, 4 * size, recorder.stream()) }?;
            recorder.all_to_all_in_place(copy)
        })
    })?;
    assert_eq!(
        download(comm, &graph.buffers()[2])?,
        vec![0; size],
        "recording launched work"
    );
    fixture.together(comm, || graph.replay())?;
    let expected: Vec<_> = (0..size)
        .map(|from| ((from + size - 1) % size) as u32)
        .collect();
    assert_eq!(download(comm, &graph.into_buffers()[2])?, expected);
    Ok(())
}

fn refusals(fixture: &Fixture) -> Result {
    let comm: &Comm = &fixture.comm;
    let mut foreign = comm.stream().alloc_zeros::<u32>(4)?;
    assert_fails(
        Graph::new(comm, foreign.try_clone()?).replay(),
        "Call `record` first",
    );
    let mut graph = summing_graph(fixture, comm)?;

    let refused = graph.record(|recorder, x| recorder.all_reduce(&x, &mut foreign, ReduceOp::Sum));
    assert_fails(refused, "only the buffers that its graph owns");
    assert_fails(
        graph.record(|recorder, _| recorder.address(&foreign).map(drop)),
        "graph owns",
    );
    let error = graph.record(|recorder, _| recorder.barrier()).unwrap_err();
    assert!(matches!(error, Error::Capturing { .. }));
    let text = error.to_string();
    assert!(
        text.contains("involves the host") && !text.contains("Graph::record"),
        "{text}"
    );
    let mut escaped = None;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        graph.record(|recorder, mut x| {
            escaped = Some(recorder.on(comm.stream()));
            recorder.all_reduce_in_place(&mut x, ReduceOp::Prod)?;
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err());
    assert_fails(
        escaped.unwrap().broadcast(&mut foreign, 0),
        "only inside `Graph::record`",
    );

    fixture.together(comm, || graph.replay())?;
    assert_eq!(download(comm, graph.buffers())?, [comm.size() as u32; 4]);
    Ok(())
}

fn drop_orders(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder())?;
    let stream = Arc::clone(comm.stream());
    let (mut dropped, mut kept) = (
        summing_graph(fixture, &comm)?,
        summing_graph(fixture, &comm)?,
    );
    fixture.together(&comm, || dropped.replay().and_then(|()| kept.replay()))?;
    drop(comm);
    dropped.replay()?;
    kept.replay()?;
    fixture.barrier();
    drop(dropped);
    let x = kept.into_buffers();
    assert_eq!(stream.clone_dtoh(&x)?, [fixture.size().pow(2) as u32; 4]);
    Ok(())
}

fn abort(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder())?;
    let mut graph = summing_graph(fixture, &comm)?;
    fixture.together(&comm, || graph.replay())?;
    if comm.rank() == 0 {
        graph.replay()?;
    }
    fixture.barrier();
    comm.abort_handle().abort();
    // This returns only if the abort got past the graph, which is still alive.
    comm.stream().synchronize()?;
    assert!(matches!(comm.synchronize(), Err(Error::Dead { .. })));
    assert!(matches!(graph.replay(), Err(Error::Dead { .. })));
    fixture.barrier();
    Ok(())
}

fn checking(fixture: &Fixture) -> Result {
    let comm = fixture.new_comm(builder().check(true))?;
    let mut graphs = [
        summing_graph(fixture, &comm)?,
        summing_graph(fixture, &comm)?,
    ];
    let root = comm.rank();
    assert_fails(
        graphs[0].record(|recorder, mut x| recorder.broadcast(&mut x, root)),
        "root 1",
    );
    fixture.barrier();
    assert_fails(graphs[comm.rank()].replay(), "rank 1: replay(graph 2)");
    fixture.together(&comm, || graphs[0].replay())?;
    assert_eq!(download(&comm, graphs[0].buffers())?, [2; 4]);
    Ok(())
}

/// On a communicator of its own, since a later case's abort would fail it.
fn own_capture(fixture: &Fixture) -> Result {
    let joined = fixture.join(builder())?;
    let comm = without_tracking(&joined)?;
    let stream = comm.stream();
    let mut x = stream.clone_htod(&[1_u32; 4])?;
    fixture.barrier();

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    assert!(matches!(
        comm.all_reduce_in_place(&mut x, ReduceOp::Sum),
        Err(Error::Capturing { .. })
    ));
    // SAFETY: the graph is dropped first, and all ranks replay it on this stream.
    unsafe { comm.allow_capture() }.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
    fixture.together(&comm, || Ok(graph.launch()?))?;
    assert_eq!(stream.clone_dtoh(&x)?, [comm.size() as u32; 4]);
    Ok(())
}
