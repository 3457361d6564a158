//! The system loaded NCCL with the program. Looking its functions up by name, rather than linking
//! each, lets one binary run with an older or newer NCCL than it was built against.

use std::ffi::{c_int, c_void};

pub use super::os::Object;
use super::{Finding, Library, LoadError};
use crate::ncclResult_t;

unsafe extern "C" {
    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
}

pub fn load() -> Result<Library, LoadError> {
    Object::containing(ncclGetVersion as *const c_void)
        .and_then(Library::new)
        .map_err(LoadError::linked)
}

pub fn survey() -> Vec<Finding> {
    vec![Finding::linked("linked dynamically")]
}
