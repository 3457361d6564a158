//! Runs programs on one rank.
//!
//! Threads that share a GPU deadlock if one waits for the whole device while another's kernel waits
//! for it. So recording, copying and freeing happen between barriers, with no kernel running.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use nccl::cudarc::driver::{CudaGraph, CudaStream, sys};
use nccl::{Comm, Graph};
use nccl_harness::Result;
use nccl_harness::fixture::Team;

use super::arenas::{self, Arena, Foreign, Owned, in_order};
use super::calls::{Call, calls};
use super::layout::{ArenaLayout, PlacedStep};
use super::program::{Launch, Program};
use super::step::{KINDS, Step};
use crate::cases::loaded_is_at_least;

/// After a failure it leaks its memory, since a free could wait for a stuck kernel.
pub struct Executor<'a> {
    team: &'a Team<'a>,
    comm: &'a Comm,
    side: Comm,
    /// `None` while a program runs, and after one has failed.
    arenas: Option<Owned>,
    foreign: ManuallyDrop<Foreign>,
}

impl<'a> Executor<'a> {
    pub fn new(
        team: &'a Team,
        comm: &'a Comm,
        side: &Arc<CudaStream>,
        programs: &[Program],
    ) -> Result<Self> {
        let mixes_streams = loaded_is_at_least(13, 4);
        let (owned, foreign) = arenas::allocate(team, comm, programs)?;
        Ok(Self {
            team,
            comm,
            side: comm.on(if mixes_streams { side } else { comm.stream() }),
            arenas: Some(owned),
            foreign: ManuallyDrop::new(foreign),
        })
    }

    /// The kinds of memory that NCCL has granted.
    pub fn describe_memory(&self) -> String {
        let granted = self.arenas.iter().flat_map(|(_, rest)| rest);
        let foreign = self
            .foreign
            .iter()
            .flatten()
            .filter_map(|arena| arena.granted());
        let kinds = granted.map(|arena| arena.kind()).chain(foreign);
        format!("{:?}", Vec::from_iter(kinds))
    }

    pub fn finish(self) -> Result {
        let owned = self.arenas.ok_or("a program failed")?;
        for arena in ManuallyDrop::into_inner(self.foreign).into_iter().flatten() {
            // SAFETY: each program has waited for its work, and has dropped its graph.
            unsafe { arena.free(self.team) }?;
        }
        self.team.between_barriers(|| {
            drop(owned);
            Ok(())
        })
    }

    fn handle(&self, step: &Step) -> &Comm {
        if step.on_side_stream {
            &self.side
        } else {
            self.comm
        }
    }

    pub fn run(&mut self, program: &Program) -> Result {
        let layout = ArenaLayout::new(program, self.comm.rank(), self.comm.size());
        let (before, after) = (layout.contents(false), layout.contents(true));
        let arenas = self.arenas.take().ok_or("an earlier program failed")?;
        let recorded = program.launches.iter().find(|launch| launch.is_recorded);
        let first_step = recorded.and_then(|launch| launch.steps.first());
        let handle = first_step.map_or(self.comm, |step| self.handle(step));
        // It holds the arenas for the eager calls too, so that those can surround the replay.
        let mut graph = ManuallyDrop::new(Graph::new(handle, arenas));
        let mut captured = ManuallyDrop::new(None);
        if recorded.is_some() {
            // Before the inputs are there, so that whatever is not recorded gives a wrong result.
            *captured = self.team.between_barriers(|| {
                (self.record(&mut graph, handle, program, &layout))
                    .map_err(|error| format!("recording: {error}").into())
            })?;
        }

        let stream = self.comm.stream();
        // cudarc orders the uploads with no call that is given addresses.
        let is_raw = |step: &PlacedStep| program.captures || step.has_foreign_memory();
        let is_untracked =
            (layout.steps.iter()).any(is_raw) && program.steps().any(|step| step.on_side_stream);
        // A graph must also be right when it is replayed again.
        for round in 0..1 + usize::from(recorded.is_some()) {
            for (mut arena, bytes) in self.arenas(&mut graph).into_iter().zip(&before) {
                arena.upload(bytes, stream)?;
            }
            if self.team.shares_context() || is_untracked {
                stream.synchronize()?;
            }
            self.launch_all(&mut graph, captured.as_ref(), program, &layout)?;
            if captured.is_some() {
                handle.synchronize()?;
            }
            self.comm.synchronize()?;
            self.team.barrier();
            for (arena, kind) in self.arenas(&mut graph).iter().zip(KINDS) {
                let expected = &after[kind as usize];
                let actual = arena.download(expected.len(), stream)?;
                (layout.compare(kind, &actual, expected))
                    .map_err(|error| format!("round {round}: {error}"))?;
            }
        }

        drop(ManuallyDrop::into_inner(captured));
        self.arenas = Some(ManuallyDrop::into_inner(graph).into_buffers());
        if recorded.is_some() && self.team.shares_context() {
            self.team.between_barriers(|| self.unmap_graph_memory())?;
        }
        Ok(())
    }

