//! Raw bindings to NVIDIA's NCCL: every host function, type and constant of `nccl.h` 2.32.7,
//! and the functions that give a window's peer addresses, usable with any NCCL from 2.12.10 on. The `nccl` crate is the safe API over them.
//!
//! Functions are called through the table [`Api`], in which those that came after 2.12.10 are
//! optional. The table is the same whether NCCL is loaded at run time, which is the default, or
//! linked.
//!
//! ```
//! # nccl_emulator::install(1).unwrap();
//! use nccl_sys::{ncclResult_t, ncclUniqueId};
//!
//! let nccl = nccl_sys::load()?;
//! println!("NCCL {} from {}", nccl.version(), nccl.path().display());
//!
//! let mut id = ncclUniqueId { internal: [0; 128] };
//! // SAFETY: `id` is a valid place for an id.
//! let status = unsafe { (nccl.api().ncclGetUniqueId)(&mut id) };
//! assert_eq!(status, ncclResult_t::ncclSuccess);
//!
//! if nccl.api().ncclCommSplit.is_none() {
//!     println!("splitting needs NCCL {}", nccl_sys::since("ncclCommSplit").unwrap());
//! }
//! # Ok::<(), nccl_sys::LoadError>(())
//! ```
//!
//! A default build needs no CUDA toolkit, NCCL or libclang. The features `prebuilt`, `dynamic`,
//! `static`, `vendored` and `bindgen`, and the variables that steer the search, are described in the
//! repository's `docs/installing.md`.
//!
//! # What is assumed
//! Loading a library runs its code. [`load`] and [`survey`] trust that a file which is installed or
//! named as NCCL is NCCL.
//!
//! A truncated library, as a broken copy leaves, is refused before it is mapped. With the feature `dynamic` the
//! system maps it before the program starts, so there it is a SIGBUS.

#[macro_use]
mod table;

mod initializers;
mod load;

#[allow(
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]
mod bindings {
    include!("bindings.rs");
}

/// Bindings generated from the `nccl.h` that the build found, by the `bindgen` feature.
///
/// They reach what a newer or patched NCCL adds. The crate's root stays as it is, so turning the
/// feature on breaks no other dependent.
#[cfg(nccl_header)]
#[allow(
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]
pub mod header {
    include!(concat!(env!("OUT_DIR"), "/header.rs"));

    /// This header's functions in `library`, or `None` if it lacks one of those of 2.12.10.
    pub fn api(library: &'static crate::Library) -> Option<Api> {
        // SAFETY: the addresses are those of NCCL's symbols, and it is never unloaded.
        unsafe { Api::resolve(|name| library.address(name)) }.ok()
    }
}

pub use bindings::*;
pub use initializers::*;
pub use load::{Finding, Library, LoadError, Survey, load, survey};
pub use nccl_search::{ParseVersionError, Version};
pub use table::{Function, since};
