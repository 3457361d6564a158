//! Plain values: errors, element types, operators, ids and buffers. Nothing here communicates.

pub(crate) mod agreement;
pub(crate) mod buffer;
pub(crate) mod differences;
pub(crate) mod digest;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod launch_error;
pub(crate) mod paths;
pub(crate) mod rank_names;
pub(crate) mod ranks;
pub(crate) mod raw_buffer;
pub(crate) mod reduction;
pub(crate) mod unique_id;
