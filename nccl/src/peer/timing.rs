//! Timing the peer kernels against NCCL, to find the sizes at which each is the fastest.

use std::time::{Duration, Instant};

use super::feature::Peer;
use super::trial::Collective;
use crate::feature::Features;
use crate::ffi::cuda::{Event, Span};
use crate::ffi::memory::fill;
use crate::host::exchange::Exchange;
use crate::scratch::stream_memory::Temporary;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, Direct, Nccl, OneShot, Pipelined, TwoShot};
use crate::types::paths::VECTOR_BYTES;
use crate::types::raw_buffer::RawBuffer;

const MOST_BYTES: usize = 8 << 20;
const PATHS: [AllReducePath; 5] = [OneShot, TwoShot, Pipelined, Direct, Nccl];
const CALLS: usize = 6;
const REPEATS: usize = 3;

/// Long enough for the host to queue the calls, which then run as they would in a graph.
const HEAD_START: Duration = Duration::from_micros(400);

/// The sizes to time, in KiB, and the time after which the rest are left to NCCL.
fn schedule(collective: Collective) -> (&'static [usize], Duration) {
    let (sizes, milliseconds): (&[usize], _) = match collective {
        Collective::AllReduce => (&[8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192], 200),
        _ => (&[8, 256, 1024, 2048, 4096, 8192], 75),
    };
    (sizes, Duration::from_millis(milliseconds))
}

/// The time of each of [`PATHS`] on one size, unless it was left out.
type Times = [Option<Duration>; PATHS.len()];

/// The bytes up to which each holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Crossovers {
    /// One-shot beats two-shot.
    pub one_shot: usize,
    /// The better of those two beats the pipeline.
    pub packets: usize,
    /// It beats the direct kernel.
    pub packets_in_windows: usize,
    /// The best of the first three beats NCCL.
    pub faster: usize,
    /// Whether the direct kernel beat NCCL, on plain memory, at the largest size that had both.
    pub is_direct_faster: bool,
}

impl Crossovers {
    /// Takes the times of the next larger size, and returns whether to go on.
    fn add(&mut self, bytes: usize, [one_shot, two_shot, pipelined, direct, nccl]: Times) -> bool {
        let beats = |one: Option<Duration>, other: Option<Duration>| {
            one.is_some_and(|one| other.is_none_or(|other| one <= other))
        };
        // In a smaller two-shot some ranks own nothing, and so could not tell who is missing.
        if beats(one_shot, two_shot) || self.one_shot == 0 {
            self.one_shot = bytes;
        }
        let packets = one_shot.into_iter().chain(two_shot).min();
        if beats(packets, pipelined) {
            self.packets = bytes;
        }
        if direct.is_some() {
            self.is_direct_faster = direct < nccl;
            if beats(packets, direct) {
                self.packets_in_windows = bytes;
            }
        }
        let is_faster = packets.into_iter().chain(pipelined).min() < nccl;
        if is_faster {
            self.faster = bytes;
        }
        is_faster
    }
}

/// Collective, and the same on all ranks.
pub(super) fn crossovers(
    trial: &mut Exchange<'_>,
    collective: Collective,
    window: Span,
) -> Result<Crossovers> {
    let (stream, failed, ranks) = (
        trial.target.stream(),
        trial.failed(),
        trial.target.state.size,
    );
    let memory = Temporary::new(MOST_BYTES, stream).map_err(failed)?;
    let plain = Span {
        address: memory.address(),
        bytes: MOST_BYTES,
    };
    // SAFETY: that is all of the memory, which is freed behind this stream.
    unsafe { fill(plain, 0, stream) }.map_err(failed)?;

    let (mut crossovers, mut spent, (sizes, budget)) =
        (Crossovers::default(), Duration::ZERO, schedule(collective));
    for bytes in sizes.iter().map(|kib| kib << 10) {
        let len = (bytes - bytes % (ranks * VECTOR_BYTES)) / DataType::Bf16.size();
        let call = |trial: &Exchange<'_>, path| {
            let memory = if path == Direct { window } else { plain };
            // SAFETY: the buffer lies in the memory, and is used only on this stream.
            collective.run(trial, path, &mut unsafe {
                RawBuffer::new(memory.address, len, DataType::Bf16)
            })
        };
        let fits = |path| {
            bytes <= collective.capacity(path, ranks) && (path != Direct || bytes <= window.bytes)
        };
        // NCCL may have to connect for this size.
        call(trial, Nccl)?;
        trial.synchronize()?;
        let started = Instant::now();
        let own = time_paths(trial, fits, |path| call(trial, path))?;
        let all = trial.gather(&(own, started.elapsed()))?;
        let slowest =
            std::array::from_fn(|path| all.iter().filter_map(|(times, _)| times[path]).max());
        log::debug!("{CALLS} of {collective:?} on {bytes} bytes: {PATHS:?} took {slowest:?}");
        spent += all[0].1;
        if !crossovers.add(bytes, slowest) || spent > budget {
            break;
        }
    }
    Ok(crossovers)
}

fn time_paths(
    trial: &Exchange<'_>,
    fits: impl Fn(AllReducePath) -> bool,
    call: impl Fn(AllReducePath) -> Result<()>,
) -> Result<Times> {
    let (stream, failed) = (trial.target.stream(), trial.failed());
    let launcher = Features::get::<Peer>(&trial.target.state).launcher();
    let (start, end) = (
        Event::timed().map_err(failed)?,
        Event::timed().map_err(failed)?,
    );
    let mut best = Times::default();
    for _ in 0..REPEATS {
        for (path, best) in PATHS
            .into_iter()
            .zip(&mut best)
            .filter(|(path, _)| fits(*path))
        {
            launcher.delay(HEAD_START, stream).map_err(failed)?;
            // The first call only brings the ranks into step.
            call(path)?;
            start.get().record(stream).map_err(failed)?;
            (0..CALLS).try_for_each(|_| call(path))?;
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
    fn all_crossovers(times: impl IntoIterator<Item = [u64; 5]>) -> Crossovers {
        let mut found = Crossovers::default();
        let duration = |time| (time > 0).then(|| Duration::from_micros(time));
        let _ = (1..)
            .zip(times)
            .all(|(size, times)| found.add(size, times.map(duration)));
        found
    }

    fn crossovers(times: &[[u64; 3]]) -> (usize, usize) {
        let found = all_crossovers(
            times
                .iter()
                .map(|&[one, two, nccl]| [one, two, 99, 0, nccl]),
        );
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

    #[test]
    fn the_kernels_with_flags_take_over_from_the_packets() {
        let times = [
            [2, 3, 6, 4, 7],
            [6, 5, 6, 4, 8],
            [0, 20, 9, 0, 15],
            [0, 0, 20, 0, 30],
            [0, 0, 50, 0, 45],
        ];
        let expected = Crossovers {
            one_shot: 1,
            packets: 2,
            packets_in_windows: 1,
            faster: 4,
            is_direct_faster: true,
        };
        assert_eq!(all_crossovers(times), expected);
    }
}
