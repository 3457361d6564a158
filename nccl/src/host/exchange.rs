//! Moving host bytes through a communicator's own scratch memory.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::panic::Location;
use std::sync::MutexGuard;

use cudarc::driver::DriverError;

use crate::enqueue::launch::enqueue;
use crate::feature::entry::{CountsAs, Entry};
use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::memory::DeviceBytes;
use crate::operations::call::AnyCall;
use crate::operations::lower::Lower;
use crate::operations::signature::Kind;
use crate::operations::validator::CommInfo;
use crate::operations::{AllReduce, Barrier, Broadcast, RecvFrom, SendTo};
use crate::os::mutex::try_lock;
use crate::state::host_scratch::{FIRST_ROUND, HostCall, HostScratch};
use crate::state::target::StreamTarget;
use crate::supervise::locking::with_deadline;
use crate::supervise::management::{Step, on_helper};
use crate::supervise::wait::synchronize;
use crate::types::element::{DataType, Element};
use crate::types::error::{Error, Origin, Result};
use crate::types::raw_buffer::RawBuffer;
use crate::types::reduction::ReduceOp;

const HEADER: usize = size_of::<u64>();

/// The rounds of one call. It has the scratch memory to itself, which also keeps the rounds of
/// another thread's call from coming between them.
pub(crate) struct Exchange<'t> {
    /// Where the program made the call.
    pub target: &'t StreamTarget,
    pub kind: Kind,
    location: &'static Location<'static>,
    /// The call's number in the history.
    pub sequence: u64,
    /// Its rounds find out whether the ranks' calls differ, so they must not count as different.
    pub is_comparing: bool,
    /// Where the rounds go, which a helper thread can use for as long as it likes.
    own_target: StreamTarget,
    scratch: MutexGuard<'t, HostScratch>,
}

fn lower<'a>(
    host_call: HostCall,
    buffer: &'a mut RawBuffer,
    comm: &CommInfo,
) -> Result<Box<AnyCall<'a>>> {
    Ok(match host_call {
        HostCall::Barrier => Box::new(Barrier.lower(comm)?),
        HostCall::Broadcast(root) => Box::new(Broadcast::in_place(buffer, root).lower(comm)?),
        HostCall::AllReduce(_, op) => Box::new(AllReduce::in_place(buffer, op).lower(comm)?),
        HostCall::Send(peer) => Box::new(SendTo::new(&*buffer, peer).lower(comm)?),
        HostCall::Recv(peer) => Box::new(RecvFrom::new(buffer, peer).lower(comm)?),
    })
}

/// A helper thread can use that stream for as long as it likes.
pub(super) fn move_to_private_stream(target: &mut StreamTarget, name: &'static str) -> Result<()> {
    let state = &target.state;
    state.bind(name)?;
    let private = (state.private_stream()).map_err(|error| state.origin(name).cuda(error))?;
    // SAFETY: the target keeps the state, which owns the stream.
    target.raw_stream = Some(unsafe { StreamRef::from_raw(private.raw()) });
    Ok(())
}

/// One rank's part in a round on so many `bytes`, of which it gives the first as `data`.
struct Round<'r, 't> {
    exchange: &'r mut Exchange<'t>,
    bytes: usize,
    data: Cow<'r, [u8]>,
}

impl<'t> Exchange<'t> {
    /// The caller puts the call in the history next, and sets `sequence`.
    pub(crate) fn lock(
        target: &'t StreamTarget,
        kind: Kind,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        let state = &target.state;
        let scratch = with_deadline(state, kind.name(), target.has_deadline, || {
            try_lock(&state.host_scratch)
        })?;
        if target.has_deadline {
            state.progress.end_others_idling();
        }
        let mut own_target = StreamTarget {
            raw_stream: None,
            may_capture: false,
            recording: None,
            ..target.clone()
        };
        if target.raw_stream.is_some() || target.stream().is_per_thread() {
            move_to_private_stream(&mut own_target, kind.name())?;
        }
        Ok(Self {
            target,
            kind,
            location,
            sequence: 0,
            is_comparing: false,
            own_target,
            scratch,
        })
    }

    pub(crate) fn origin(&self) -> Origin {
        self.target.state.origin(self.kind.name())
    }

    pub(crate) fn failed(&self) -> impl Fn(DriverError) -> Error + Copy + use<> {
        let origin = self.origin();
        move |error| origin.cuda(error)
    }

