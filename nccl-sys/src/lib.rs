//! Raw bindings to NVIDIA's NCCL.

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

pub use bindings::*;
pub use initializers::*;
pub use load::{Library, LoadError, load};
pub use nccl_build::{ParseVersionError, Version};
pub use table::{Function, since};
