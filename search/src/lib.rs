//! The places where `nccl-sys` looks for NCCL and CUDA, both when it is built and when it runs, and
//! what is known of an NCCL without calling it.
//!
//! This crate is a part of `nccl-sys` and `nccl`, which pin its exact version. It has no stable API.
//! It is apart from `nccl-build` so that programs get none of that crate's dependencies.

#![forbid(unsafe_code)]

pub mod binary;
pub mod cuda;
mod env;
pub mod loader;
pub mod places;
pub mod settings;
mod version;

pub use env::{Env, Target, defined, newest_first, numbers};
pub use version::{ParseVersionError, Version};

/// An error is a message for the user, naming the cause and the fix.
pub type Result<T> = std::result::Result<T, String>;

/// Lays out places and what each held, one to a line.
pub fn report(rows: &[(String, String)]) -> String {
    let width = rows.iter().map(|(place, _)| place.len()).max().unwrap_or(0);
    rows.iter()
        .map(|(place, outcome)| format!("  {place:width$}  {outcome}\n"))
        .collect()
}
