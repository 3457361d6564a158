//! One rank's run of a program, and its check of what its waits said `Ok` for.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nccl::Error;
use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use nccl_harness::fixture::deadline;
use nccl_harness::{Rank, Result, SIGKILL};

use crate::comms::{Comms, Recorded};
use crate::program::{Action, Call, Difference, Fault, FaultKind, Launch, Program, Wait};
use crate::verdict::Note;
use crate::{examples, generate, reference};

pub const SCRIPT: &str = "run_program";
/// In the world's scratch folder. It holds a seed, or an example's name.
pub const NAME_FILE: &str = "program";

/// How long a rank keeps its other communicators after it has ended one, so that what the others
/// learn does not come from those.
const LINGER: Duration = Duration::from_millis(20);

pub fn program_named(name: &str) -> Result<Program> {
    match examples::ALL.iter().find(|(own, _)| *own == name) {
        Some((_, example)) => Ok(example()),
        None => Ok(generate::program(name.parse()?)),
    }
}

pub fn script(rank: &mut Rank) -> Result {
    let program = &program_named(&std::fs::read_to_string(
        rank.scratch_dir().join(NAME_FILE),
    )?)?;
    let streams = rank.cached(|rank| {
        let context = CudaContext::new(rank.device())?;
        Ok([context.new_stream()?, context.new_stream()?])
    })?;
    let comms = Comms::new(rank, program, &*streams)?;
    let contents = reference::before(program, rank.rank());
    let buffers = contents.iter().map(|values| streams[0].clone_htod(values));
    let mut run = Run {
        rank,
        program,
        fault: program.fault.filter(|fault| fault.rank == rank.rank()),
        buffers: buffers.collect::<std::result::Result<_, _>>()?,
        launched: Vec::new(),
        vouched: BTreeMap::new(),
    };
    run.warm_up(&comms, &streams[0])?;
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| run.run(comms)))
        && !panic.is::<FaultKind>()
    {
        resume_unwind(panic);
    }
    // Lets the rank that skips go on. It also keeps the copies below from waiting for a peer.
    rank.barrier();
    streams.iter().try_for_each(|stream| stream.synchronize())?;
    run.check(&streams[0])
}

struct Run<'a> {
    rank: &'a Rank,
    program: &'a Program,
    /// If it is this rank's.
    fault: Option<Fault>,
    buffers: Vec<CudaSlice<u32>>,
    launched: Vec<Call>,
    /// For each buffer that a wait has answered for, the number of the first such wait.
    vouched: BTreeMap<usize, usize>,
}

