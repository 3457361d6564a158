//! Dispatches in graphs, on two streams, and without a combine.

use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{Comm, ExpertShape, Graph, SharedBuffers};
use nccl_harness::fixture::{Fixture, assert_fails, builder, without_tracking};
use nccl_harness::{Result, Suite};

use crate::step::{Buffers, Step};
use crate::{drop_together, experts, on_each_path};

pub fn register(suite: &mut Suite) {
    on_each_path(
        suite,
        "a_graph_for_each_batch",
        a_graph_for_each_batch,
        |case| case.on("p2,t4"),
    );
    on_each_path(suite, "in_a_capture", in_a_capture, |case| case.on("p2,t2"));
    on_each_path(suite, "two_in_flight", two_in_flight, |case| {
        case.on("p2,t2")
    });
    on_each_path(
        suite,
        "dropped_or_forgotten",
        dropped_or_forgotten,
        |case| case.on("p3,t2"),
    );
    on_each_path(suite, "in_checking_mode", in_checking_mode, |case| {
        case.on("t2")
    });
}

pub fn shape(fixture: &Fixture) -> ExpertShape {
    ExpertShape {
        experts: 2 * fixture.size(),
        top_k: 3,
        hidden: 37,
        max_tokens: 3,
    }
}

/// The ranks replay graphs of different batches together, with another routing each time.
fn a_graph_for_each_batch(fixture: &Fixture) -> Result {
    let (comm, shape, rank) = (&*fixture.comm, shape(fixture), fixture.rank());
    let full = Step {
        is_full: true,
        ..Step::new(fixture, shape, 0)
    };
    let Buffers {
        x,
        ids,
        weights,
        y,
        out,
    } = full.buffers::<f32>(fixture)?;
    let shared = SharedBuffers::new((
        experts::<f32>(fixture, comm, shape)?,
        x,
        ids,
        weights,
        y,
        out,
    ));
    let mut graphs =
        Vec::from_iter((0..=shape.max_tokens).map(|_| Graph::new(comm, shared.clone())));
    for (tokens, graph) in graphs.iter_mut().enumerate() {
        let (len, choices) = (tokens * shape.hidden, tokens * shape.top_k);
        fixture.together(comm, || {
            graph.record(|recorder, shared| {
                let mut guard = shared.lock()?;
                let (mut experts, x, ids, weights, y, mut out) = guard.views_mut();
                let (x, ids, weights) = (
                    x.slice(..len),
                    ids.slice(..choices),
                    weights.slice(..choices),
                );
                assert_fails(
                    experts.on(comm).dispatch(&x, &ids, &weights),
                    "Make it on the recorder",
                );
                let received = experts.on(recorder).dispatch(&x, &ids, &weights)?;
                recorder.address(&received.rows())?;
                received.combine(&y, &mut out.slice_mut(..len))
            })
        })?;
    }
    for step in (0..6).map(|seed| Step::new(fixture, shape, seed)) {
        let (mut guard, stream) = (shared.lock()?, comm.stream());
        let (_, mut x, mut ids, mut weights, mut y, _) = guard.views_mut();
        stream.memcpy_htod(&step.x::<f32>(rank), &mut x)?;
        stream.memcpy_htod(&step.ids(rank), &mut ids)?;
        stream.memcpy_htod(&step.weights(rank), &mut weights)?;
        stream.memcpy_htod(&step.y::<f32>(rank), &mut y)?;
        assert_fails(graphs[0].replay(), "shared buffers are in use");
        assert_fails(graphs[0].record(|_, _| Ok(())), "shared buffers are in use");
        drop(guard);
        fixture.together(comm, || graphs[step.tokens(rank)].replay())?;
        step.assert_out(fixture, &shared.lock()?.5)?;
    }
    drop_together(fixture, (shared, graphs))
}

