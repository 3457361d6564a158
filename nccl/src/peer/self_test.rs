//! Testing the peer kernels against NCCL. On some machines copies work while a kernel's stores to
//! another GPU are lost.

use std::time::Duration;

use super::feature::Peer;
use super::norm::AllReduceAddRmsNorm;
use crate::feature::Features;
use crate::ffi::memory::{download, upload};
use crate::host::exchange::Exchange;
use crate::operations::AllReduce;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::scratch::stream_memory::Temporary;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, Nccl, OneShot, TwoShot};
use crate::types::raw_buffer::RawBuffer;
use crate::types::reduction::ReduceOp;

/// Odd, so that rows are unaligned and end within a vector.
const ROW_LEN: usize = 1027;
const COUNT: usize = 5 * ROW_LEN;

/// Room for a case's `x`, for its residual, and for its weight.
const BUFFER_BYTES: usize = (COUNT * size_of::<f32>()).next_multiple_of(256);
const CASE_BYTES: usize = 3 * BUFFER_BYTES;

/// How long the kernels may take, unless the deadline is shorter.
const PATIENCE: Duration = Duration::from_secs(5);

/// Each type, and whether with a norm.
const CASES: [(DataType, bool); 6] = [
    (DataType::F32, false),
    (DataType::F32, true),
    (DataType::F16, false),
    (DataType::F16, true),
    (DataType::Bf16, false),
    (DataType::Bf16, true),
];

/// Whole numbers from 1 to 15, whose sums are exact in any order.
fn input(case: usize, rank: usize) -> Vec<u8> {
    let (data_type, mut bytes) = (CASES[case].0, Vec::with_capacity(CASE_BYTES));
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
unsafe fn launch(trial: &Exchange<'_>, path: AllReducePath, address: u64) -> Result<()> {
    for (case, (data_type, has_norm)) in CASES.into_iter().enumerate() {
        let buffer = |index: usize, len| {
            let offset = case * CASE_BYTES + index * BUFFER_BYTES;
            // SAFETY: the buffer lies in the memory, apart from the others.
            unsafe { RawBuffer::new(address + offset as u64, len, data_type) }
        };
        let (mut x, mut residual, weight) =
            (buffer(0, COUNT), buffer(1, COUNT), buffer(2, ROW_LEN));
        if has_norm {
            let mut operation = AllReduceAddRmsNorm::new(&mut x, &mut residual, &weight, 1e-5);
            operation.path = Some(path);
            trial.run(operation)?;
        } else {
            let mut operation = AllReduce::in_place(&mut x, ReduceOp::Sum);
            operation.path = Some(path);
            trial.run(operation)?;
        }
    }
    Ok(())
}

/// Says what is wrong on this rank, if anything. Collective.
pub(super) fn run(trial: &Exchange<'_>) -> Result<Option<String>> {
    let (state, stream, failed) = (&trial.target.state, trial.target.stream(), trial.failed());
    let input = Vec::from_iter((0..CASES.len()).map(|case| input(case, state.rank))).concat();
    let memory = Temporary::new(3 * input.len(), stream).map_err(failed)?;
    let address_of = |path: usize| memory.address() + (path * input.len()) as u64;
    // SAFETY: the memory holds the input once for each path, and is freed behind this stream.
    unsafe {
        upload(memory.address(), &input.repeat(3), stream).map_err(failed)?;
        launch(trial, Nccl, address_of(0))?;
        // NCCL has connected and every rank is here, so only the kernels count against the limit.
        trial.synchronize()?;
        launch(trial, OneShot, address_of(1))?;
        launch(trial, TwoShot, address_of(2))?;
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
    let output = unsafe { download(memory.address(), 3 * input.len(), stream) }.map_err(failed)?;
    let (expected, ours) = output.split_at(input.len());
    let mut paths = [OneShot, TwoShot].into_iter().zip(ours.chunks(input.len()));
    let wrong = paths.find(|(_, output)| output != &expected);
    Ok(wrong.map(|(path, _)| format!("the {path} kernel's results differed from NCCL's")))
}
