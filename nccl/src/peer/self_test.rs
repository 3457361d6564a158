//! Testing the peer kernels against NCCL. On some machines copies work while a kernel's stores to
//! another GPU are lost.

use std::time::Duration;

use super::feature::Peer;
use super::norm::AllReduceAddRmsNorm;
use super::trial::Collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::feature::Features;
use crate::ffi::cuda::Span;
use crate::ffi::memory::{download, upload};
use crate::host::exchange::Exchange;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::scratch::stream_memory::Temporary;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, Direct, Nccl, OneShot, Pipelined, TwoShot};
use crate::types::raw_buffer::RawBuffer;

/// Odd, so that rows are unaligned and end within a vector.
const ROW_LEN: usize = 1027;
const COUNT: usize = 5 * ROW_LEN;

/// Room for a case's `x`, for its residual, and for its weight.
const BUFFER_BYTES: usize = (COUNT * size_of::<f32>()).next_multiple_of(256);
const CASE_BYTES: usize = 3 * BUFFER_BYTES;

/// How long the kernels may take, unless the deadline is shorter.
const PATIENCE: Duration = Duration::from_secs(5);

/// With no collective, the all-reduce with a norm.
const CASES: [(Option<Collective>, DataType); 10] = [
    (Some(AllReduce), DataType::F32),
    (Some(AllReduce), DataType::F16),
    (Some(AllReduce), DataType::Bf16),
    (None, DataType::F32),
    (None, DataType::F16),
    (None, DataType::Bf16),
    (Some(ReduceScatter), DataType::F32),
    (Some(ReduceScatter), DataType::F16),
    (Some(ReduceScatter), DataType::Bf16),
    (Some(AllGather), DataType::Bf16),
];

/// The first gives the results that the others must.
const PATHS: [AllReducePath; 5] = [Nccl, OneShot, TwoShot, Pipelined, Direct];

/// Whole numbers from 1 to 15, whose sums are exact in any order.
fn input(case: usize, rank: usize) -> Vec<u8> {
    let (data_type, mut bytes) = (CASES[case].1, Vec::with_capacity(CASE_BYTES));
    for index in 0..CASE_BYTES / data_type.size() {
        let bits = (((index * 7 + index / 15 + rank * 4 + case) % 15 + 1) as f32).to_bits();
        match data_type {
            DataType::F32 => bytes.extend(bits.to_ne_bytes()),
            DataType::Bf16 => bytes.extend(((bits >> 16) as u16).to_ne_bytes()),
            // The exponent's bias is 112 less.
            _ => bytes.extend((((bits >> 13) - (112 << 10)) as u16).to_ne_bytes()),
        }
    }
    bytes
}

/// Runs every case on one path, in memory of their own from `address` on.
///
/// # Safety
/// The trial's stream may use that memory.
unsafe fn launch(
    trial: &Exchange<'_>,
    collectives: &[Collective],
    path: AllReducePath,
    address: u64,
) -> Result<()> {
    let ranks = trial.target.state.size;
    for (case, (collective, data_type)) in CASES.into_iter().enumerate() {
        let buffer = |index: usize, len| {
            let offset = case * CASE_BYTES + index * BUFFER_BYTES;
            // SAFETY: the buffer lies in the memory, apart from the others.
            unsafe { RawBuffer::new(address + offset as u64, len, data_type) }
        };
        if let Some(collective) = collective {
            if !collectives.contains(&collective) {
                continue;
            }
            let path = if collective.capacity(path, ranks) > 0 {
                path
            } else {
                OneShot
            };
            collective.run(
                trial,
                path,
                &mut buffer(0, ((COUNT / ranks - 1) | 1) * ranks),
            )?;
        } else {
            let (mut x, mut residual, weight) =
                (buffer(0, COUNT), buffer(1, COUNT), buffer(2, ROW_LEN));
            let mut operation = AllReduceAddRmsNorm::new(&mut x, &mut residual, &weight, 1e-5);
            operation.path = Some(path);
            trial.run(operation)?;
        }
        // NCCL may connect for the next case, which on a shared GPU waits for this one's kernels.
        if path == Nccl {
            trial.synchronize()?;
        }
    }
    Ok(())
}

/// Says what is wrong on this rank, if anything. Collective.
pub(super) fn run(
    trial: &Exchange<'_>,
    collectives: &[Collective],
    window: Span,
) -> Result<Option<String>> {
    let (state, stream, failed) = (&trial.target.state, trial.target.stream(), trial.failed());
    let input = Vec::from_iter((0..CASES.len()).map(|case| input(case, state.rank))).concat();
    assert!(input.len() <= window.bytes);
    let memory = Temporary::new(PATHS.len() * input.len(), stream).map_err(failed)?;
    let addresses: [u64; PATHS.len()] = std::array::from_fn(|index| match PATHS[index] {
        Direct => window.address,
        _ => memory.address() + (index * input.len()) as u64,
    });
    // SAFETY: each path has room for the input, which lasts until this stream has passed.
    unsafe {
        for address in addresses {
            upload(address, &input, stream).map_err(failed)?;
        }
        launch(trial, collectives, Nccl, addresses[0])?;
        // NCCL has connected and every rank is here, so only the kernels count against the limit.
        for (path, address) in PATHS.into_iter().zip(addresses).skip(1) {
            launch(trial, collectives, path, address)?;
        }
    }
    let limit = (state.timeout()).map_or(PATIENCE, |timeout| PATIENCE.min(timeout / 2));
    let (deadline, backoff) = (Deadline::after(Some(limit)), Backoff::spinning());
    while !stream.is_idle().map_err(failed)? {
        state.require_alive(trial.origin().operation)?;
        if deadline.has_passed() {
            Features::get::<Peer>(state).abort();
            trial.synchronize()?;
            return Ok(Some(format!(
                "the peers' stores did not arrive within {limit:?}"
            )));
        }
        backoff.pause();
    }
    // SAFETY: as above.
    let output = |address| unsafe { download(address, input.len(), stream) }.map_err(failed);
    let expected = output(addresses[0])?;
    for (path, address) in PATHS.into_iter().zip(addresses).skip(1) {
        if output(address)? != expected {
            return Ok(Some(format!(
                "the {path} kernel's results differed from NCCL's"
            )));
        }
    }
    Ok(None)
}
