//! Timing the peer kernels against NCCL, to find the sizes at which each is the fastest.

use std::time::{Duration, Instant};

use super::all_reduce::capacity;
use super::feature::Peer;
use crate::feature::Features;
use crate::ffi::cuda::{Event, Span};
use crate::ffi::memory::zero;
use crate::host::exchange::Exchange;
use crate::operations::AllReduce;
use crate::scratch::stream_memory::Temporary;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, Nccl, OneShot, TwoShot};
use crate::types::raw_buffer::RawBuffer;
use crate::types::reduction::ReduceOp;

const SIZES_KIB: [usize; 9] = [8, 32, 64, 128, 256, 512, 1024, 2048, 4096];
const PATHS: [AllReducePath; 3] = [OneShot, TwoShot, Nccl];
const CALLS: usize = 6;
const REPEATS: usize = 3;

/// Long enough for the host to queue the calls, which then run as they would in a graph.
const HEAD_START: Duration = Duration::from_micros(400);

/// Sizes that have not been timed by then are left to NCCL.
const BUDGET: Duration = Duration::from_millis(200);

/// The time of each of [`PATHS`] on one size, unless it cannot hold so much.
type Times = [Option<Duration>; 3];

/// The bytes up to which one-shot beats two-shot, and up to which the better of them beats NCCL.
/// Collective, and the same on all ranks.
pub(super) fn crossovers(trial: &mut Exchange<'_>) -> Result<(usize, usize)> {
    let (stream, failed) = (trial.target.stream(), trial.failed());
    let most = capacity(TwoShot, trial.target.state.size);
    let memory = Temporary::new(most, stream).map_err(failed)?;
    let address = memory.address();
    // SAFETY: that is all of the memory, which is freed behind this stream.
    unsafe {
        zero(
            Span {
                address,
                bytes: most,
            },
            stream,
        )
    }
    .map_err(failed)?;

    let (mut crossovers, mut spent) = (Crossovers::default(), Duration::ZERO);
    for bytes in SIZES_KIB.map(|kib| most.min(kib << 10)) {
        // SAFETY: the buffer lies in the memory, and is used only on this stream.
        let mut buffer = unsafe { RawBuffer::new(address, bytes / 2, DataType::Bf16) };
        // NCCL may have to connect for this size.
        all_reduce(trial, Nccl, &mut buffer)?;
        trial.synchronize()?;
        let started = Instant::now();
        let own = time_paths(trial, &mut buffer, bytes)?;
        let all = trial.gather(&(own, started.elapsed()))?;
        let slowest = [0, 1, 2].map(|path| all.iter().filter_map(|(times, _)| times[path]).max());
        log::debug!("{CALLS} all-reduces of {bytes} bytes: {PATHS:?} took {slowest:?}");
        spent += all[0].1;
        if !crossovers.add(bytes, slowest) || spent > BUDGET {
            break;
        }
    }
    Ok((crossovers.one_shot, crossovers.faster))
}

#[derive(Default)]
struct Crossovers {
    one_shot: usize,
    faster: usize,
}

impl Crossovers {
    /// Takes the times of the next larger size, and returns whether to go on.
    fn add(&mut self, bytes: usize, [one_shot, two_shot, nccl]: Times) -> bool {
        // In a smaller two-shot some ranks own nothing, and so could not tell who is missing.
        if one_shot.is_some() && (one_shot <= two_shot || self.one_shot == 0) {
            self.one_shot = bytes;
        }
        let is_faster = one_shot.into_iter().chain(two_shot).min() < nccl;
        if is_faster {
            self.faster = bytes;
        }
        is_faster
    }
}

fn all_reduce(trial: &Exchange<'_>, path: AllReducePath, buffer: &mut RawBuffer) -> Result<()> {
    let mut operation = AllReduce::in_place(buffer, ReduceOp::Sum);
    operation.path = Some(path);
    trial.run(operation)
}

fn time_paths(trial: &Exchange<'_>, buffer: &mut RawBuffer, bytes: usize) -> Result<Times> {
    let (state, stream, failed) = (&trial.target.state, trial.target.stream(), trial.failed());
    let peer = Features::get::<Peer>(state)
        .all_reduce
        .get()
        .expect("the kernels were tested");
    let (start, end) = (
        Event::timed().map_err(failed)?,
        Event::timed().map_err(failed)?,
    );
    let mut best = Times::default();
    for _ in 0..REPEATS {
        for (path, best) in PATHS.into_iter().zip(&mut best) {
            if path == OneShot && bytes > capacity(path, state.size) {
                continue;
            }
            peer.delay(HEAD_START, stream).map_err(failed)?;
            // The first call only brings the ranks into step.
            all_reduce(trial, path, buffer)?;
            start.get().record(stream).map_err(failed)?;
            (0..CALLS).try_for_each(|_| all_reduce(trial, path, buffer))?;
            end.get().record(stream).map_err(failed)?;
            trial.synchronize()?;
            let time = end.get().nanoseconds_since(start.get()).map_err(failed)?;
            let time = Duration::from_nanos(time.unsigned_abs());
            *best = Some(best.map_or(time, |best| best.min(time)));
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sizes count from 1, and a time of 0 stands for none.
    fn crossovers(times: &[[u64; 3]]) -> (usize, usize) {
        let mut found = Crossovers::default();
        let duration = |time| (time > 0).then(|| Duration::from_micros(time));
        let _ = (1..)
            .zip(times)
            .all(|(size, times)| found.add(size, times.map(duration)));
        (found.one_shot, found.faster)
    }

    #[test]
    fn each_kernel_keeps_the_sizes_that_it_wins() {
        assert_eq!(
            crossovers(&[[2, 3, 7], [3, 4, 7], [6, 5, 8], [0, 9, 10], [0, 20, 15]]),
            (2, 4)
        );
        // Noise at one size does not end one-shot's range.
        assert_eq!(crossovers(&[[2, 3, 7], [4, 3, 7], [4, 5, 8]]), (3, 3));
        assert_eq!(crossovers(&[[4, 3, 7], [5, 3, 7]]), (1, 2));
        // Nothing after NCCL's first win counts.
        assert_eq!(crossovers(&[[8, 9, 7], [1, 1, 7]]).1, 0);
    }
}
