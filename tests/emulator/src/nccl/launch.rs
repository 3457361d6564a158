//! Connects to peers and puts a communicator's operations into a stream, as one kernel.

use std::sync::Arc;

use super::comm::Comm;
use super::inbox::Expected;
use super::network::Payload;
use super::operation::Operation;
use super::placement::{Circumstances, Placement};
use super::status::{Status, refuse};
use super::{Result, algorithms, cancel, hardware, registration, window_kernels};
use crate::boundary::{Handle, violation};
use crate::caller::Caller;
use crate::cuda::heap::Span;
use crate::cuda::marks::{self, Garbage};
use crate::cuda::memory::PEERS_MAY_WAIT;
use crate::cuda::stream::{self, Stream};
use crate::cuda::{capture, context, heap};
use crate::faults;
use crate::settings::SETTINGS;

/// A collective of so many bytes leaves no channel free for the messages of its launch.
const ON_ALL_CHANNELS: usize = 1 << 20;

pub type Batch = Vec<Issued>;

pub struct Issued {
    stream: Handle,
    operation: Operation,
    /// Noted now, since the launch comes at the group's end, and maybe from another thread.
    caller: Caller,
}

impl Issued {
    pub fn here(stream: Handle, operation: Operation) -> Self {
        Self {
            stream,
            operation,
            caller: Caller::here(),
        }
    }
}

/// A send to self may go to the receive in the slot before its own. Only the first is sure
/// to get the right one, since messages of other ranks then fill the slots unevenly.
fn check_messages_to_self(rank: usize, batch: &Batch) {
    let (mut own, mut has_others) = (0, false);
    for Issued { operation, .. } in batch {
        if let Operation::Send { peer, .. } | Operation::Recv { peer, .. } = *operation {
            own += usize::from(peer == rank);
            has_others |= peer != rank;
        }
    }
    if faults::MESSAGES_TO_SELF.is_present() && own > 2 && has_others {
        violation!("a group has several messages to self, beside those of other ranks");
    }
}

/// While a communicator has graphs, a launch's network transfers may reach the proxy through a
/// stream. Some launches after its last graph has gone, they go directly, and can overtake those.
fn check_proxy_order(comm: &Comm) {
    let overtakes = faults::PROXY_ORDER.is_present() || faults::PROXY_ORDER_AGAIN.is_present();
    let state = comm.state();
    if overtakes && !comm.is_one_host() && state.was_captured && state.captured == 0 {
        violation!("a launch between hosts follows the end of its communicator's last graph");
    }
}

/// Reports the faults that one rank can see alone. Returns what window kernels will read.
fn check_kernels(comm: &Comm, operations: &[Operation]) -> Vec<Span> {
    let mut in_windows = Vec::new();
    for operation in operations {
        match operation {
            _ if hardware::uses_copy_engines(comm, operation) => {}
            Operation::Signal { .. } | Operation::WaitSignal(_) => {}
            Operation::Collective(collective) if window_kernels::may_run(comm, collective) => {
                in_windows.push(collective);
            }
            _ => {
                (operation.uses()).for_each(|(span, _)| registration::map_to_peers(comm, span));
                if let Operation::Collective(collective) = operation {
                    algorithms::check(comm, collective);
                }
            }
        }
    }
    window_kernels::check(&in_windows);
    Vec::from_iter(in_windows.iter().filter_map(|collective| collective.input))
}

pub fn connect_and_launch(mut batches: Vec<(Arc<Comm>, Batch)>) -> Result {
    // From 2.26.2 on they go by their hashes, and not by the order of the calls (`ncclGroupCommJoin`).
    if SETTINGS.version >= 22602 {
        batches.sort_by_key(|(comm, _)| comm.local_ranks());
    }
    for (comm, batch) in &batches {
        let own: isize = batch
            .iter()
            .map(|issued| issued.operation.self_balance(comm.rank()))
            .sum();
        if own != 0 {
            return refuse(
                Status::INVALID_USAGE,
                "a send to self needs its receive in the same group",
            );
        }
        check_messages_to_self(comm.rank(), batch);
        take_connections_memory(comm, batch)?;
    }
    batches
        .iter()
        .try_for_each(|(comm, _)| cancel::fail_if_planned(comm))?;
    // Every communicator calls out before any waits, so that one thread can drive several ranks.
    let answers: Vec<_> = batches
        .iter()
        .map(|(comm, batch)| call_new_peers(comm, batch))
        .collect();
    for ((comm, _), expected) in batches.iter().zip(answers) {
        if !expected.is_empty() {
            comm.inbox.receive(&expected)?;
        }
    }
    batches
        .into_iter()
        .try_for_each(|(comm, batch)| launch(comm, batch))
}

