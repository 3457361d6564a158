//! Ranks as threads, which are timed together.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::CudaSlice;
use half::bf16;
use nccl::{Comm, CommBuffer, CommBuilder, MemoryKind, UniqueId};

use crate::baseline::Baseline;
use crate::timing::{self, HEADER, Metric, Row, Times};
use crate::{Result, untracked_stream};

const MIN_ROUNDS: usize = 61;

/// Quick work is the noisiest, so it gets more rounds.
const MIN_DURATION: Duration = Duration::from_secs(1);

pub struct Rank<'a> {
    pub comm: &'a Comm,
    pub c: Baseline<'a>,
    barrier: &'a Barrier,
    /// Rank 0's decision on another round.
    keep_going: &'a AtomicBool,
}

pub fn run(size: usize, work: fn(&Rank<'_>) -> Result) -> Result {
    run_with(Comm::builder(), size, work)
}

pub fn run_with(builder: CommBuilder, size: usize, work: fn(&Rank<'_>) -> Result) -> Result {
    let gpus = nccl::device_count()?;
    let streams = (0..size)
        .map(|rank| untracked_stream(rank % gpus))
        .collect::<Result<Vec<_>>>()?;
    let builder = builder.timeout(Duration::from_secs(20));
    let (comms, barrier) = (
        builder.init_many(&streams, &UniqueId::new()?, 0, size)?,
        &Barrier::new(size),
    );
    let keep_going = &AtomicBool::new(true);
    let placement = if size > gpus {
        format!("sharing {gpus} GPU(s)")
    } else {
        "on a GPU each".into()
    };
    println!("\n{size} ranks {placement}, until the work has finished\n\n{HEADER}");
    std::thread::scope(|scope| {
        for comm in &comms {
            scope.spawn(move || {
                if let Err(error) = Baseline::new(comm).and_then(|c| {
                    work(&Rank {
                        comm,
                        c,
                        barrier,
                        keep_going,
                    })
                }) {
                    // The others would wait for this rank for ever.
                    eprintln!("error: {error}");
                    std::process::exit(1);
                }
            });
        }
    });
    Ok(())
}

impl Rank<'_> {
    /// Ranks that share a GPU allocate, free and load only while no rank has a kernel waiting.
    pub fn barrier(&self) {
        self.barrier.wait();
    }

    pub fn ones(&self, bytes: usize) -> Result<CudaSlice<f32>> {
        Ok(self
            .comm
            .stream()
            .clone_htod(&vec![1.0; bytes / size_of::<f32>()])?)
    }

    pub fn measure<const N: usize>(
        &self,
        units: usize,
        variants: [&mut dyn FnMut() -> Result; N],
    ) -> Result<[Times; N]> {
        let between = || {
            self.comm.stream().synchronize()?;
            self.barrier();
            Ok(())
        };
        let start = Instant::now();
        let keep_going = |rounds| {
            if self.comm.rank() == 0 {
                let is_short = rounds < MIN_ROUNDS || start.elapsed() < MIN_DURATION;
                self.keep_going.store(is_short, Ordering::Relaxed);
            }
            self.barrier();
            self.keep_going.load(Ordering::Relaxed)
        };
        timing::measure(keep_going, units, between, variants)
    }

    /// Makes a call several times, and waits as a user would.
    pub fn repeat(&self, times: usize, mut call: impl FnMut() -> nccl::Result<()>) -> Result {
        (0..times).try_for_each(|_| call())?;
        Ok(self.comm.synchronize()?)
    }

    pub fn report_speed(&self, work: &str, ours: &Times, against: &str, theirs: &Times) {
        self.report(Row {
            work,
            ours,
            against,
            theirs,
            metric: Metric::Speedup,
            in_c: None,
        });
    }

    /// Numbers between -1 and 1, in memory of that kind. Collective.
    pub fn random(&self, comm: &Comm, len: usize, kind: MemoryKind) -> Result<CommBuffer<bf16>> {
        let values = (0..len).map(|index| noise(comm.rank(), index) as i16);
        let values = Vec::from_iter(values.map(|value| bf16::from_f32(f32::from(value) / 32768.0)));
        self.barrier();
        let mut buffer = comm.alloc(len, kind)?;
        comm.stream()
            .memcpy_htod(&values, &mut buffer.as_view_mut())?;
        comm.synchronize()?;
        self.barrier();
        Ok(buffer)
    }

    pub fn report(&self, row: Row<'_>) {
        if self.comm.rank() == 0 {
            println!("{row}");
        }
    }
}

pub fn noise(seed: usize, index: usize) -> usize {
    let mixed = ((seed << 32 | index) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as usize
}

pub fn size_name(bytes: usize) -> String {
    let step = (bytes.trailing_zeros() as usize / 10).min(2);
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB"][step])
}
