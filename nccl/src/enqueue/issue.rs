//! Calling NCCL, and waiting until the kernels are in their streams.
#![allow(unsafe_code)]

use std::thread;

use nccl_sys::ncclResult_t;

use super::check::bind;
use super::failure::Failure;
use super::rounds::first_rounds;
use crate::feature::entry::{Entry, Launch, StreamBatch, with_buffers};
use crate::feature::temporaries::Temporaries;
use crate::feature::{Feature, Joined};
use crate::ffi::comm::CommRef;
use crate::ffi::cuda::{self, Span, StreamRef};
use crate::ffi::nccl::{Status, call};
use crate::ffi::queue;
use crate::operations::launch_args::LaunchArgs;
use crate::operations::own_messages::OwnMessages;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::supervise::abort::{PendingAbort, mark_failed};
use crate::supervise::locking::require_progress;
use crate::types::element::DataType;
use crate::types::error::{Error, Result};

const INVALID_ARGUMENT: u32 = ncclResult_t::ncclInvalidArgument.0;

/// A launch whose handles are locked.
pub(super) struct Issue<'l, 'e> {
    batches: &'l [StreamBatch<'e>],
    locks: &'l mut [HandleGuard<'e>],
}

impl<'l, 'e> Issue<'l, 'e> {
    #[inline(always)]
    pub(super) fn new(batches: &'l [StreamBatch<'e>], locks: &'l mut [HandleGuard<'e>]) -> Self {
        Self { batches, locks }
    }

    /// `buffers` are those that were acquired for `entries`.
    #[inline(always)]
    pub(super) fn run(
        mut self,
        entries: &[Entry<'e, '_>],
        buffers: &[Span],
        temporaries: &mut Temporaries<'e>,
        joined: Joined,
    ) -> Result<(), Failure> {
        (self.call_features(joined, entries, buffers, |feature, launch| {
            feature.before(launch)
        }))
        .map_err(|error| match *error {
            Error::Nccl { .. } => Failure::Fatal(error),
            _ => Failure::Refused(error),
        })?;
        (self.fence(|own, for_nccl| (own, for_nccl))).map_err(Failure::Refused)?;
        let outcome = self.call_rounds(entries, buffers);
        let have_joined = self.call_features(joined, entries, buffers, |feature, launch| {
            feature.join(launch)
        });
        if let Err(error) = have_joined.and(self.fence(|own, for_nccl| (for_nccl, own))) {
            temporaries.leak();
            return Err(Failure::Unordered(error));
        }
        outcome?;
        (self.call_features(joined, entries, buffers, |feature, launch| {
            feature.after(launch)
        }))
        .map_err(Failure::Fatal)?;
        for (entry, buffers) in with_buffers(entries, buffers) {
            bind(self.batches, entry.target)
                .and_then(|()| entry.enqueue.after(buffers, entry.target.stream()))
                .map_err(|error| Failure::Fatal(entry.origin().cuda(error).into()))?;
        }
        // Last, since all that came before may have written a temporary.
        (temporaries.copy_back())
            .map_err(|error| Failure::Fatal(self.batches[0].failed(error).into()))
    }

    #[inline(always)]
    fn call_features(
        &self,
        joined: Joined,
        entries: &[Entry<'e, '_>],
        buffers: &[Span],
        call: impl Fn(&dyn Feature, &Launch<'_, '_, '_>) -> Result<()>,
    ) -> Result<(), Box<Error>> {
        for batch in self.batches.iter().filter(|_| joined != Joined::NONE) {
            bind(self.batches, batch.target).map_err(|error| batch.failed(error))?;
            let lock = &self.locks[self.lock_of(batch.state())];
            let launch = Launch {
                batch,
                lock,
                entries,
                buffers,
            };
            for feature in joined.of(batch.state()) {
                call(&**feature, &launch)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn call_rounds(&mut self, entries: &[Entry<'e, '_>], buffers: &[Span]) -> Result<(), Failure> {
        let is_grouped = entries.len() > 1 || entries[0].plan.is_compound;
        // Before NCCL 2.24, a send or receive reports success while its worker has yet to launch.
        let has_worker = (self.batches.iter()).any(|batch| batch.state().params.has_worker);
        // NCCL passes a group's work as parameters. For one rank it mostly launches nothing.
        let is_large = is_grouped || entries[0].signature.is_made_of_messages();
        let streams = self.batches.iter().filter(|batch| batch.state().size > 1);
        let places = streams.count() << usize::from(is_large);
        let firsts = if entries.len() > 1 {
            first_rounds(entries)
        } else {
            Vec::new()
        };
        let first = |index: usize| firsts.get(index).copied().unwrap_or(0);
        let rounds =
            (entries.iter().enumerate()).map(|(index, entry)| first(index) + entry.plan.rounds);
        for round in 0..rounds.max().unwrap_or(1) {
            let round = |index| round.checked_sub(first(index));
            queue::take(places);
            match self.call_nccl(entries, buffers, is_grouped, round) {
                Ok(Status::Done) if !has_worker => {}
                other => Issue::new(self.batches, self.locks).launch_result(other, is_grouped)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn lock_of(&self, state: &CommState) -> usize {
        let index = self.locks.iter().position(|lock| lock.guards(state));
        index.expect("every communicator is locked")
    }

    #[inline(always)]
    fn handle(&self, state: &CommState, name: &'static str) -> Result<CommRef<'_>> {
        state.handle(&self.locks[self.lock_of(state)], name)
    }

    /// Orders each stream with the one that stands in for it in NCCL, if another does.
    #[inline(always)]
    fn fence(
        &self,
        earlier_later: for<'s> fn(StreamRef<'s>, StreamRef<'s>) -> (StreamRef<'s>, StreamRef<'s>),
    ) -> Result<(), Box<Error>> {
        for &StreamBatch { target, name, .. } in self.batches {
            let order = || {
                bind(self.batches, target)?;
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
        is_grouped: bool,
        round_of: impl Fn(usize) -> Option<usize>,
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
            let round = round_of(index).filter(|&round| round < entry.plan.rounds);
            if let Some(round) = round.filter(|_| queued.is_ok() && !entry.signature.is_empty()) {
                queued = self.call_one(entry, buffers, round, &own_messages);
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
        round: usize,
        own_messages: &OwnMessages,
    ) -> Result<Status, Box<Error>> {
        let (target, state) = (entry.target, &entry.target.state);
        let (scratch, buffers) = match buffers.split_last() {
            Some((&scratch, others)) if entry.plan.scratch_bytes > 0 => (scratch, others),
            _ => (Span::default(), buffers),
        };
        let stream = (bind(self.batches, target).and_then(|()| target.nccl_stream()))
            .map_err(|error| entry.origin().cuda(error))?;
        let handle = self.handle(state, entry.name())?;
        let args = LaunchArgs {
            caller: handle.caller,
            comm: handle.raw(),
            second_comm: handle.second(),
            stream: stream.raw().cast(),
            rank: state.rank,
            size: state.size,
            data_type: entry.signature.data_type.unwrap_or(DataType::U8),
            input: buffers.first().map_or(0, |buffer| buffer.address),
            output: buffers.last().map_or(0, |buffer| buffer.address),
            buffers,
            scratch,
            round,
            workarounds: state.workarounds,
            own_messages,
            fence: &state.fence,
        };
        entry.enqueue.enqueue(&args).map_err(Box::new)
    }

    /// Deals with any answer of NCCL's but a blocking communicator's success. It takes an `Issue` of
    /// its own, so that the caller's can stay in registers.
    #[cold]
    fn launch_result(
        mut self,
        answer: Result<Status, Box<Error>>,
        is_grouped: bool,
    ) -> Result<(), Failure> {
        let first = &self.batches[0];
        let status = || self.handle(first.state(), first.name)?.async_status();
        let outcome = match answer {
            Ok(_) => (self.await_workers()).map_err(|error| Failure::Fatal(error.into())),
            // A lone call that NCCL refuses leaves a blocking communicator intact.
            Err(error)
                if !is_grouped
                    && matches!(*error, Error::Nccl { code, .. } if code == INVALID_ARGUMENT)
                    && matches!(status(), Ok(Status::Done)) =>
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
        let batches = self.batches;
        // An abort would wait for the capture to end, which only this thread can bring about.
        let may_abort =
            (batches.iter()).all(|batch| !batch.state().params.is_borrowed && !batch.is_capturing);
        let in_time = || {
            let mut watched = batches.iter().filter(|_| may_abort);
            watched.try_for_each(|batch| require_progress(batch.state(), batch.name))
        };
        let mut outcome = Ok(());
        for batch in batches {
            let handle = self.handle(batch.state(), batch.name);
            match handle.and_then(|handle| handle.await_worker(in_time)) {
                Err(error) if may_abort => return Err(self.abort_workers(&error)),
                awaited => outcome = outcome.and(awaited),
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
