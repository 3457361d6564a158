//! Linux's dynamic loader.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::panic::{UnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// An open shared library. Dropping it closes it.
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

    /// The loaded library that holds `address`.
    #[cfg(nccl_link = "dynamic")]
    pub fn containing(address: *const c_void) -> Result<Self, String> {
        let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` accepts any address. Where it succeeds it has filled `info`, whose name
        // is a C string that lives as long as the library, which the program is linked to.
        let name = unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(info.assume_init().dli_fname))
        };
        let object = name
            .and_then(|name| Self::already_loaded(Path::new(OsStr::from_bytes(name.to_bytes()))));
        let mut object = object.ok_or("the system's loader cannot name the linked library")?;
        // Under cargo it is reached through a link in the build folder.
        object.path = object.path.canonicalize().unwrap_or(object.path);
        Ok(object)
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

/// Runs `task` in a child process and returns its text.
///
/// Closing a library does not always unload it, and one that stayed would answer to NCCL's soname
/// from then on.
pub fn isolated(task: impl FnOnce() -> String + UnwindSafe) -> Result<String, String> {
    const LIMIT_SECONDS: u32 = 30;

    let (mut reader, mut writer) = std::io::pipe().map_err(|error| error.to_string())?;
    // SAFETY: the child only uses the loader and the allocator, which the C library keeps working
    // across a fork, and leaves by `_exit` below. A lock held by a vanished thread would stall it
    // until the alarm.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(format!(
            "cannot start a process: {}",
            std::io::Error::last_os_error()
        ));
    }
    if child == 0 {
        // SAFETY: these calls take no pointers and affect only the child.
        unsafe {
            libc::signal(libc::SIGALRM, libc::SIG_DFL);
            libc::alarm(LIMIT_SECONDS);
        }
        // An empty answer tells the parent of a failure.
        let _ = catch_unwind(task).map(|answer| writer.write_all(answer.as_bytes()));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }
    drop(writer);
    let mut answer = String::new();
    let read = reader.read_to_string(&mut answer);
    // SAFETY: `child` is our child, and the status may be null.
    unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) };
    match read {
        Ok(1..) => Ok(answer),
        _ => Err(format!(
            "loading it crashes, or takes more than {LIMIT_SECONDS} s"
        )),
    }
}
