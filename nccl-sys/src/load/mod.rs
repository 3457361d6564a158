//! Gets the process its NCCL.

#[cfg_attr(nccl_link = "static", path = "linked_static.rs")]
#[cfg_attr(nccl_link = "dynamic", path = "linked_dynamic.rs")]
#[cfg_attr(
    not(any(nccl_link = "static", nccl_link = "dynamic")),
    path = "search.rs"
)]
mod mode;
#[cfg_attr(target_os = "linux", path = "os_linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "os_other.rs")]
#[cfg(not(nccl_link = "static"))]
#[cfg_attr(nccl_link = "dynamic", allow(dead_code))]
mod os;
mod survey;

use std::ffi::{c_int, c_void};
use std::fmt;
use std::path::Path;

use once_cell::sync::OnceCell;

use crate::{Api, Version, ncclResult_t};
use mode::Object;
pub use survey::{Finding, Survey, survey};

static LIBRARY: OnceCell<Library> = OnceCell::new();

/// Returns the process's NCCL, loading it on the first call. Later calls cost one atomic read.
///
/// Unless NCCL is linked, the first of these that holds NCCL 2.12.10 or later is taken:
/// 1. the file in `NCCL_RS_LIBRARY`;
/// 2. a `libnccl.so.2` that the process has already loaded;
/// 3. the installation named by `NCCL_ROOT_DIR` or a variable like it;
/// 4. what the build found (a `vendored` build outranks 3);
/// 5. what the system's loader finds;
/// 6. the places that the build searches, such as CUDA's, conda's and Python's folders.
///
/// If one of the first three is there but unusable, no other is tried.
///
/// # Errors
/// [`LoadError`] lists each place and why it would not do. The next call searches again.
#[inline]
pub fn load() -> Result<&'static Library, LoadError> {
    LIBRARY.get_or_try_init(mode::load)
}

/// The NCCL that this process uses. It is never unloaded.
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

    /// The file that it came from. For a static NCCL, that is the archive that the build linked.
    pub fn path(&self) -> &Path {
        &self.object.path
    }

    /// The version that it reports.
    #[doc(alias = "ncclGetVersion")]
    #[inline]
    pub fn version(&self) -> Version {
        self.version
    }

    #[cfg(nccl_header)]
    pub(crate) fn address(&self, name: &str) -> *const c_void {
        self.object.address(name)
    }

    /// Takes `object` if it is a supported NCCL. Otherwise closes it, and says why.
    fn new(object: Object) -> Result<Self, String> {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> ncclResult_t;
        let path = object.path.display();

        // The version comes first: an old NCCL also lacks functions, but its age is the cause.
        // SAFETY: the address is null, which is `None`, or that of NCCL's `ncclGetVersion`.
        let get_version = unsafe {
            std::mem::transmute::<*const c_void, Option<GetVersion>>(
                object.address("ncclGetVersion"),
            )
        };
        let get_version =
            get_version.ok_or_else(|| format!("{path} is not NCCL: it lacks ncclGetVersion"))?;
        let mut code = 0;
        // SAFETY: `code` is a valid place for an int.
        let status = unsafe { get_version(&mut code) };
        if status != ncclResult_t::ncclSuccess {
            return Err(format!(
                "{path} does not tell its version: ncclGetVersion returned {}",
                status.0
            ));
        }
        let version = Version::from_code(code);
        if version < Version::OLDEST_SUPPORTED {
            return Err(format!(
                "{path} is NCCL {version}, older than {}",
                Version::OLDEST_SUPPORTED
            ));
        }
        // SAFETY: the addresses are those of NCCL's symbols, and `Self` keeps it open.
        let api = unsafe { Api::resolve(|name| object.address(name)) };
        let api = api.map_err(|name| format!("{path} is NCCL {version}, but lacks {name}"))?;
        Ok(Self {
            api,
            version,
            object,
        })
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library")
            .field("path", &self.path())
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}

/// No usable NCCL was found. Its text lists each place tried, the reason, and the fix.
#[derive(Clone)]
pub struct LoadError {
    tried: Vec<(String, String)>,
    fix: String,
}

impl LoadError {
    #[cfg(any(nccl_link = "static", nccl_link = "dynamic"))]
    fn linked(reason: String) -> Self {
        let fix = format!(
            "Build and run with NCCL {} or later.",
            Version::OLDEST_SUPPORTED
        );
        Self {
            tried: vec![("linked".to_owned(), reason)],
            fix,
        }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "cannot load NCCL\n{}{}",
            nccl_search::report(&self.tried),
            self.fix
        )
    }
}

/// The same text, since `unwrap` and `main` show errors this way.
impl fmt::Debug for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for LoadError {}
