//! Graphs beside other communicators and other calls.

use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, CommBuilder, Error, Graph, GraphUsage, Version};
use nccl_harness::fixture::{Fixture, assert_fails, builder, download, with_fixture};
use nccl_harness::{Mode, Result, Suite, gpu_count};

use crate::Body;
use crate::replay::summing_graph;

const HANGS: &str =
    "a graph on two communicators can hang threads that share a GPU, with plain NCCL too";

pub fn register(suite: &mut Suite) {
    let cases: [(_, Body); 2] = [
        ("an_unrecorded_call_is_refused", unrecorded),
        ("is_ordered_under_the_options", by_options),
    ];
    for (name, body) in cases {
        (suite.case(format!("replay::{name}"), with_fixture(body))).on("p2,t2");
    }
    let of_two_communicators: [(_, Body); 5] = [
        ("the_other_outlives_an_abort_after_a_wait", own_fails_later),
        ("two_communicators_share_a_graph", |fixture| {
            two(fixture, builder())
        }),
        ("two_communicators_are_checked", |fixture| {
            two(fixture, builder().check(true))
        }),
        ("a_wait_answers_for_both_communicators", other_fails),
        ("after_that_they_fail_apart", other_fails_later),
    ];
    for (name, body) in of_two_communicators {
        (suite.case(format!("replay::{name}"), with_fixture(body)))
            .on("p2,t2")
            .not_on(HANGS, |layout| {
                layout.mode == Mode::Threads && gpu_count() == 1
            });
    }
    for (kind, blocks) in [("blocking", true), ("nonblocking", false)] {
        let name = format!("replay::{kind}_calls_follow_the_last_graph");
        let body =
            move |fixture: &Fixture| after_the_last_graph(fixture, builder().blocking(blocks));
        (suite.case(name, with_fixture(body)))
            .env("NCCL_HOSTID", "rank-{rank}")
            .on("p2");
    }
    let by_variable = |fixture: &Fixture| is_ordered(fixture, builder());
    (suite.case(
        "replay::is_ordered_under_the_variable",
        with_fixture(by_variable),
    ))
    .env("NCCL_GRAPH_MIXING_SUPPORT", 0)
    .on("p2,t2");
}

fn unrecorded(fixture: &Fixture) -> Result {
    let (comm, other) = (&*fixture.comm, fixture.join(builder())?);
    let mut graph = Graph::new(comm, fixture.terms(4)?);
    for unrecorded in [comm, &other] {
        let outcome =
            graph.record(|_, mut x| unrecorded.all_reduce_in_place(&mut x.slice_mut(1..), Sum));
        assert_fails(outcome, "recorder.with(&comm)");
    }
    // Other buffers are free meanwhile, and the graph's are afterwards.
    let mut free = fixture.terms(4)?;
    fixture.together(&other, || {
        graph.record(|_, _| other.all_reduce_in_place(&mut free, Sum))
    })?;
    fixture.together(&other, || {
        other.all_reduce_in_place(&mut graph.views_mut(), Sum)
    })?;
    fixture.assert_holds(&free, &fixture.sums(4))?;
    fixture.assert_holds(graph.buffers(), &fixture.sums(4))?;
    fixture.close(other)
}

/// NCCL notices within ten launches that the graph has gone.
fn after_the_last_graph(fixture: &Fixture, options: CommBuilder) -> Result {
    let comm = fixture.join(options)?;
    let mut x = fixture.terms(4)?;
    let mut graph = graph_on_both(fixture, &comm, &comm)?;
    fixture.together(&comm, || {
        graph.replay()?;
        drop(graph.into_buffers());
        comm.all_reduce_in_place(&mut x, Sum)?;
        (0..30).try_for_each(|call| comm.broadcast(&mut x, call % comm.size()))
    })?;
    fixture.assert_holds(&x, &fixture.sums(4))?;
    fixture.assert_usable(&comm)?;
    fixture.close(comm)
}

/// Sums ones on `comm`, and then on `other`.
fn graph_on_both(fixture: &Fixture, comm: &Comm, other: &Comm) -> Result<Graph<CudaSlice<u32>>> {
    let mut graph = Graph::new(comm, fixture.upload(&[1_u32; 4])?);
    fixture.together(comm, || {
        graph.record(|recorder, mut x| {
            recorder.all_reduce_in_place(&mut x, Sum)?;
            recorder.with(other).all_reduce_in_place(&mut x, Sum)
        })
    })?;
    Ok(graph)
}

