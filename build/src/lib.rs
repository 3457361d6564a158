//! Finds CUDA and NCCL, or builds NCCL, for `nccl-sys`.
//!
//! This crate is a part of `nccl-sys`, which pins its exact version. It has no stable API.
//! `nccl-sys` calls [`script::main`] when it is built. Every function takes the machine as an
//! [`Env`], so tests can make one up.

#![forbid(unsafe_code)]

#[cfg(feature = "bindgen")]
pub mod bindings;
#[cfg(any(feature = "prebuilt", feature = "vendored"))]
mod cache;
mod history;
pub mod installation;
mod link;
#[cfg(feature = "prebuilt")]
pub mod prebuilt;
pub mod script;
#[cfg(feature = "vendored")]
pub mod vendored;

use std::path::Path;

pub use nccl_search::{Env, Result, Target, Version, cuda, places};

/// Puts the path into an I/O error.
fn at(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |error| format!("{}: {error}", path.display())
}
