//! What one call costs the host. With one rank and in place NCCL launches nothing,
//! so only the overhead is timed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, result};
use nccl::{Comm, CommBuilder, ReduceOp, UniqueId};

use crate::baseline::{Baseline, Span};
use crate::timing::{HEADER, Metric, Row, measure, resident_kib};
use crate::{Result, untracked_stream};

const ROUNDS: usize = 501;

/// Enough that every round pays for recycling the calls' events, which a median would otherwise hide.
const CALLS: usize = 512;

struct Caller {
    comm: Comm,
    buffer: CudaSlice<f32>,
}

impl Caller {
    fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Self::with(Comm::builder(), stream)
    }

    fn with(builder: CommBuilder, stream: &Arc<CudaStream>) -> Result<Self> {
        let comm = builder.init(Arc::clone(stream), &UniqueId::new()?, 0, 1)?;
        Ok(Self {
            comm,
            buffer: stream.alloc_zeros(1024)?,
        })
    }

    fn call(&mut self, times: usize) -> Result {
        for _ in 0..times {
            self.comm
                .all_reduce_in_place(&mut self.buffer, ReduceOp::Sum)?;
        }
        Ok(())
    }
}

pub fn run() -> Result {
    assert_one_nccl()?;
    let (untracked, tracked) = (untracked_stream(0)?, CudaContext::new(0)?.new_stream()?);
    assert!(tracked.context().is_managing_stream_synchronization());
    let (mut ours, mut ours_tracked) = (Caller::new(&untracked)?, Caller::new(&tracked)?);

    let for_c = Caller::new(&untracked)?;
    // SAFETY: only C uses this buffer, and each measurement ends with a wait.
    let (c, span) = (Baseline::new(&for_c.comm)?, unsafe {
        Span::of(&for_c.buffer.as_view())
    });
    let explain = |error| format!("cudarc::nccl: {error:?}");
    let id = cudarc::nccl::Id::new().map_err(explain)?;
    let theirs = cudarc::nccl::Comm::from_rank(Arc::clone(&tracked), 0, 1, id).map_err(explain)?;
    let mut their_buffer = tracked.alloc_zeros::<f32>(1024)?;

    let wait = || {
        Ok(untracked
            .synchronize()
            .and_then(|()| tracked.synchronize())?)
    };
    let c_watched = c.watched();
    let [c_on, c_tracked_on, c, on, cudarc, tracked_on] = measure(
        |rounds| rounds < ROUNDS,
        CALLS,
        wait,
        [
            &mut || c_watched.enqueue_all_reduce(span, span, CALLS),
            &mut || c_watched.enqueue_tracked(span, CALLS),
            &mut || c.enqueue_all_reduce(span, span, CALLS),
            &mut || ours.call(CALLS),
            &mut || {
                for _ in 0..CALLS {
                    theirs
                        .all_reduce_in_place(&mut their_buffer, &cudarc::nccl::ReduceOp::Sum)
                        .map_err(explain)?;
                }
                Ok(())
            },
            &mut || ours_tracked.call(CALLS),
        ],
    )?;
    println!("\nHost time for each call: one rank, in place\n\n{HEADER}");
    for (work, ours, (against, theirs), metric, in_c) in [
        (
            "all-reduce",
            &on,
            ("C", &c),
            Metric::Difference,
            Some(&c_on),
        ),
        (
            "tracked",
            &tracked_on,
            ("cudarc::nccl", &cudarc),
            Metric::TimeRatio,
            Some(&c_tracked_on),
        ),
    ] {
        println!(
            "{}",
            Row {
                work,
                ours,
                against,
                theirs,
                metric,
                in_c
            }
        );
    }

    let mut other = Caller::new(&untracked)?;
    let folder = tempfile::tempdir()?;
    let mut profiled = Caller::with(Comm::builder().profile(folder.path()), &untracked)?;
    // The pause lets the profile's thread keep up, so that no call goes untimed. It spins, since a
    // core that has slept is slower than in the other rows.
    let rest = || {
        wait()?;
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(2) {}
        Ok(())
    };
    let timed = || untracked.context().new_event(Some(CU_EVENT_DEFAULT));
    let events = (0..2 * CALLS).map(|_| timed());
    let events = events.collect::<std::result::Result<Vec<_>, _>>()?;
    let raw = Vec::from_iter(events.iter().map(CudaEvent::cu_event));
    let [profiled, plain, bare] = measure(
        |rounds| rounds < ROUNDS,
        CALLS,
        rest,
        [
            &mut || profiled.call(CALLS),
            &mut || ours.call(CALLS),
            &mut || {
                for pair in raw.chunks(2) {
                    // SAFETY: the events and the stream are alive, and of the current context.
                    let record =
                        |event| unsafe { result::event::record(event, untracked.cu_stream()) };
                    record(pair[0])?;
                    other.call(1)?;
                    record(pair[1])?;
                }
                Ok(())
            },
        ],
    )?;
    for (work, ours) in [
        ("with a profile", &profiled),
        ("between two timed events", &bare),
    ] {
        let row = Row {
            work,
            ours,
            against: "without",
            theirs: &plain,
            metric: Metric::Difference,
            in_c: None,
        };
        println!("{row}");
    }

    const TENTH: usize = 100_000;
    ours.call(TENTH)?;
    other.call(TENTH)?;
    let before = resident_kib()?;
    let [million, tenths] = measure(
        |rounds| rounds < 3,
        10 * TENTH,
        wait,
        [&mut || ours.call(10 * TENTH), &mut || {
            (0..10).try_for_each(|_| {
                other
                    .call(TENTH)
                    .and_then(|()| Ok(other.comm.synchronize()?))
            })
        }],
    )?;
    let million = Row {
        work: "a million calls",
        ours: &million,
        against: "100,000 at a time",
        theirs: &tenths,
        metric: Metric::TimeRatio,
        in_c: None,
    };
    println!("{million}");
    let growth = resident_kib()? - before;

    // The default stream is first, because it synchronizes with a per-thread stream once one is in use.
    against_own_stream(
        "default stream, tracked",
        &tracked,
        CudaContext::default_stream,
    )?;
    against_own_stream(
        "per-thread stream",
        &untracked,
        CudaContext::per_thread_stream,
    )?;
    against_own_stream(
        "per-thread stream, tracked",
        &tracked,
        CudaContext::per_thread_stream,
    )?;
    println!("\nThe million calls grew the process by {growth} KiB.");
    Ok(())
}

