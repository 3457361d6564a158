//! Calling NCCL, and the calls that need no communicator.

use std::ffi::{CStr, c_int};

use nccl_sys::{Library, Version, ncclResult_t, ncclUniqueId};

use crate::types::error::{Error, Origin, Result};
use crate::types::unique_id::UniqueId;

/// Calls an NCCL function for a [`Caller`]. `?` before the name marks one that old versions lack.
macro_rules! call {
    ($caller:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let caller: $crate::ffi::nccl::Caller = $caller;
        caller.status(stringify!($function), (caller.library.api().$function)($($argument),*))
    }};
    ($caller:expr, ?$function:ident($($argument:expr),* $(,)?)) => {{
        let caller: $crate::ffi::nccl::Caller = $caller;
        match caller.library.api().$function {
            Some(function) => caller.status(stringify!($function), function($($argument),*)),
            None => Err(caller.lacks(stringify!($function))),
        }
    }};
}
pub(crate) use call;

/// How far a call that did not fail has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    /// A worker of a nonblocking communicator still has the job.
    InProgress,
}

/// The library, and whom to name in its errors.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub library: &'static Library,
    pub origin: Origin,
}

impl Caller {
    pub(crate) fn new(origin: Origin) -> Result<Self> {
        Ok(Self {
            library: nccl_sys::load()?,
            origin,
        })
    }

    #[inline]
    pub(crate) fn status(self, function: &'static str, code: ncclResult_t) -> Result<Status> {
        match code {
            ncclResult_t::ncclSuccess => Ok(Status::Done),
            ncclResult_t::ncclInProgress => Ok(Status::InProgress),
            _ => Err(self.failure(function, code)),
        }
    }

    pub(crate) fn unique_id(self) -> Result<UniqueId> {
        let mut raw = ncclUniqueId { internal: [0; 128] };
        // SAFETY: `raw` is a whole id to write to.
        unsafe { call!(self, ncclGetUniqueId(&mut raw)) }?;
        Ok(UniqueId::from_raw(raw))
    }

    /// Refuses before anything is changed if the loaded NCCL has no `function`.
    pub(crate) fn require(self, function: &'static str) -> Result<()> {
        if self.library.api().has(function) {
            Ok(())
        } else {
            Err(self.lacks(function))
        }
    }

    pub(crate) fn require_version(self, feature: &'static str, needs: Version) -> Result<()> {
        let loaded = self.library.version();
        if loaded >= needs {
            Ok(())
        } else {
            Err(Error::Unsupported {
                feature,
                needs,
                loaded,
            })
        }
    }

    #[cold]
    pub(crate) fn lacks(self, function: &'static str) -> Error {
        let needs = nccl_sys::since(function).expect("the function is in the table");
        Error::Unsupported {
            feature: function,
            needs,
            loaded: self.library.version(),
        }
    }

    #[cold]
    fn failure(self, function: &'static str, code: ncclResult_t) -> Error {
        // SAFETY: NCCL returns static text for any value.
        let meaning = unsafe { CStr::from_ptr((self.library.api().ncclGetErrorString)(code)) };
        let mut explanation = meaning.to_string_lossy().trim_end_matches('.').to_owned();
        let warning = self.last_warning();
        if !warning.is_empty() {
            explanation += &format!(". NCCL's last warning: {warning}");
        }
        Error::Nccl {
            origin: self.origin,
            function,
            code: code.0,
            explanation,
        }
    }

    fn last_warning(self) -> String {
        const BUFFER_BYTES: usize = 1024;
        let Some(last_error) = self.library.api().ncclGetLastError else {
            return String::new();
        };
        // SAFETY: the function ignores its argument.
        let text = unsafe { last_error(std::ptr::null_mut()) }.cast::<u8>();
        let bytes: Vec<u8> = (0..BUFFER_BYTES - 1)
            // SAFETY: the buffer is static and holds `BUFFER_BYTES`. Another thread's warning may
            // overwrite it meanwhile, so no reference is made and the terminator is not trusted.
            .map(|i| unsafe { text.add(i).read_volatile() })
            .take_while(|&byte| byte != 0)
            .collect();
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }
}

/// NCCL reads them once, in the first init of a process, just after it has loaded this library.
pub(crate) fn may_have_read_infiniband_variables() -> bool {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: with that flag nothing is loaded, so no initialiser runs.
    unsafe { libloading::os::unix::Library::open(Some("libibverbs.so.1"), flags) }.is_ok()
}

/// Converts a rank or size that was checked against a communicator's size, which fits an `int`.
pub(crate) fn int(value: usize) -> c_int {
    value as c_int
}

/// The version of the NCCL that this process uses, which is loaded now if it was not yet.
///
/// # Errors
/// [`Error::Load`], listing each place tried, if there is none. It never panics, so a program can
/// use it to probe.
#[doc(alias = "ncclGetVersion")]
pub fn version() -> Result<Version> {
    Ok(nccl_sys::load()?.version())
}
