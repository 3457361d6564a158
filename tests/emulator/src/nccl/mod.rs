//! NCCL.

#![allow(non_snake_case)]

pub mod algorithms;
pub mod calls;
pub mod cancel;
pub mod comm;
pub mod config;
pub mod create;
pub mod exit;
pub mod group;
pub mod hardware;
pub mod inbox;
pub mod launch;
pub mod lifecycle;
pub mod memory_rules;
pub mod network;
pub mod one_sided;
pub mod operation;
pub mod peer_memory;
pub mod piece;
pub mod placement;
pub mod reduce;
pub mod registration;
pub mod rendezvous;
pub mod status;
pub mod window_kernels;

use crate::settings::SETTINGS;
use status::{Status, refuse};

pub type Result<T = ()> = std::result::Result<T, Status>;

/// Runs the body of the entry point `function`, unless a failure is injected into it.
fn call(function: &str, body: impl FnOnce() -> Result) -> Status {
    let result = crate::boundary::inside(|| injected(function).and_then(|()| body()));
    result.err().unwrap_or(Status::SUCCESS)
}

/// The same for an entry point that joins the open group, or else is a group of one.
fn grouped_call(function: &str, body: impl FnOnce() -> Result) -> Status {
    let result =
        crate::boundary::inside(|| group::around(|| injected(function).and_then(|()| body())));
    result.err().unwrap_or(Status::SUCCESS)
}

fn injected(function: &str) -> Result {
    if crate::boundary::is_forked() {
        crate::boundary::violation!("{function} ran in a forked child, on its parent's sockets");
    }
    if let Some(code) = crate::hooks::planned_status(function) {
        return refuse(Status(code), &format!("a test made {function} fail"));
    }
    match SETTINGS.injected_status(function) {
        Some(code) => refuse(
            Status(code),
            &format!("NCCL_EMULATOR_FAIL made {function} fail"),
        ),
        None => Ok(()),
    }
}

fn require(holds: bool, complaint: &str) -> Result {
    if holds {
        Ok(())
    } else {
        refuse(Status::INVALID_ARGUMENT, complaint)
    }
}

/// The device that the CUDA runtime would pick on this thread.
fn current_device() -> Result<i32> {
    if crate::devices::count() == 0 {
        return refuse(Status::CUDA_ERROR, "the driver sees no device");
    }
    Ok(crate::cuda::context::current().map_or(0, |context| context.device))
}

/// The same in every process, which std's hashers do not promise.
fn hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_le_bytes)
        .collect()
}