fn in_a_capture(fixture: &Fixture) -> Result {
    let (owner, shape, rank) = (fixture.join(builder())?, shape(fixture), fixture.rank());
    let untracked: Comm = without_tracking(&owner)?;
    let (stream, mut experts) = (
        untracked.stream(),
        experts::<f32>(fixture, &untracked, shape)?,
    );
    let steps = [3, 4].map(|seed| Step {
        is_full: true,
        ..Step::new(fixture, shape, seed)
    });
    let (x, weights) = (
        stream.clone_htod(&steps[0].x::<f32>(rank))?,
        stream.clone_htod(&steps[0].weights(rank))?,
    );
    let (mut ids, mut y) = (
        stream.clone_htod(&steps[0].ids(rank))?,
        stream.clone_htod(&steps[0].y::<f32>(rank))?,
    );
    let mut out = stream.alloc_zeros(x.len())?;
    // SAFETY: the graph is awaited and dropped before the buffers and the communicator.
    let capturing = unsafe { untracked.allow_capture() };
    let graph = fixture.between_barriers(|| {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        experts
            .on(&capturing)
            .dispatch(&x, &ids, &weights)?
            .combine(&y, &mut out)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;
        Ok(graph.upload().map(|()| graph)?)
    })?;
    for step in steps {
        stream.memcpy_htod(&step.ids(rank), &mut ids)?;
        stream.memcpy_htod(&step.y::<f32>(rank), &mut y)?;
        fixture.together(&untracked, || Ok(graph.launch()?))?;
        step.assert_out(fixture, &fixture.upload(&stream.clone_dtoh(&out)?)?)?;
    }
    drop_together(fixture, (graph, experts))?;
    drop((capturing, untracked));
    fixture.close(owner)
}

fn two_in_flight(fixture: &Fixture) -> Result {
    let (comm, shape, side) = (
        &*fixture.comm,
        shape(fixture),
        fixture.comm.on(&fixture.side),
    );
    let (mut first, mut second) = (
        experts::<f32>(fixture, comm, shape)?,
        experts::<f32>(fixture, comm, shape)?,
    );
    let steps = [0, 3].map(|seed| Step::new(fixture, shape, seed));
    let (mut one, mut other) = (
        steps[0].buffers::<f32>(fixture)?,
        steps[1].buffers::<f32>(fixture)?,
    );
    fixture.together(comm, || {
        for (here, there) in [(comm, &side), (&side, comm)] {
            let early = first.on(here).dispatch(&one.x, &one.ids, &one.weights)?;
            let late = second
                .on(there)
                .dispatch(&other.x, &other.ids, &other.weights)?;
            early.combine(&one.y, &mut one.out)?;
            late.combine(&other.y, &mut other.out)?;
        }
        side.synchronize()
    })?;
    steps[0].assert_out(fixture, &one.out)?;
    steps[1].assert_out(fixture, &other.out)?;
    drop_together(fixture, (first, second))
}

fn dropped_or_forgotten(fixture: &Fixture) -> Result {
    let (comm, shape) = (&*fixture.comm, shape(fixture));
    let (mut experts, step) = (
        experts::<f32>(fixture, comm, shape)?,
        Step::new(fixture, shape, 0),
    );
    let (mut it, other) = (
        step.buffers::<f32>(fixture)?,
        Step::new(fixture, shape, 1).buffers::<f32>(fixture)?,
    );
    fixture.together(comm, || {
        drop(experts.dispatch(&other.x, &other.ids, &other.weights)?);
        let _forgotten =
            std::mem::ManuallyDrop::new(experts.dispatch(&other.x, &other.ids, &other.weights)?);
        experts
            .dispatch(&it.x, &it.ids, &it.weights)?
            .combine(&it.y, &mut it.out)
    })?;
    step.assert_out(fixture, &it.out)?;
    assert!(experts.on(comm).pending().is_none());

    let mut it = step.buffers::<f32>(fixture)?;
    fixture.together(comm, || {
        drop(experts.dispatch(&it.x, &it.ids, &it.weights)?);
        (experts.on(comm).pending().expect("it was not combined")).combine(&it.y, &mut it.out)
    })?;
    step.assert_out(fixture, &it.out)?;
    drop_together(fixture, experts)
}

fn in_checking_mode(fixture: &Fixture) -> Result {
    let (comm, shape) = (fixture.join(builder().check(true))?, shape(fixture));
    let (mut experts, step) = (
        experts::<f32>(fixture, &comm, shape)?,
        Step::new(fixture, shape, 0),
    );
    let mut it = step.buffers::<f32>(fixture)?;
    let mut rows = fixture
        .stream
        .alloc_zeros(experts.grouped_rows(1)? * shape.hidden)?;
    fixture.together(&comm, || {
        // Grouping is no collective.
        let received = experts.dispatch(&it.x, &it.ids, &it.weights)?;
        fixture
            .is_last()
            .then(|| received.group(1, &mut rows).map(drop))
            .transpose()?;
        experts
            .dispatch(&it.x, &it.ids, &it.weights)?
            .combine(&it.y, &mut it.out)
    })?;
    step.assert_out(fixture, &it.out)?;
    drop_together(fixture, experts)?;
    fixture.close(comm)
}