/// Times a call on one of CUDA's implicit streams against the same call on `own`. Both are in one
/// context, so cudarc tracks the buffers of both or of neither.
fn against_own_stream(
    work: &str,
    own: &Arc<CudaStream>,
    implicit: fn(&Arc<CudaContext>) -> Arc<CudaStream>,
) -> Result {
    let implicit = implicit(own.context());
    let mut on_implicit = Caller::new(&implicit)?;
    let mut on_own = Caller::new(own)?;
    let [ours, theirs] = &measure(
        |rounds| rounds < ROUNDS,
        CALLS,
        || Ok(implicit.synchronize().and_then(|()| own.synchronize())?),
        [&mut || on_implicit.call(CALLS), &mut || on_own.call(CALLS)],
    )?;
    let row = Row {
        work,
        ours,
        against: "a stream of one's own",
        theirs,
        metric: Metric::TimeRatio,
        in_c: None,
    };
    println!("{row}");
    Ok(())
}

fn assert_one_nccl() -> Result {
    let ours = nccl::sys::load()?.api().ncclAllReduce as usize;
    // SAFETY: only the symbol's address is read.
    let theirs = unsafe { *cudarc::nccl::sys::culib().get::<usize>("ncclAllReduce")? };
    if ours == theirs {
        Ok(())
    } else {
        Err("cudarc loaded another copy of NCCL".into())
    }
}