fn two(fixture: &Fixture, options: CommBuilder) -> Result {
    let (comm, other) = (fixture.join(options.clone())?, fixture.join(options)?);
    let mut graph = graph_on_both(fixture, &comm, &other.on(&fixture.side))?;
    assert_eq!(download(&comm, graph.buffers())?, [1; 4]);
    fixture.together(&other, || graph.replay())?;
    assert_eq!(download(&comm, graph.buffers())?, [4; 4]);

    assert_fails(other.close(), "graphs keep the communicator alive");
    fixture.together(&comm, || graph.replay())?;
    assert_eq!(download(&comm, graph.buffers())?, [16; 4]);
    fixture.between_barriers(|| Ok(graph.into_buffers()))?;
    fixture.assert_usable(&comm)?;
    fixture.close(comm)
}

fn other_fails_later(fixture: &Fixture) -> Result {
    let (comm, other) = (&*fixture.comm, fixture.join(builder())?);
    let mut graph = graph_on_both(fixture, comm, &other)?;
    fixture.together(comm, || graph.replay())?;
    other.abort_handle().abort();
    assert!(matches!(graph.replay(), Err(Error::Dead { .. })));
    fixture.barrier();
    fixture.assert_usable(comm)?;
    fixture.between_barriers(|| {
        drop((graph, other));
        Ok(())
    })
}

/// Only the communicator that is aborted has been waited on.
fn own_fails_later(fixture: &Fixture) -> Result {
    let (comm, other) = (fixture.join(builder())?, &*fixture.comm);
    let mut graph = graph_on_both(fixture, &comm, other)?;
    fixture.together(&comm, || graph.replay())?;
    fixture.between_barriers(|| Ok(graph.into_buffers()))?;
    comm.abort_handle().abort();
    fixture.barrier();
    fixture.assert_usable(other)
}

fn other_fails(fixture: &Fixture) -> Result {
    let (comm, other) = (&fixture.join(builder())?, &fixture.join(builder())?);
    let mut graph = graph_on_both(fixture, comm, other)?;
    fixture.barrier();
    graph.replay()?;
    comm.stream().synchronize()?;
    fixture.barrier();
    other.abort_handle().abort();
    assert!(comm.synchronize().is_err());
    fixture.barrier();
    Ok(())
}

fn by_options(fixture: &Fixture) -> Result {
    let options = [
        (
            Version::new(2, 29, 2),
            builder().graph_usage_mode(GraphUsage::None),
        ),
        (
            Version::new(2, 29, 2),
            builder().graph_usage_mode(GraphUsage::One),
        ),
        (
            Version::new(2, 30, 7),
            (builder().graph_usage_mode(GraphUsage::One)).graph_stream_ordering(false),
        ),
    ];
    for (since, options) in options {
        match nccl::version()? >= since {
            true => is_ordered(fixture, options)?,
            false => drop(assert_fails(
                fixture.init(&options, &fixture.id),
                "needs NCCL",
            )),
        }
    }
    Ok(())
}

/// Rank 1 is late, so rank 0's replays are still running when it makes its next launches.
fn is_ordered(fixture: &Fixture, options: CommBuilder) -> Result {
    let comm = fixture.join(options)?;
    let side = comm.on(&fixture.side);
    let mut graphs = [
        summing_graph(fixture, &comm)?,
        summing_graph(fixture, &side)?,
    ];
    let mut eager = fixture.terms(4)?;
    fixture.together(&comm, || {
        comm.all_reduce_in_place(&mut eager, nccl::ReduceOp::Max)
    })?;
    let mut eager = fixture.terms(4)?;
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_millis(100));
    }
    graphs.iter_mut().try_for_each(Graph::replay)?;
    let replayed = fixture.side.record_event(None)?;
    comm.all_reduce_in_place(&mut eager, Sum)?;
    assert!(replayed.is_complete(), "a call overtook a replay");
    fixture.together(&comm, || Ok(()))?;
    for graph in &graphs {
        assert_eq!(download(&comm, graph.buffers())?, [2; 4]);
    }
    fixture.assert_holds(&eager, &fixture.sums(4))
}
