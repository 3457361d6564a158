//! NCCL is part of the program.

use std::ffi::c_void;
use std::path::PathBuf;

use super::{Finding, Library, LoadError};

pub struct Object {
    pub path: PathBuf,
}

/// Receives the functions that the archive defines, so no other is ever referenced.
macro_rules! linked {
    ($($name:ident)*) => {
        // Only the addresses are taken; the table gives them their types.
        unsafe extern "C" {
            $(fn $name();)*
        }

        impl Object {
            pub fn address(&self, name: &str) -> *const c_void {
                match name {
                    $(stringify!($name) => $name as *const c_void,)*
                    _ => std::ptr::null(),
                }
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/symbols.rs"));

pub fn load() -> Result<Library, LoadError> {
    Library::new(Object {
        path: env!("NCCL_SYS_LIBRARY").into(),
    })
    .map_err(LoadError::linked)
}

pub fn survey() -> Vec<Finding> {
    vec![Finding::linked("linked statically")]
}
