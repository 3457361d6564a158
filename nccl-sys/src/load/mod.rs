//! Finds and loads the library.

mod os;

use std::fmt;
use std::path::{Path, PathBuf};

use once_cell::sync::OnceCell;

use crate::{Api, Version, ncclResult_t};
use os::Object;

/// The NCCL that this process uses. It is never unloaded.
#[derive(Debug)]
pub struct Library {
    api: Api,
    version: Version,
    object: Object,
}

impl Library {
    /// Its functions.
    #[inline]
    pub fn api(&self) -> &Api {
        &self.api
    }

    /// The file that it came from.
    pub fn path(&self) -> &Path {
        &self.object.path
    }

    /// The version that it reports.
    #[doc(alias = "ncclGetVersion")]
    pub fn version(&self) -> Version {
        self.version
    }

    fn new(object: Object) -> Result<Self, String> {
        // SAFETY: the symbols are those of a library that is installed or named as NCCL.
        let api = unsafe { Api::resolve(|name| object.address(name)) }
            .map_err(|name| format!("it lacks {name}"))?;
        let mut code = 0;
        // SAFETY: `code` is a valid place for an int.
        let status = unsafe { (api.ncclGetVersion)(&mut code) };
        let version = Version::from_code(code);
        if status != ncclResult_t::ncclSuccess || version < Version::OLDEST_SUPPORTED {
            return Err(format!("NCCL {version} is older than 2.12.10"));
        }
        Ok(Self {
            api,
            version,
            object,
        })
    }
}

/// No usable NCCL was found.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot load NCCL: {}", self.0)
    }
}

impl std::error::Error for LoadError {}

/// Returns the process's NCCL, loading it on the first call. A failure is not remembered.
pub fn load() -> Result<&'static Library, LoadError> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    LIBRARY.get_or_try_init(|| {
        let soname = Path::new("libnccl.so.2");
        match std::env::var_os("NCCL_RS_LIBRARY") {
            Some(file) => Object::open(&PathBuf::from(file)),
            None => Object::already_loaded(soname).map_or_else(|| Object::open(soname), Ok),
        }
        .and_then(Library::new)
        .map_err(LoadError)
    })
}