fn take_connections_memory(comm: &Comm, batch: &Batch) -> Result {
    let is_messages = |issued: &Issued| issued.operation.is_made_of_messages();
    if batch.iter().any(is_messages) && !std::mem::replace(&mut comm.state().has_messaged, true) {
        return heap::take(comm.device, SETTINGS.connections_bytes)
            .or_else(|_| refuse(Status::CUDA_ERROR, "out of memory for the connections"));
    }
    Ok(())
}

fn call_new_peers(comm: &Comm, batch: &Batch) -> Vec<Expected> {
    let mut expected = Vec::new();
    for (peer, [out, back]) in batch
        .iter()
        .flat_map(|issued| issued.operation.connections(comm))
    {
        if comm.state().connected.insert((peer, out)) {
            comm.send(peer, out, Payload::default());
            expected.push(comm.expect(peer, back));
        }
    }
    expected
}

pub fn launch(comm: Arc<Comm>, batch: Batch) -> Result {
    let mut streams: Vec<Arc<Stream>> = Vec::new();
    for issued in &batch {
        let stream = stream::resolve_in(issued.stream, || Ok(context::primary(comm.device)))?;
        if stream.device() != comm.device || !stream.context.is_primary {
            violation!(
                "the stream is not in the primary context of the communicator's device {}",
                comm.device
            );
        }
        if streams.iter().all(|known| known.id != stream.id) {
            streams.push(stream);
        }
    }
    let capture_of = |stream: &Stream| capture::position(stream).map(|at| at.map(|at| at.capture));
    let (first, others) = (&streams[0], &streams[1..]);
    let capture = capture_of(first)?;
    for other in others {
        if capture_of(other)? != capture {
            return refuse(
                Status::INVALID_USAGE,
                "a group's streams must all be in one capture, or in none",
            );
        }
        first.wait_for(&other.mark()?)?;
    }
    let (mut operations, mut uses) = (Vec::new(), Vec::new());
    for Issued {
        operation, caller, ..
    } in batch
    {
        uses.extend((operation.uses()).map(|(span, mode)| (span, mode, caller.clone())));
        operations.push(operation);
    }
    let mut collectives = Vec::from_iter(
        operations
            .iter_mut()
            .filter(|it| !it.is_made_of_messages())
            .filter_map(|it| match it {
                Operation::Collective(collective) => Some(collective),
                _ => None,
            }),
    );
    let together = collectives.len();
    let messages_wait = (collectives.iter()).any(|it| it.arguments.bytes >= ON_ALL_CHANNELS);
    collectives.iter_mut().for_each(|it| it.together = together);
    let is_copies = (operations.iter()).any(|one| hardware::uses_copy_engines(&comm, one));
    if is_copies {
        hardware::check_copy_stream(first)?;
    }
    let window_inputs = check_kernels(&comm, &operations);
    PEERS_MAY_WAIT.set(false);
    match capture {
        Some(_) => {
            capture::note_nccl_kernel(first)?;
            comm.update(|state| (state.captured, state.was_captured) = (state.captured + 1, true))
        }
        None => check_proxy_order(&comm),
    }
    let place = |operation| Placement::of(&comm, operation, capture.is_some());
    let kernel = Arc::new(Kernel {
        placements: operations.iter().map(place).collect(),
        circumstances: Circumstances::of(&operations, capture.is_some()),
        own_window: is_copies
            .then(|| hardware::bind_own_window(&comm))
            .flatten(),
        copy_launch: is_copies.then(|| hardware::number_copy_launch(&comm)),
        messages_wait,
        comm,
        operations,
    });
    first.launch(Arc::new(move |order| {
        let (kernel, mut state) = (kernel.clone(), kernel.comm.state());
        order.clock.join(&state.clock);
        window_kernels::check_start(&window_inputs, order);
        heap::submit(&uses, order);
        if !is_copies {
            order.mark_kernel();
        }
        state.clock = order.clock.clone();
        let ticket = state.tickets;
        state.tickets += 1;
        Box::new(move || kernel.run(ticket))
    }))?;
    Ok(others
        .iter()
        .try_for_each(|other| other.wait_for(&first.mark()?))?)
}