    /// A copy behind stuck work would block with no deadline.
    fn wait_for_earlier_work(&self) -> Result<()> {
        match self.target.recording {
            Some(_) => synchronize(&self.own_target, self.kind.name()),
            None => synchronize(self.target, self.kind.name()),
        }
    }

    fn on_device<T>(
        &self,
        work: impl FnOnce(&DeviceBytes, StreamRef<'_>) -> DriverResult<T>,
    ) -> Result<T> {
        let closed = || self.origin().invalid("the communicator is closed");
        let memory = self.scratch.memory().ok_or_else(closed)?;
        self.target.state.bind(self.kind.name())?;
        work(memory, self.own_target.stream()).map_err(self.failed())
    }

    fn round(&mut self, host_call: HostCall, bytes: usize, data: &[u8]) -> Result<Vec<u8>> {
        let round = Round {
            exchange: self,
            bytes,
            data: data.into(),
        };
        Ok(run(host_call, &mut [round])?.remove(0))
    }

    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.wait_for_earlier_work()?;
        self.round(HostCall::Barrier, 0, &[]).map(drop)
    }

    pub(crate) fn all_reduce<T: Element>(&mut self, values: &mut [T], op: ReduceOp) -> Result<()> {
        self.wait_for_earlier_work()?;
        for bytes in T::nccl_bytes(values).chunks_mut(self.scratch.capacity) {
            let result = self.round(HostCall::AllReduce(T::DATA_TYPE, op), bytes.len(), bytes)?;
            bytes.copy_from_slice(&result);
        }
        Ok(())
    }

    /// Gives every rank the root's message, whose length the others need not know.
    pub(crate) fn broadcast(&mut self, message: &[u8], root: usize) -> Result<Vec<u8>> {
        let is_root = self.target.state.rank == root;
        self.pass(
            HostCall::Broadcast(root),
            if is_root { message } else { &[] },
        )
    }

    /// Passes a message on, or receives one of any length, and returns it.
    pub(crate) fn pass(&mut self, host_call: HostCall, message: &[u8]) -> Result<Vec<u8>> {
        self.wait_for_earlier_work()?;
        let own = framed(message);
        let (mut frame, mut len) = (Vec::new(), FIRST_ROUND);
        while len > 0 {
            let data = part_of(&own, frame.len(), len);
            frame.extend(self.round(host_call, len, data)?);
            len = (frame_len(&frame).saturating_sub(frame.len())).min(self.scratch.capacity);
        }
        Ok(unframed(frame))
    }

    /// Gives every rank all the ranks' messages, which may differ in length.
    pub(crate) fn all_gather(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(all_gather_each([(self, message)])?.remove(0))
    }
}

/// Runs `rounds` as one group, so that one thread can drive several ranks, and returns their bytes.
fn run(host_call: HostCall, rounds: &mut [Round<'_, '_>]) -> Result<Vec<Vec<u8>>> {
    let (mut parts, mut is_connected) = (Vec::new(), true);
    let data_type = match host_call {
        HostCall::AllReduce(data_type, _) => data_type,
        _ => DataType::U8,
    };
    for round in &*rounds {
        let (exchange, bytes) = (&*round.exchange, round.bytes);
        assert!(bytes <= exchange.scratch.capacity);
        let address = exchange.on_device(|memory, stream| {
            memory.upload(&round.data, stream)?;
            // The launch may be refused, and the memory must outlast the copy all the same.
            let progress = &exchange.target.state.progress;
            let marked = progress.mark_stream(stream, exchange.target.has_deadline);
            marked.inspect_err(|_| _ = stream.synchronize())?;
            Ok(memory.address())
        })?;
        // SAFETY: the range is in scratch memory, which is locked until the wait below. It is never
        // freed, and after a failure not used again until the kernels have ended.
        let buffer = unsafe { RawBuffer::new(address, bytes / data_type.size(), data_type) };
        let call = (
            exchange.kind,
            exchange.sequence,
            exchange.location,
            exchange.is_comparing,
        );
        parts.push((buffer, exchange.own_target.clone(), call));
        is_connected &= exchange.scratch.connected.contains(&(host_call, bytes));
    }
    let mut launch = move || {
        let (mut calls, mut entries) = (Vec::new(), Vec::new());
        for (buffer, target, call) in &mut parts {
            calls.push((lower(host_call, buffer, &target.state)?, &*target, *call));
        }
        for (call, target, (kind, sequence, location, is_comparing)) in &mut calls {
            call.signature.kind = *kind;
            entries.push(Entry {
                sequence: Some(*sequence),
                is_on_helper: !is_connected,
                counts_as: if *is_comparing {
                    CountsAs::Comparison
                } else {
                    CountsAs::HostRound
                },
                ..Entry::of(target, &mut **call, location)
            });
        }
        enqueue(&mut entries)
    };
    if is_connected {
        launch()?;
    } else {
        // NCCL connects to the peers within the launch, where nothing can interrupt it.
        let states = Vec::from_iter(rounds.iter().map(|round| &round.exchange.target.state));
        let Exchange { kind, target, .. } = rounds[0].exchange;
        on_helper(&states, Step::of(target, kind.name()), launch)?;
    }
    let finish = |Round {
                      exchange, bytes, ..
                  }: &mut Round<'_, '_>| {
        synchronize(&exchange.own_target, exchange.kind.name())?;
        // Later rounds come in any length, too many to remember.
        if *bytes <= FIRST_ROUND * exchange.target.state.size {
            exchange.scratch.connected.insert((host_call, *bytes));
        }
        exchange.on_device(|memory, stream| memory.download(*bytes, stream))
    };
    rounds.iter_mut().map(finish).collect()
}

