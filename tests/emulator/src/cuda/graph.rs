//! Graphs. The branches of a launch run at once, but the check for races takes the nodes to run in the
//! order in which they were captured.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::stream::resolve;
use super::work::{Job, Work};
use super::{Status, answer, call, capture, event, injected};
use crate::boundary::{Handle, Handles, Ptr, inside};

pub struct Node {
    pub work: Work,
    /// The stream that it was captured from.
    pub branch: Handle,
    /// The nodes that it follows, numbered from 1.
    pub after: Vec<usize>,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The events that a launch records. It does so at its end.
    pub records: Vec<Handle>,
    pub has_nccl_kernel: bool,
}

impl Graph {
    /// `jobs` are those of the nodes.
    fn run(&self, jobs: Vec<Job>) {
        let mut branches = BTreeMap::<_, Vec<_>>::new();
        for (index, job) in jobs.into_iter().enumerate() {
            branches
                .entry(self.nodes[index].branch)
                .or_default()
                .push((index, job));
        }
        let ended = Vec::from_iter(self.nodes.iter().map(|_| OnceLock::new()));
        let run = |branch: Vec<(usize, Job)>| {
            for (index, job) in branch {
                (self.nodes[index].after.iter()).for_each(|earlier| *ended[earlier - 1].wait());
                ended[index].get_or_init(job);
            }
        };
        std::thread::scope(|threads| {
            let own = branches.pop_first();
            for branch in branches.into_values() {
                threads.spawn(|| inside(|| run(branch)));
            }
            own.into_iter().for_each(|(_, branch)| run(branch));
        });
    }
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
                let jobs: Vec<Job> = graph.nodes.iter().map(|node| (node.work)(order)).collect();
                order.advance();
                let graph = graph.clone();
                Box::new(move || graph.run(jobs))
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
