//! The system's dynamic loader.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// An open shared library. Dropping it closes it.
#[derive(Debug)]
pub struct Object {
    library: Library,
    pub path: PathBuf,
}

impl Object {
    /// Loads a file, or a bare name by the loader's own search. The error is the loader's reason.
    pub fn open(name: &Path) -> Result<Self, String> {
        Self::dlopen(name, RTLD_NOW | RTLD_LOCAL)
    }

    /// The library of this name or soname, if the process has it already.
    pub fn already_loaded(name: &Path) -> Option<Self> {
        Self::dlopen(name, RTLD_NOW | RTLD_LOCAL | libc::RTLD_NOLOAD).ok()
    }

    fn dlopen(name: &Path, flags: i32) -> Result<Self, String> {
        // SAFETY: this runs the initializers of a file that is installed or named as NCCL, which
        // the crate docs assume it to be.
        let handle = unsafe { Library::open(Some(name), flags) }
            .map_err(|error| error.source().unwrap_or(&error).to_string())?
            .into_raw();

        // `dladdr` would not do: an indirect function may resolve into another object.
        #[repr(C)]
        struct LinkMap {
            address: usize,
            name: *const c_char,
        }
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the handle is open, and this request stores one pointer to the loader's record
        // of it, which starts with those two fields and lives until it is closed.
        let path = unsafe {
            match libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) {
                0 => OsStr::from_bytes(CStr::from_ptr((*map).name).to_bytes()).into(),
                _ => name.to_owned(),
            }
        };
        // SAFETY: the handle came from `into_raw` above and has no other owner.
        let library = unsafe { Library::from_raw(handle) };
        Ok(Self { library, path })
    }

    /// The address of a symbol, or null.
    pub fn address(&self, name: &str) -> *const c_void {
        // SAFETY: any symbol's address is a valid raw pointer, and it is not read here.
        unsafe { self.library.get::<*const c_void>(name) }
            .map_or(std::ptr::null(), |symbol| *symbol)
    }
}
