//! The CUDA driver.

#![allow(non_snake_case)]

pub mod capture;
pub mod context;
pub mod device;
pub mod event;
pub mod graph;
pub mod heap;
pub mod kernel;
pub mod mapping;
pub mod marks;
pub mod memory;
pub mod module;
pub mod order;
pub mod pool;
pub mod races;
pub mod status;
pub mod stream;
pub mod work;

use std::sync::atomic::{AtomicBool, Ordering};

use status::Status;

pub type Result<T = ()> = std::result::Result<T, Status>;

static INITIALIZED: AtomicBool = AtomicBool::new(false);

/// Runs the body of an entry point that needs `cuInit` first.
fn call(body: impl FnOnce() -> Result) -> Status {
    if !INITIALIZED.load(Ordering::Relaxed) || crate::boundary::is_forked() {
        return Status::NOT_INITIALIZED;
    }
    crate::boundary::inside(body)
        .err()
        .unwrap_or(Status::SUCCESS)
}

/// Fails if a test has planned that for this call of `function`.
fn injected(function: &str) -> Result {
    crate::hooks::planned_status(function).map_or(Ok(()), |code| Err(Status(code)))
}

/// Like `call`, for an entry point that only answers a question.
fn answer<T: Copy>(out: crate::boundary::Ptr<T>, body: impl FnOnce() -> Result<T>) -> Status {
    call(|| body().map(|value| out.set(value)))
}