    fn arenas<'v>(&'v self, graph: &'v mut Graph<Owned>) -> Vec<Arena<'v>> {
        in_order(graph.views_mut(), &self.foreign)
    }

    /// Records into `graph`, or else captures `handle`'s stream and returns the result.
    fn record(
        &self,
        graph: &mut Graph<Owned>,
        handle: &Comm,
        program: &Program,
        layout: &ArenaLayout,
    ) -> Result<Option<CudaGraph>> {
        if !program.captures {
            graph.record(|recorder, views| {
                // SAFETY: `run` orders the arenas' uses, and drops the graph while they are there.
                let calls = unsafe { calls(&layout.steps, in_order(views, &self.foreign), false) };
                make_recorded(program, calls, recorder)
            })?;
            return Ok(None);
        }
        // SAFETY: as above. All ranks replay alike, and never after a failure.
        let (calls, comm) = unsafe {
            (
                calls(&layout.steps, self.arenas(graph), true),
                handle.allow_capture(),
            )
        };
        let stream = handle.stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let outcome = make_recorded(program, calls, &comm);
        let captured = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        outcome?;
        Ok(Some(captured?.ok_or("the capture gave no graph")?))
    }

    fn launch_all(
        &self,
        graph: &mut Graph<Owned>,
        captured: Option<&CudaGraph>,
        program: &Program,
        layout: &ArenaLayout,
    ) -> Result {
        let (mut steps, mut has_replayed) = (&layout.steps[..], false);
        for (index, launch) in program.launches.iter().enumerate() {
            let own = (steps.split_off(..launch.steps.len())).expect("each step is placed");
            if self.team.shares_context() {
                // NCCL allocates when it first uses an algorithm, so no earlier kernel may still lack a peer.
                self.team.barrier();
            }
            let launched = if !launch.is_recorded {
                // SAFETY: `run` orders the arenas' uses, and waits for the calls.
                let mut calls = unsafe { calls(own, self.arenas(graph), false) };
                make(launch, &mut calls, |step| self.handle(step))
            } else if std::mem::replace(&mut has_replayed, true) {
                Ok(())
            } else if let Some(captured) = captured {
                captured.launch().map_err(Into::into)
            } else {
                graph.replay()
            };
            launched.map_err(|error| format!("launch {index}: {error}"))?;
        }
        Ok(())
    }

    /// Otherwise a later replay would unmap what this graph allocated, while a peer's kernel waits.
    fn unmap_graph_memory(&self) -> Result {
        if self.team.rank() == 0 && !self.team.world.is_emulated() {
            // SAFETY: the device is a valid one, and only memory that no graph uses is released.
            unsafe { sys::cuDeviceGraphMemTrim(self.comm.stream().context().cu_device()) }
                .result()?;
        }
        Ok(())
    }
}

/// Makes those of the program's `calls` that belong in its graph.
fn make_recorded(
    program: &Program,
    mut calls: Vec<Box<dyn Call + '_>>,
    comm: &Comm,
) -> nccl::Result<()> {
    let mut rest = &mut calls[..];
    for launch in &program.launches {
        let own = (rest.split_off_mut(..launch.steps.len())).expect("each step has a call");
        if launch.is_recorded {
            make(launch, own, |_| comm)?;
        }
    }
    Ok(())
}

fn make<'c>(
    launch: &Launch,
    calls: &mut [Box<dyn Call + '_>],
    handle: impl Fn(&Step) -> &'c Comm,
) -> nccl::Result<()> {
    let mut members = calls.iter_mut().zip(&launch.steps);
    match launch.is_group {
        true => nccl::group(|group| {
            members.try_for_each(|(call, step)| call.add_to(group, handle(step)))
        }),
        false => members.try_for_each(|(call, step)| call.make(handle(step))),
    }
}
