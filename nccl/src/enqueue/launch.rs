//! Launching: a lone call, a group, a fused call, a recorded call or a replay.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;

use nccl_sys::ncclResult_t;

use super::buffers::BufferGuard;
use super::check::check;
use super::entry::{Entry, Heap, List, Stack, Storage, StreamBatch};
use super::staging::stage;
use super::{inbox_order, kept_graph, replays};
use crate::ffi::cuda::{self, DriverResult, RelaxedCaptureMode, Span, StreamRef};
use crate::ffi::nccl::{Status, call};
use crate::operations::call::Staging;
use crate::operations::launch_args::LaunchArgs;
use crate::operations::own_messages::OwnMessages;
use crate::os::backoff::Backoff;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::supervise::abort::{ABORT_TIMEOUT, PendingAbort, abort_all, mark_failed};
use crate::supervise::locking::{lock_handle, require_progress};
use crate::types::buffer::INLINE_BUFFERS;
use crate::types::element::DataType;
use crate::types::error::{Error, Result};

const INVALID_ARGUMENT: u32 = ncclResult_t::ncclInvalidArgument.0;

/// Errors are boxed in a launch, since moving a `Result` of their size would double its cost.
enum Failure {
    /// No call was launched, and the communicators are as they were.
    Refused(Box<Error>),
    /// Some of the work may be running.
    Fatal(Box<Error>),
    /// It may also not be ordered with the buffers' later uses.
    Unordered(Box<Error>),
}

/// Launches `entries` as one group. `Ok` means that their kernels are in their streams.
pub(crate) fn enqueue(entries: &mut [Entry<'_, '_>]) -> Result<()> {
    match entries {
        [lone] if lone.operands.len() <= INLINE_BUFFERS => launch::<Stack>(entries),
        _ => launch::<Heap>(entries),
    }
}

/// This and its steps are inlined, so that for a lone call the compiler removes the loops.
#[inline(always)]
fn launch<S: Storage>(entries: &mut [Entry<'_, '_>]) -> Result<()> {
    let mut batches = S::PerEntry::default();
    check(entries, &mut batches)?;
    if batches.is_empty() {
        return Ok(());
    }
    let len = S::counted(&batches).len();
    let batches = &mut batches[..len];

    let mut locks = S::PerEntry::<HandleGuard<'_>>::default();
    for batch in &*batches {
        if !locks.last().is_some_and(|lock| lock.guards(batch.state())) {
            match batch.state().try_lock_handle() {
                Some(lock) => locks.push(lock),
                None => locks.push(lock_handle(batch.state(), batch.name)?),
            }
        }
        batch.state().require_ready(batch.name)?;
    }

    for entry in &*entries {
        let state = &entry.target.state;
        let is_logged =
            |batch: &StreamBatch<'_>| batch.sequence.is_some() && Arc::ptr_eq(batch.state(), state);
        let joins_group = batches.iter().any(is_logged);
        let log = || (state.history).push(entry.signature, entry.location, joins_group);
        let sequence = entry.sequence.unwrap_or_else(log);
        if let Some(batch) = batches.iter_mut().find(|batch| batch.holds(entry.target)) {
            batch.sequence.get_or_insert(sequence);
            if batch.is_capturing && !entry.signature.is_collective() {
                state.history.stop_counting_messages();
            }
        }
    }

    let mut buffers = BufferGuard::<S>::new(batches, entries[0].is_on_helper);
    let mut launch = Launch {
        batches,
        locks: &mut locks,
    };
    let launched = launch.run(entries, &mut buffers);
    let failure = match (buffers.release(), launched) {
        (Ok(()), Ok(())) => return Ok(()),
        (Ok(()), Err(failure)) => failure,
        (Err(error), _) => Failure::Unordered(error),
    };
    if let Failure::Refused(_) = failure {
        let logged = entries.iter().filter(|entry| entry.sequence.is_none());
        (logged.rev()).for_each(|entry| entry.target.state.history.pop(entry.signature));
    }
    drop(locks);
    Err(failure.into_error(batches))
}