impl Run<'_> {
    /// Each launch that this rank has a part in, by its action's number.
    fn launches(&self) -> BTreeMap<usize, (Launch, Vec<Call>)> {
        let own = |(number, action): (usize, &Action)| {
            let Action::Calls(launch, calls) = action else {
                return None;
            };
            let mut calls = calls.clone();
            calls.retain(|call| call.involves(self.rank.rank()));
            (!calls.is_empty()).then_some((number, (*launch, calls)))
        };
        self.program
            .actions
            .iter()
            .enumerate()
            .filter_map(own)
            .collect()
    }

    fn own_difference(&self) -> Option<(usize, Difference)> {
        self.fault.and(self.program.difference())
    }

    /// Makes the program's calls on zeros, since a launch that has to connect blocks until its peers
    /// call. `connect` would take far longer. All ranks then make the differing call alike.
    fn warm_up(&self, comms: &Comms, stream: &Arc<CudaStream>) -> Result {
        let zeros = (self.buffers.iter()).map(|buffer| stream.alloc_zeros(buffer.len()));
        let mut zeros = zeros.collect::<std::result::Result<Vec<_>, _>>()?;
        let mut rounds = vec![None, self.program.difference()];
        rounds.dedup();
        for difference in rounds {
            for (launch, calls) in self.launches().into_values() {
                comms.launch(&calls, launch == Launch::Group, difference, &mut zeros)?;
                comms.all().try_for_each(nccl::Comm::synchronize)?;
            }
        }
        for action in &self.program.actions {
            if let &Action::Wait {
                how: Wait::Barrier,
                axis,
                ..
            } = action
                && axis.place(self.rank.rank()).is_some()
            {
                comms.on(axis).barrier()?;
            }
        }
        Ok(stream.synchronize()?)
    }

    /// Runs until the first error, and drops the communicators.
    fn run(&mut self, comms: Comms) {
        let graphs = self.record(&comms);
        self.rank.barrier();
        let timeout = match self.program.fault_kind() {
            Some(FaultKind::Skip) if self.rank.is_emulated() => Duration::from_millis(300),
            Some(FaultKind::Skip) => Duration::from_secs(2),
            _ => deadline(),
        };
        comms.all().for_each(|comm| comm.set_timeout(timeout));
        let started = Instant::now();
        let (mut graphs, outcome) = match graphs {
            Ok(graphs) => (graphs, Ok(())),
            Err(error) => (BTreeMap::new(), Err(error)),
        };
        let Err(error) = outcome.and_then(|()| self.act(&comms, &mut graphs)) else {
            return;
        };
        Note::Error(started.elapsed(), error.to_string()).tell(self.rank);
        // The first error can be another communicator's, which only says that something failed.
        let mut errors =
            std::iter::once(error).chain(comms.all().filter_map(|comm| comm.status().err()));
        if self.program.difference().is_some() && errors.any(|error| is_mismatch(&error)) {
            Note::Mismatch.tell(self.rank);
        }
    }

    fn record(&self, comms: &Comms) -> nccl::Result<BTreeMap<usize, Recorded>> {
        let mut graphs = BTreeMap::new();
        for (number, (launch, calls)) in self.launches() {
            if launch == Launch::Graph {
                graphs.insert(
                    number,
                    comms.record(&calls, self.own_difference(), &self.buffers)?,
                );
            }
        }
        Ok(graphs)
    }

    fn act(&mut self, comms: &Comms, graphs: &mut BTreeMap<usize, Recorded>) -> nccl::Result<()> {
        let (own, launches) = (self.rank.rank(), self.launches());
        for (number, action) in self.program.actions.iter().enumerate() {
            if let Some(fault) = self.fault.filter(|fault| fault.at == number)
                && !self.goes_on_after(fault.kind, comms)?
            {
                break;
            }
            match *action {
                Action::Sleep { rank, millis } if rank == own => {
                    std::thread::sleep(Duration::from_millis(millis));
                }
                Action::Wait {
                    how,
                    axis,
                    ref ranks,
                } if ranks.contains(&own) && axis.place(own).is_some() => {
                    comms.wait(how, axis)?;
                    for call in self.launched.iter().filter(|call| call.axis == axis) {
                        self.vouched.entry(call.output).or_insert(number);
                    }
                }
                _ => {}
            }
            if let Some((launch, calls)) = launches.get(&number) {
                let (is_group, difference) = (*launch == Launch::Group, self.own_difference());
                match graphs.get_mut(&number) {
                    Some(graph) => comms.replay(calls, graph, &mut self.buffers)?,
                    None => comms.launch(calls, is_group, difference, &mut self.buffers)?,
                }
                self.launched.extend(calls);
            }
        }
        Ok(())
    }

    /// Causes the fault. A rank that knows of a failure stops, as it does after an error.
    fn goes_on_after(&self, fault: FaultKind, comms: &Comms) -> nccl::Result<bool> {
        match fault {
            FaultKind::Differ(..) => return Ok(true),
            FaultKind::FailedConnection(axis) => {
                // NCCL never connects for a launch that it has made before, as all of the program's are.
                // A first message to a peer would wait for that peer before it reaches NCCL.
                let comm = comms.on(axis);
                let (own, mut copy) = (comm.rank(), comm.stream().alloc_zeros::<u32>(1)?);
                nccl_emulator::fail_connection(comm.as_raw(), Duration::from_millis(5));
                comm.send_recv(&self.buffers[0].slice(..1), &mut copy, own, own)?;
            }
            FaultKind::Leave => return Ok(false),
            FaultKind::Abort(axis) => comms.on(axis).abort_handle().abort(),
            FaultKind::Revoke(axis) => comms.on(axis).revoke()?,
            FaultKind::Panic => resume_unwind(Box::new(fault)),
            FaultKind::Skip => self.rank.barrier(),
            FaultKind::Exit => std::process::exit(0),
            // SAFETY: `raise` has no preconditions.
            FaultKind::Kill => _ = unsafe { libc::raise(SIGKILL) },
        }
        std::thread::sleep(LINGER);
        Ok(false)
    }

    fn check(&self, stream: &Arc<CudaStream>) -> Result {
        let expected = reference::after(self.program, self.rank.rank());
        for (&number, wait) in &self.vouched {
            let buffer = &self.buffers[number];
            let address = buffer.device_ptr(stream).0;
            let garbage = (self.rank.is_emulated())
                .then(|| nccl_emulator::garbage(address, buffer.num_bytes()))
                .flatten();
            let wrong =
                (stream.clone_dtoh(buffer)? != expected[number]).then(|| "wrong data".into());
            if let Some(what) = garbage.map(|garbage| garbage.to_string()).or(wrong) {
                let text = format!("action {wait} said Ok, but buffer {number} holds {what}");
                Note::WrongData(text).tell(self.rank);
            }
        }
        Ok(())
    }
}

fn is_mismatch(error: &Error) -> bool {
    match error {
        Error::Dead { cause, .. } => is_mismatch(cause),
        _ => matches!(error, Error::Mismatch { .. }),
    }
}
