//! The dynamic loader of systems other than Linux.

use std::error::Error;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library;

/// An open shared library. Dropping it closes it.
pub struct Object {
    library: Library,
    pub path: PathBuf,
}

impl Object {
    /// Loads a file, or a bare name by the loader's own search. The error is the loader's reason.
    pub fn open(name: &Path) -> Result<Self, String> {
        // SAFETY: this runs the initializers of a file that is installed or named as NCCL, which
        // the crate docs assume it to be.
        match unsafe { Library::new(name) } {
            Ok(library) => Ok(Self {
                library,
                path: name.to_owned(),
            }),
            Err(error) => Err(format!(
                "{}: {}",
                name.display(),
                error.source().unwrap_or(&error)
            )),
        }
    }

    /// The library of this name, if the process has it already.
    pub fn already_loaded(name: &Path) -> Option<Self> {
        #[cfg(windows)]
        let library = libloading::os::windows::Library::open_already_loaded(name)
            .ok()
            .map(Library::from);
        #[cfg(not(windows))]
        let library = None;
        library.map(|library| Self {
            library,
            path: name.to_owned(),
        })
    }

    /// The library that the program was linked to.
    #[cfg(nccl_link = "dynamic")]
    pub fn containing(address: *const c_void) -> Result<Self, String> {
        std::hint::black_box(address);
        Self::open(Path::new(
            Path::new(env!("NCCL_SYS_LIBRARY"))
                .file_name()
                .unwrap_or_default(),
        ))
    }

    /// The address of a symbol, or null.
    pub fn address(&self, name: &str) -> *const c_void {
        // SAFETY: a symbol's address is a valid raw pointer, and is not read here.
        let symbol = unsafe { self.library.get::<*const c_void>(name) };
        symbol.map_or(std::ptr::null(), |symbol| *symbol)
    }
}

/// Runs `task` here: on these systems, closing a library unloads it.
pub fn isolated(task: impl FnOnce() -> String) -> Result<String, String> {
    Ok(task())
}