impl Failure {
    /// The handles must be unlocked, and the buffers still borrowed.
    #[cold]
    fn into_error(self, batches: &[StreamBatch<'_>]) -> Error {
        let states = Vec::from_iter(batches.iter().map(StreamBatch::state));
        match self {
            Self::Refused(error) => *error,
            Self::Fatal(error) => abort_all(&states, *error, ABORT_TIMEOUT),
            Self::Unordered(error) => {
                let error = abort_all(&states, *error, ABORT_TIMEOUT);
                for StreamBatch { target, .. } in batches {
                    // A stream that cannot be waited for is capturing, or its GPU has faulted.
                    let _ = cuda::bind(&target.state.context)
                        .and_then(|()| target.nccl_stream()?.synchronize())
                        .and_then(|()| target.stream().synchronize());
                }
                error
            }
        }
    }
}

/// A launch whose handles are locked.
struct Launch<'l, 'e> {
    batches: &'l [StreamBatch<'e>],
    locks: &'l mut [HandleGuard<'e>],
}

/// `buffers` is in the order of the entries.
fn with_buffers<'l, 'e, 'a>(
    entries: &'l [Entry<'e, 'a>],
    mut buffers: &'l [Span],
) -> impl Iterator<Item = (&'l Entry<'e, 'a>, &'l [Span])> {
    entries.iter().map(move |entry| {
        let own;
        (own, buffers) = buffers.split_at(entry.buffer_count());
        (entry, own)
    })
}

