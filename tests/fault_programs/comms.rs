//! One rank's communicators, and its launches and waits on them.

use std::sync::Arc;
use std::time::Duration;

use nccl::cudarc::driver::{CudaSlice, CudaStream};
use nccl::{Comm, Graph, UniqueId, Watchdog};
use nccl_harness::{Rank, Result};

use crate::calls::prepare;
use crate::program::{Axis, Call, Difference, Origin, Program, Wait};

/// For making the communicators, while other worlds keep the machine busy.
pub const SET_UP_TIMEOUT: Duration = Duration::from_secs(60);

/// It holds an input and an output for each call.
pub type Recorded = Graph<Vec<CudaSlice<u32>>>;

/// Children come before the world, and are dropped first.
pub struct Comms(Vec<(Axis, Comm)>);

impl Comms {
    pub fn new(rank: &Rank, program: &Program, streams: &[Arc<CudaStream>]) -> Result<Self> {
        // The default watchdog would end the process.
        let builder = (Comm::builder().timeout(SET_UP_TIMEOUT)).watchdog(Watchdog::Abort);
        let join = |axis: Axis| -> Result<Option<Comm>> {
            let place = axis.place(rank.rank());
            let own = (place == Some(0)).then(UniqueId::new).transpose()?;
            let ids = rank.all_gather(own.map_or(Vec::new(), |id| id.to_string().into()));
            let Some((place, members)) = place.zip(axis.members(rank.rank())) else {
                return Ok(None);
            };
            let id = std::str::from_utf8(&ids[members[0]])?.parse()?;
            Ok(Some(builder.init(
                streams[0].clone(),
                &id,
                place,
                members.len(),
            )?))
        };
        let world = join(Axis::World)?.expect("every rank is in the world");
        let mesh =
            (program.origin == Origin::Mesh).then(|| world.mesh(&[("Columns", 2), ("Rows", 2)]));
        let (mesh, mut comms) = (mesh.transpose()?, Vec::new());
        for &(axis, stream) in program.axes.iter().rev() {
            let comm = match &mesh {
                _ if axis == Axis::World => Some(world.clone()),
                Some(mesh) => Some(mesh.get(&format!("{axis:?}"))?.clone()),
                None if program.origin == Origin::OwnId => join(axis)?,
                None => world.split(axis.members(rank.rank()).map(|members| members[0]), 0)?,
            };
            comms.extend(comm.map(|comm| (axis, comm.on(&streams[stream]))));
        }
        Ok(Self(comms))
    }

    pub fn all(&self) -> impl Iterator<Item = &Comm> {
        self.0.iter().map(|(_, comm)| comm)
    }

    pub fn on(&self, axis: Axis) -> &Comm {
        let found = self.0.iter().find(|(own, _)| *own == axis);
        &found.expect("the rank is on that axis").1
    }

    /// Makes `calls`, which are in the order of their outputs.
    pub fn launch(
        &self,
        calls: &[Call],
        is_group: bool,
        difference: Option<(usize, Difference)>,
        buffers: &mut [CudaSlice<u32>],
    ) -> nccl::Result<()> {
        let first = calls[0].output;
        let (inputs, outputs) = buffers.split_at_mut(first);
        let is_written = |number| calls.iter().any(|call| call.output == number);
        let outputs = (outputs.iter_mut().zip(first..)).filter(|&(_, number)| is_written(number));
        let views = (calls.iter().zip(outputs))
            .map(|(call, (output, _))| (call, inputs[call.input].as_view(), output.as_view_mut()));
        let mut views = Vec::from_iter(views);
        let mut prepared = Vec::from_iter(views.iter_mut().map(|(call, input, output)| {
            (self.on(call.axis), prepare(call, difference, input, output))
        }));
        let mut prepared = prepared.iter_mut();
        match is_group {
            true => nccl::group(|g| prepared.try_for_each(|(comm, call)| call.make(comm, Some(g)))),
            false => prepared.try_for_each(|(comm, call)| call.make(comm, None)),
        }
    }

    pub fn record(
        &self,
        calls: &[Call],
        difference: Option<(usize, Difference)>,
        buffers: &[CudaSlice<u32>],
    ) -> nccl::Result<Recorded> {
        let comm = self.on(calls[0].axis);
        let numbers = calls.iter().flat_map(|call| [call.input, call.output]);
        let copies = numbers.map(|number| comm.stream().clone_dtod(&buffers[number]));
        let mut graph = Graph::new(comm, copies.collect::<std::result::Result<Vec<_>, _>>()?);
        // cudarc orders a buffer's next write only after its latest read, which may be another stream's.
        comm.stream().synchronize()?;
        graph.record(|recorder, mut views| {
            let mut pairs = calls.iter().zip(views.as_chunks_mut().0);
            pairs.try_for_each(|(call, [input, output])| {
                let recorder = recorder.with(self.on(call.axis));
                prepare(call, difference, &input.as_view(), output).make(&recorder, None)
            })
        })?;
        Ok(graph)
    }

    /// Copies the inputs into the graph's buffers, and the outputs back.
    pub fn replay(
        &self,
        calls: &[Call],
        graph: &mut Recorded,
        buffers: &mut [CudaSlice<u32>],
    ) -> nccl::Result<()> {
        let stream = self.on(calls[0].axis).stream();
        for (call, [input, _]) in calls.iter().zip(graph.views_mut().as_chunks_mut().0) {
            stream.memcpy_dtod(&buffers[call.input], input)?;
        }
        graph.replay()?;
        for (call, [_, output]) in calls.iter().zip(graph.buffers().as_chunks().0) {
            stream.memcpy_dtod(output, &mut buffers[call.output])?;
        }
        Ok(())
    }

    pub fn wait(&self, how: Wait, axis: Axis) -> nccl::Result<()> {
        let comm = self.on(axis);
        match how {
            Wait::Synchronize => comm.synchronize(),
            Wait::Completion => comm.completion()?.wait(),
            Wait::Barrier => comm.barrier(),
            Wait::Poll => {
                let completion = comm.completion()?;
                while !completion.is_complete()? {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            }
        }
    }
}
