//! Graphs. A launch runs the nodes one after another, in the order in which they were captured.

use std::sync::Arc;

use super::stream::resolve;
use super::work::{Job, Work};
use super::{Status, answer, call, capture, event, injected};
use crate::boundary::{Handle, Handles, Ptr};

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Work>,
    /// The events that a launch records. It does so at its end.
    pub records: Vec<Handle>,
    pub has_nccl_kernel: bool,
}

pub static GRAPHS: Handles<Graph> = Handles::new("graph");
static EXECUTABLES: Handles<Graph> = Handles::new("executable graph");

pub extern "C" fn cuGraphInstantiateWithFlags(
    out: Ptr<Handle>,
    graph: Handle,
    _flags: u64,
) -> Status {
    answer(out, || {
        injected("cuGraphInstantiateWithFlags")?;
        Ok(EXECUTABLES.add(GRAPHS.get(graph)))
    })
}

/// It only counts them.
pub extern "C" fn cuGraphGetNodes(graph: Handle, _nodes: u64, count: Ptr<usize>) -> Status {
    answer(count, || Ok(GRAPHS.get(graph).nodes.len()))
}

pub extern "C" fn cuGraphUpload(graph: Handle, stream: Handle) -> Status {
    call(|| {
        EXECUTABLES.get(graph);
        resolve(stream).map(drop)
    })
}

pub extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    call(|| {
        injected("cuGraphLaunch")?;
        let (graph, stream) = (EXECUTABLES.get(graph), resolve(stream)?);
        let records = graph.records.clone();
        capture::forbid_on(&stream, Status::STREAM_CAPTURE_UNSUPPORTED)?;
        let places = if graph.has_nccl_kernel { 42 } else { 1 };
        stream.launch_taking(
            places,
            Arc::new(move |order| {
                // No kernel of a graph overlaps one outside it.
                order.advance();
                let jobs: Vec<Job> = graph.nodes.iter().map(|node| node(order)).collect();
                order.advance();
                Box::new(move || jobs.into_iter().for_each(|job| job()))
            }),
        )?;
        (records.into_iter()).try_for_each(|event| event::record(event, &stream))
    })
}

fn destroy(graphs: &Handles<Graph>, graph: Handle) -> Status {
    call(|| {
        graphs.remove(graph);
        Ok(())
    })
}

pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    destroy(&GRAPHS, graph)
}

pub extern "C" fn cuGraphExecDestroy(graph: Handle) -> Status {
    destroy(&EXECUTABLES, graph)
}