/// As [`Exchange::all_gather`], for several communicators at once.
pub(super) fn all_gather_each<'x, 't: 'x>(
    messages: impl IntoIterator<Item = (&'x mut Exchange<'t>, &'x [u8])>,
) -> Result<Vec<Vec<Vec<u8>>>> {
    struct Gathering<'x, 't> {
        exchange: &'x mut Exchange<'t>,
        own: Vec<u8>,
        frames: Vec<Vec<u8>>,
        /// Bytes for each rank: so far, and in the next round.
        done: usize,
        next: usize,
    }
    let mut all = Vec::new();
    for (exchange, message) in messages {
        exchange.wait_for_earlier_work()?;
        all.push(Gathering {
            own: framed(message),
            frames: vec![Vec::new(); exchange.target.state.size],
            exchange,
            done: 0,
            next: FIRST_ROUND,
        });
    }
    while all.iter().any(|one| one.next > 0) {
        let mut unfinished = Vec::from_iter(all.iter_mut().filter(|one| one.next > 0));
        let rounds = unfinished.iter_mut().map(|one| {
            let bytes = one.next * one.frames.len();
            let mut data = vec![0; one.next * one.exchange.target.state.rank];
            data.extend(part_of(&one.own, one.done, one.next));
            data.resize(bytes, 0);
            Round {
                exchange: one.exchange,
                bytes,
                data: data.into(),
            }
        });
        // The other ranks add zeros. `NCCL_ALGO` can leave NCCL no algorithm for an all-gather.
        let sum = HostCall::AllReduce(DataType::U8, ReduceOp::Sum);
        let received = run(sum, &mut Vec::from_iter(rounds))?;
        for (one, bytes) in unfinished.into_iter().zip(received) {
            for (frame, part) in one.frames.iter_mut().zip(bytes.chunks(one.next)) {
                if one.done == 0 || frame.len() < frame_len(frame) {
                    frame.extend(part);
                }
            }
            one.done += one.next;
            let longest = one.frames.iter().map(|frame| frame_len(frame)).max();
            let most = one.exchange.scratch.capacity / one.frames.len();
            one.next = longest.unwrap_or(0).saturating_sub(one.done).min(most);
        }
    }
    let messages = |one: Gathering<'_, '_>| one.frames.into_iter().map(unframed).collect();
    Ok(all.into_iter().map(messages).collect())
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u64).to_le_bytes(), message].concat()
}

/// The length of a frame, of which at least the header has arrived.
fn frame_len(frame: &[u8]) -> usize {
    let header = frame.first_chunk().expect("a first round holds the header");
    (u64::from_le_bytes(*header) as usize).saturating_add(HEADER)
}

fn unframed(mut frame: Vec<u8>) -> Vec<u8> {
    frame.truncate(frame_len(&frame));
    frame.split_off(HEADER)
}

fn part_of(bytes: &[u8], start: usize, len: usize) -> &[u8] {
    &bytes[start.min(bytes.len())..(start + len).min(bytes.len())]
}
