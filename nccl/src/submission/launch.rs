//! The one function that launches.
#![allow(unsafe_code)]

use std::panic::Location;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use cudarc::driver::CudaStream;
use nccl_sys::ncclResult_t;
use smallvec::SmallVec;

use super::helper::Backoff;
use super::lane::Lane;
use super::ordering::Hold;
use super::shared::{Gate, Shared};
use crate::ffi::cuda::{self, DriverResult, StreamCopy, StreamRef};
use crate::ffi::nccl::{Status, call};
use crate::operations::{AnyCall, Enqueue, Site};
use crate::values::element::DataType;
use crate::values::error::{Error, Origin, Result};

/// A direct call is a list of one, which stays on the stack.
type List<T> = SmallVec<[T; 1]>;

/// One call of a group.
pub(crate) struct Entry<'e, 'a> {
    pub lane: &'e Lane,
    pub call: &'e mut AnyCall<'a>,
    pub location: &'static Location<'static>,
    pub sequence: u64,
    pub capturing: bool,
    /// Room for [`Hold::acquire`].
    homes: [Option<Arc<CudaStream>>; 2],
}

impl<'e, 'a> Entry<'e, 'a> {
    #[inline]
    pub(crate) fn new(
        lane: &'e Lane,
        call: &'e mut AnyCall<'a>,
        location: &'static Location<'static>,
    ) -> Self {
        Self {
            lane,
            call,
            location,
            sequence: 0,
            capturing: false,
            homes: [None, None],
        }
    }

    pub(super) fn origin(&self) -> Origin {
        self.lane.shared.origin(self.call.signature.name)
    }
}

/// The calls of a group that share a communicator and a stream.
struct Track<'e> {
    lane: &'e Lane,
    first: &'static str,
    sequence: u64,
    capturing: bool,
}

/// A call whose buffers are held.
struct Staged<'e> {
    lane: &'e Lane,
    site: Site,
    enqueue: Option<&'e dyn Enqueue>,
    holds: [Option<Hold<'e>>; 2],
    copy: Option<StreamCopy<'e>>,
}

enum Failure {
    /// Nothing was launched, and the communicators are as they were.
    Refused(Error),
    /// Some of the work may be running.
    Fatal(Error),
}

/// Launches admitted entries as one group, and returns once their kernels are in their streams.
pub(crate) fn launch(entries: &mut [Entry<'_, '_>]) -> Result<()> {
    let mut tracks = List::<Track<'_>>::new();
    for entry in entries.iter() {
        let (lane, first) = (entry.lane, entry.call.signature.name);
        let is_same = |track: &Track<'_>| {
            Arc::ptr_eq(&track.lane.shared, &lane.shared) && track.lane.visible() == lane.visible()
        };
        if !tracks.iter().any(is_same) {
            tracks.push(Track {
                lane,
                first,
                sequence: entry.sequence,
                capturing: entry.capturing,
            });
        }
    }
    if tracks.is_empty() {
        return Ok(());
    }
    let outcome = {
        let group = Locked::new(&mut tracks)?;
        group
            .shareds()
            .zip(group.tracks)
            .for_each(|(shared, track)| shared.progress.enter_launch(track.sequence));
        let outcome = group.run(entries);
        group
            .shareds()
            .for_each(|shared| shared.progress.leave_launch());
        outcome
    };
    outcome.map_err(|failure| match failure {
        Failure::Refused(error) => error,
        Failure::Fatal(error) => {
            super::teardown::kill_all(tracks.iter().map(|track| &track.lane.shared), error)
        }
    })
}

struct Locked<'t, 'e> {
    tracks: &'t [Track<'e>],
    gates: List<Gate<'e>>,
}