struct Kernel {
    comm: Arc<Comm>,
    operations: Vec<Operation>,
    /// One for each operation.
    placements: Vec<Placement>,
    circumstances: Circumstances,
    /// Its number, if it stands for the copy engines' work, which no abort ends.
    copy_launch: Option<u64>,
    /// The offset of the window that NCCL made for this launch.
    own_window: Option<u64>,
    /// Each channel runs its collectives before its messages (`ncclLaunchPrepare`).
    messages_wait: bool,
}

impl Kernel {
    fn run(&self, ticket: u64) {
        let comm = &self.comm;
        comm.wait_until(|state| state.kernels_finished == ticket);
        if comm.state().suspended {
            violation!("a kernel ran on a suspended communicator");
        }
        if let Some(number) = self.copy_launch {
            hardware::check_copy_flag(comm, number, self.circumstances.is_captured);
        }
        // The buffers must be live from the kernel's start to its end.
        let check_buffers = || {
            self.operations
                .iter()
                .flat_map(Operation::uses)
                .for_each(|(span, _)| span.check())
        };
        check_buffers();
        let is_cancelled = comm.inbox.is_interrupted();
        let is_stuck = is_cancelled && self.copy_launch.is_some();
        if is_stuck || self.communicate(is_cancelled).is_err() {
            if self.copy_launch.is_some() {
                comm.wait_until(|_| false);
            }
            self.operations
                .iter()
                .filter_map(Operation::output)
                .for_each(|span| span.fill_with_garbage(Garbage::Cancelled));
        }
        check_buffers();
        comm.update(|state| state.kernels_finished += 1);
    }

    fn communicate(&self, is_cancelled: bool) -> Result {
        let waits = |(it, _): &(&Operation, _)| self.messages_wait && it.is_made_of_messages();
        let (later, first): (Vec<_>, _) =
            (self.operations.iter().zip(&self.placements)).partition(waits);
        let mut outcome = self.together(&first, is_cancelled);
        if !later.is_empty() {
            outcome = outcome.and(self.together(&later, outcome.is_err()));
        }
        outcome?;
        let compare =
            |start| hardware::compare_offsets(&self.comm, "the copy engines' window", start);
        self.own_window.map_or(Ok(()), compare)
    }

    /// Starts every operation before it waits for any, so that they progress together.
    fn together(&self, operations: &[(&Operation, &Placement)], is_cancelled: bool) -> Result {
        let comm = &self.comm;
        let placed = || operations.iter().copied();
        let expected: Vec<_> = placed()
            .map(|(operation, &placement)| {
                marks::track(|| operation.start(comm, placement, is_cancelled))
            })
            .collect();
        let pass_on_garbage = |(operation, expected): (&Operation, &Vec<Expected>)| {
            if matches!(operation, Operation::Collective(_)) && self.copy_launch.is_none() {
                cancel::pass_on_garbage(comm, expected[0].tag);
            }
        };
        let lose_peer = || comm.state().lost_peer = true;
        let received = match is_cancelled {
            true => Err(Status::INTERNAL_ERROR),
            false => comm.inbox.receive_in_kernel(&expected.concat(), lose_peer),
        };
        if received.is_err() {
            (placed().map(|it| it.0).zip(&expected)).for_each(pass_on_garbage);
        }
        let received = received?;
        let mut rest = &received[..];
        for ((operation, placement), expected) in placed().zip(&expected) {
            let received = rest.split_off(..expected.len()).unwrap();
            match operation.is_overtaken(received) {
                true => pass_on_garbage((operation, expected)),
                false => placement.check(comm, operation, expected, self.circumstances),
            }
            marks::track(|| operation.finish(comm, received));
        }
        Ok(())
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if self.circumstances.is_captured {
            self.comm.update(|state| state.captured -= 1);
        }
    }
}