impl<'e> Launch<'_, 'e> {
    #[inline(always)]
    fn run<'g, S: Storage>(
        &mut self,
        entries: &mut [Entry<'e, '_>],
        guard: &mut BufferGuard<'g, S>,
    ) -> Result<(), Failure>
    where
        'e: 'g,
    {
        let mut _relaxed = None;
        if self.batches.iter().any(kept_graph::may_have_graphs) {
            let (batches, locks) = (self.batches, &mut *self.locks);
            _relaxed = Some(Launch { batches, locks }.keep_graphs()?);
        }
        for batch in self.batches.iter().filter(replays::is_ours_to_order) {
            let lock = self.lock_of(batch.state());
            replays::follow_last(batch, &self.locks[lock]).map_err(Failure::Refused)?;
        }
        let mut buffers = S::PerBuffer::default();
        for entry in &mut *entries {
            (prepare(entry, guard, &mut buffers))
                .map_err(|error| Failure::Refused(entry.origin().cuda(error).into()))?;
        }
        let uses_inbox = entries.iter().any(Entry::may_use_inbox);
        if uses_inbox {
            inbox_order::before(entries, self.batches).map_err(Failure::Refused)?;
        }
        guard.start_timers(entries);
        (self.fence(guard, |own, for_nccl| (own, for_nccl))).map_err(Failure::Refused)?;

        guard.has_launched = true;
        let is_grouped = entries.len() > 1 || entries[0].is_compound;
        // Before NCCL 2.24, a send or receive reports success while its worker has yet to launch.
        let has_worker = (self.batches.iter()).any(|batch| batch.state().params.has_worker);
        let rounds = entries.iter().map(|entry| entry.rounds).max().unwrap_or(1);
        // As a closure, this is not inlined.
        let (mut outcome, mut round) = (Ok(()), 0);
        while round < rounds && outcome.is_ok() {
            match self.call_nccl(entries, &buffers, guard, is_grouped, round) {
                Ok(Status::Done) if !has_worker => {}
                other => {
                    let (batches, locks) = (self.batches, &mut *self.locks);
                    outcome = Launch { batches, locks }.launch_result(other, is_grouped);
                }
            }
            round += 1;
        }
        guard.has_launched = !matches!(outcome, Err(Failure::Refused(_)));
        if let Err(error) = self.fence(guard, |own, for_nccl| (for_nccl, own)) {
            guard.is_unordered = true;
            return Err(Failure::Unordered(error));
        }
        outcome?;

        if uses_inbox {
            inbox_order::after(entries, self.batches).map_err(Failure::Fatal)?;
        }
        for batch in self.batches.iter().filter(replays::is_ours_to_order) {
            let lock = self.lock_of(batch.state());
            replays::note_last(batch, &mut self.locks[lock]).map_err(Failure::Fatal)?;
        }
        guard.copy_back().map_err(Failure::Fatal)?;
        for (entry, buffers) in with_buffers(entries, &buffers) {
            let target = entry.target;
            (guard.bind(target))
                .and_then(|()| entry.enqueue.after(buffers, target.stream()))
                .map_err(|error| Failure::Fatal(entry.origin().cuda(error).into()))?;
            if let Some(recording) = &target.recording {
                recording.note(&target.state, entry.signature);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn lock_of(&self, state: &CommState) -> usize {
        let index = self.locks.iter().position(|lock| lock.guards(state));
        index.expect("every communicator is locked")
    }

    /// Beside a graph, NCCL queries an event in each launch, which would spoil another thread's capture.
    #[cold]
    fn keep_graphs(self) -> Result<RelaxedCaptureMode, Failure> {
        let origin = self.batches[0].state().origin(self.batches[0].name);
        let relaxed = RelaxedCaptureMode::new()
            .map_err(|error| Failure::Refused(origin.cuda(error).into()))?;
        for batch in self
            .batches
            .iter()
            .filter(|batch| kept_graph::may_have_graphs(batch))
        {
            let (state, lock) = (batch.state(), &self.locks[self.lock_of(batch.state())]);
            (state.handle(lock, batch.name))
                .and_then(|handle| kept_graph::ensure(state, handle))
                .map_err(|error| match error {
                    Error::Nccl { .. } => Failure::Fatal(error.into()),
                    _ => Failure::Refused(error.into()),
                })?;
        }
        Ok(relaxed)
    }

    fn async_status(&self, batch: &StreamBatch<'_>) -> Result<Status> {
        let (state, lock) = (batch.state(), self.lock_of(batch.state()));
        state.handle(&self.locks[lock], batch.name)?.async_status()
    }

    /// Orders each stream with the one that stands in for it in NCCL, if another does.
    #[inline(always)]
    fn fence(
        &self,
        guard: &BufferGuard<'_, impl Storage>,
        earlier_later: for<'s> fn(StreamRef<'s>, StreamRef<'s>) -> (StreamRef<'s>, StreamRef<'s>),
    ) -> Result<(), Box<Error>> {
        for &StreamBatch { target, name, .. } in self.batches {
            let order = || {
                guard.bind(target)?;
                let (earlier, later) = earlier_later(target.stream(), target.nccl_stream()?);
                later.follow(earlier, &target.state.fence)
            };
            if target.needs_stand_in() {
                order().map_err(|error| target.state.origin(name).cuda(error))?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn call_nccl(
        &mut self,
        entries: &[Entry<'e, '_>],
        buffers: &[Span],
        guard: &BufferGuard<'_, impl Storage>,
        is_grouped: bool,
        round: usize,
    ) -> Result<Status, Box<Error>> {
        let name = match entries {
            [lone] => lone.name(),
            _ => "group",
        };
        let caller = self.batches[0].state().caller(name);
        if is_grouped {
            // SAFETY: the group is ended below, on this thread. Only sealed traits run between.
            unsafe { call!(caller, ncclGroupStart()) }?;
        }
        let (mut queued, own_messages) = (Ok(Status::Done), OwnMessages::default());
        for (index, (entry, buffers)) in with_buffers(entries, buffers).enumerate() {
            if queued.is_ok() && !entry.signature.is_empty() && round < entry.rounds {
                queued = inbox_order::within(&entries[..index], entry)
                    .and_then(|()| self.call_one(entry, buffers, guard, round, &own_messages));
            }
        }
        if !is_grouped {
            return queued;
        }
        // SAFETY: the group is open, its handles are locked and its buffers acquired.
        let ended = unsafe { call!(caller, ncclGroupEnd()) };
        if queued.is_err() && matches!(ended, Ok(Status::InProgress)) {
            self.await_workers()?;
        }
        queued.and_then(|_| Ok(ended?))
    }

    #[inline(always)]
    fn call_one(
        &self,
        entry: &Entry<'e, '_>,
        buffers: &[Span],
        guard: &BufferGuard<'_, impl Storage>,
        round: usize,
        own_messages: &OwnMessages,
    ) -> Result<Status, Box<Error>> {
        let (target, state) = (entry.target, &entry.target.state);
        let (scratch, buffers) = match buffers.split_last() {
            Some((&scratch, others)) if entry.scratch_bytes > 0 => (scratch, others),
            _ => (Span::default(), buffers),
        };
        let stream = (guard.bind(target).and_then(|()| target.nccl_stream()))
            .map_err(|error| entry.origin().cuda(error))?;
        let handle = state.handle(&self.locks[self.lock_of(state)], entry.name())?;
        let args = LaunchArgs {
            caller: handle.caller,
            comm: handle.raw(),
            stream: stream.raw().cast(),
            rank: state.rank,
            size: state.size,
            data_type: entry.signature.data_type.unwrap_or(DataType::U8),
            input: buffers.first().map_or(0, |buffer| buffer.address),
            output: buffers.last().map_or(0, |buffer| buffer.address),
            buffers,
            scratch,
            round,
            kernels: &state.kernels,
            own_messages,
            fence: &state.fence,
        };
        entry.enqueue.enqueue(&args).map_err(Box::new)
    }

    /// Deals with any answer of NCCL's but a blocking communicator's success. It takes a `Launch` of
    /// its own, so that the caller's can stay in registers.
    #[cold]
    fn launch_result(
        mut self,
        answer: Result<Status, Box<Error>>,
        is_grouped: bool,
    ) -> Result<(), Failure> {
        let first = &self.batches[0];
        let outcome = match answer {
            Ok(_) => (self.await_workers()).map_err(|error| Failure::Fatal(error.into())),
            // A lone call that NCCL refuses leaves a blocking communicator intact.
            Err(error)
                if !is_grouped
                    && matches!(*error, Error::Nccl { code, .. } if code == INVALID_ARGUMENT)
                    && matches!(self.async_status(first), Ok(Status::Done)) =>
            {
                Err(Failure::Refused(error))
            }
            Err(error) => Err(Failure::Fatal(error)),
        };
        // NCCL's error paths can leave another GPU selected.
        let _ = cuda::bind(&first.state().context);
        outcome
    }

    /// Waits until the workers of nonblocking communicators have launched, or can launch no more.
    fn await_workers(&mut self) -> Result<()> {
        let (batches, backoff) = (self.batches, Backoff::spinning());
        // An abort would wait for the capture to end, which only this thread can bring about.
        let may_abort =
            (batches.iter()).all(|batch| !batch.state().params.is_borrowed && !batch.is_capturing);
        let in_time = |batch: &StreamBatch<'_>| require_progress(batch.state(), batch.name);
        let mut outcome = Ok(());
        for batch in batches {
            loop {
                let status = self.async_status(batch);
                let is_running = matches!(status, Ok(Status::InProgress));
                outcome = outcome.and(status.map(drop));
                if may_abort && is_running {
                    outcome = outcome.and_then(|()| batches.iter().try_for_each(in_time));
                }
                match &outcome {
                    Err(error) if may_abort => return Err(self.abort_workers(error)),
                    _ if is_running => backoff.pause(),
                    _ => break,
                }
            }
        }
        outcome
    }

    /// The buffers cannot be released while a worker could still launch, so this has no limit but
    /// the watchdog's. The communicators share one job, which may be stuck on any of them.
    fn abort_workers(&mut self, cause: &Error) -> Error {
        let states = || self.batches.iter().map(StreamBatch::state);
        for state in states() {
            mark_failed(state, cause);
            state.progress.restart_clock();
        }
        let mut aborts = Vec::new();
        for state in states() {
            let lock = self.lock_of(state);
            aborts.push(PendingAbort::new(state, &mut self.locks[lock]));
        }
        // Before NCCL 2.19 only the launching thread's abort finds the job.
        let own = aborts.swap_remove(0);
        thread::scope(|scope| {
            for other in aborts {
                drop(thread::Builder::new().spawn_scoped(scope, || other.run()));
            }
            own.run();
        });
        cause.clone()
    }
}

/// Acquires `entry`'s buffers, and queues what must run before NCCL's kernel.
#[inline(always)]
fn prepare<'e: 'g, 'g>(
    entry: &mut Entry<'e, '_>,
    guard: &mut BufferGuard<'g, impl Storage>,
    buffers: &mut impl List<Span>,
) -> DriverResult<()> {
    let (target, start) = (entry.target, buffers.len());
    guard.bind(target)?;
    for operand in &mut *entry.operands {
        // SAFETY: `enqueue` borrows the entries until it has released the guard.
        buffers.push(unsafe { guard.acquire(operand, target) }?);
    }
    if entry.staging == Staging::AllToAllInPlace {
        buffers.push(buffers[start]);
    }
    if entry.staging != Staging::None {
        // SAFETY: these are the entry's buffers, which have just been acquired.
        unsafe { stage(entry, guard, &mut buffers[start..]) }?;
    }
    if entry.scratch_bytes > 0 {
        buffers.push(guard.scratch(target, entry.scratch_bytes)?);
    }
    entry.enqueue.before(&buffers[start..], target.stream())
}