impl<'t, 'e> Locked<'t, 'e> {
    #[inline]
    fn new(tracks: &'t mut [Track<'e>]) -> Result<Self> {
        if tracks.len() > 1 {
            // One order for all threads, so that two groups cannot deadlock.
            tracks.sort_by_key(|track| Arc::as_ptr(&track.lane.shared.family));
            Self::refuse_mixtures(tracks)?;
        }
        let mut gates = List::<Gate<'e>>::new();
        for track in tracks.iter() {
            let shared = &*track.lane.shared;
            if !gates.last().is_some_and(|gate| gate.guards(shared)) {
                gates.push(shared.gate(track.first)?);
            }
            shared.usable(track.first)?;
        }
        Ok(Self { tracks, gates })
    }

    fn refuse_mixtures(tracks: &[Track<'_>]) -> Result<()> {
        let mixes = |property: fn(&Track<'_>) -> bool| {
            tracks
                .iter()
                .any(|track| property(track) != property(&tracks[0]))
        };
        let problem = if mixes(|track| track.lane.shared.settings.nonblocking) {
            "blocking and nonblocking communicators"
        } else if mixes(|track| track.capturing) {
            "capturing streams and others"
        } else {
            return Ok(());
        };
        Err(Origin::new("group").invalid(format!(
            "it mixes {problem}. Give each kind a group of its own"
        )))
    }

    fn shareds(&self) -> impl Iterator<Item = &'e Shared> {
        self.tracks.iter().map(|track| &*track.lane.shared)
    }

    #[inline]
    fn gate(&self, shared: &Shared) -> &Gate<'e> {
        self.gates
            .iter()
            .find(|gate| gate.guards(shared))
            .expect("every communicator is locked")
    }

    /// Runs driver calls for `lane`. A lone lane's context is still current from its admission.
    #[inline]
    fn on<T>(
        &self,
        lane: &Lane,
        name: &'static str,
        work: impl FnOnce() -> DriverResult<T>,
    ) -> Result<T> {
        let bound = if self.tracks.len() > 1 {
            cuda::bind(&lane.shared.context)
        } else {
            Ok(())
        };
        bound
            .and_then(|()| work())
            .map_err(|error| lane.shared.origin(name).cuda(error))
    }

    fn run(&self, entries: &mut [Entry<'e, '_>]) -> Result<(), Failure> {
        let grouped = entries.len() > 1 || entries[0].call.compound;
        let mut staged = List::with_capacity(entries.len());
        for entry in entries {
            staged.push(self.stage(entry).map_err(Failure::Refused)?);
        }
        self.bridge(|visible, private| (visible, private))
            .map_err(Failure::Refused)?;

        let launched = match if grouped {
            self.enqueue_group(&staged)
        } else {
            self.enqueue(&staged[0])
        } {
            Ok(Status::Done) => Ok(()),
            Ok(Status::InProgress) => self.await_workers().map_err(Failure::Fatal),
            Err(error) if !grouped && self.is_harmless(&error) => Err(Failure::Refused(error)),
            Err(error) => Err(Failure::Fatal(error)),
        };
        if launched.is_err() {
            // NCCL's error paths can leave another GPU selected.
            let _ = cuda::bind(&staged[0].lane.shared.context);
        }
        // After a failure too, since part of the work may be in the streams.
        let released = self.release(&mut staged).map_err(Failure::Fatal);
        launched.and(released)
    }

    #[inline]
    fn stage<'s>(&self, entry: &'s mut Entry<'e, '_>) -> Result<Staged<'s>> {
        let (lane, is_empty) = (entry.lane, entry.call.is_empty());
        let (shared, call, [input_home, output_home]) =
            (&*lane.shared, &mut *entry.call, &mut entry.homes);
        let (name, data_type) = (
            call.signature.name,
            call.signature.data_type.unwrap_or(DataType::U8),
        );
        let comm = shared.handle(self.gate(shared), name)?;
        let copied = call
            .output
            .as_ref()
            .filter(|_| call.copies_output && !is_empty)
            .map(|output| output.bytes());
        let enqueue: Option<&dyn Enqueue> = (!is_empty).then_some(&call.enqueue);
        let (input, output) = (call.input.as_mut(), call.output.as_mut());
        self.on(lane, name, move || {
            let input = input
                .map(|operand| Hold::acquire(operand, input_home, lane))
                .transpose()?;
            let output = output
                .map(|operand| Hold::acquire(operand, output_home, lane))
                .transpose()?;
            let written = output
                .as_ref()
                .or(input.as_ref())
                .map_or(0, |hold| hold.address);
            // SAFETY: the output is held, and `bytes` is its size.
            let copy = copied
                .map(|bytes| unsafe { StreamCopy::new(written, bytes, lane.visible()) })
                .transpose()?;
            let read = copy
                .as_ref()
                .map(StreamCopy::address)
                .or(input.as_ref().map(|hold| hold.address));
            let site = Site {
                caller: shared.caller(name),
                comm,
                stream: shared.fences.launch_stream(lane.visible())?.raw().cast(),
                rank: shared.rank,
                size: shared.size,
                data_type,
                input: read.unwrap_or(written),
                output: written,
            };
            Ok(Staged {
                lane,
                site,
                enqueue,
                holds: [input, output],
                copy,
            })
        })
    }

    /// Orders each per-thread stream with the private one that stands in for it. `earlier_later`
    /// says which way.
    #[inline]
    fn bridge(
        &self,
        earlier_later: for<'s> fn(StreamRef<'s>, StreamRef<'s>) -> (StreamRef<'s>, StreamRef<'s>),
    ) -> Result<()> {
        for Track { lane, first, .. } in self
            .tracks
            .iter()
            .filter(|track| track.lane.visible().is_per_thread())
        {
            let fences = &lane.shared.fences;
            self.on(lane, first, || {
                let (earlier, later) =
                    earlier_later(lane.visible(), fences.launch_stream(lane.visible())?);
                fences.order(earlier, later)
            })?;
        }
        Ok(())
    }

    #[inline]
    fn enqueue(&self, staged: &Staged<'_>) -> Result<Status> {
        self.on(staged.lane, staged.site.caller.origin.operation, || Ok(()))?;
        staged
            .enqueue
            .map_or(Ok(Status::Done), |enqueue| enqueue(&staged.site))
    }

    fn enqueue_group(&self, staged: &[Staged<'_>]) -> Result<Status> {
        let mut caller = staged[0].site.caller;
        if staged.len() > 1 {
            caller.origin.operation = "group";
        }
        // SAFETY: the group is ended below on this thread, with no early exit and no user code between.
        unsafe { call!(caller, ncclGroupStart()) }?;
        let queued = staged
            .iter()
            .try_for_each(|staged| self.enqueue(staged).map(drop));
        // SAFETY: the group is open, and its communicators, streams and buffers are still held.
        let ended = unsafe { call!(caller, ncclGroupEnd()) };
        match queued {
            Ok(()) => ended,
            Err(error) if matches!(ended, Ok(Status::InProgress)) => {
                self.await_workers().and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// A lone call that NCCL refuses leaves a blocking communicator intact.
    fn is_harmless(&self, error: &Error) -> bool {
        let Track { lane, first, .. } = self.tracks[0];
        matches!(error, Error::Nccl { code, .. } if *code == ncclResult_t::ncclInvalidArgument.0)
            && matches!(
                lane.shared.async_status(&self.gates[0], first),
                Ok(Status::Done)
            )
    }

    /// Waits until the workers of nonblocking communicators have launched, or can launch no more.
    fn await_workers(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        let may_abort = self.shareds().all(|shared| !shared.borrowed);
        for &Track { lane, first, .. } in self.tracks {
            let shared = &*lane.shared;
            while shared.async_status(self.gate(shared), first)? == Status::InProgress {
                backoff.pause();
                if may_abort
                    && let Err(error) = self
                        .shareds()
                        .try_for_each(|shared| Self::in_time(shared, first))
                {
                    self.abort_workers(&error);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn in_time(shared: &Shared, operation: &'static str) -> Result<()> {
        shared.alive(operation)?;
        // An error here surfaces in the launch or the next wait.
        let _ = shared.progress.refresh();
        if shared.is_overdue(Instant::now()) {
            Err(shared.timeout(operation))
        } else {
            Ok(())
        }
    }

    /// The buffers cannot be let go while a worker could still launch, so this has no limit but
    /// the watchdog's. The communicators share one job, which may be stuck on any of them.
    fn abort_workers(&self, cause: &Error) {
        self.shareds().for_each(|shared| {
            shared.condemn(cause);
            shared.progress.restart_clock();
        });
        let mut remains: Vec<_> = self
            .shareds()
            .map(|shared| shared.detach(self.gate(shared)))
            .collect();
        // Before NCCL 2.19 only the launching thread's abort finds the job.
        let own = remains.swap_remove(0);
        thread::scope(|scope| {
            for other in remains {
                drop(thread::Builder::new().spawn_scoped(scope, || other.abort()));
            }
            own.abort();
        });
    }

    #[inline]
    fn release(&self, staged: &mut [Staged<'_>]) -> Result<()> {
        self.bridge(|visible, private| (private, visible))?;
        for Staged {
            lane,
            site,
            holds,
            copy,
            ..
        } in staged
        {
            self.on(lane, site.caller.origin.operation, || {
                *copy = None;
                holds
                    .iter_mut()
                    .filter_map(Option::take)
                    .try_for_each(|hold| hold.release(lane, self.tracks.len() > 1))
            })?;
        }
        for &Track {
            lane,
            first,
            sequence,
            ..
        } in self.tracks.iter().filter(|track| !track.capturing)
        {
            self.on(lane, first, || lane.mark_call(sequence))?;
        }
        Ok(())
    }
}
