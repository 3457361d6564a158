//! The few calls of `libpmix` that a rendezvous needs, with the layouts of the PMIx standard.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

use super::os::ancestors;

const SONAME: &str = "libpmix.so.2";
/// An Open MPI 4 that was built with its own PMIx has no `libpmix`, only this plugin that holds it.
const BUNDLED: &str = "mca_pmix_pmix3x.so";
pub(crate) const OVERRIDE: &str = "NCCL_RS_PMIX_LIBRARY";

const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;
const SCOPE_GLOBAL: u8 = 3;
const WHOLE_JOB: u32 = u32::MAX - 1;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
union Data {
    flag: bool,
    number: u32,
    text: *const c_char,
    /// As large as the largest member in C.
    whole: [usize; 3],
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &str, flag: bool) -> Self {
        let mut info = Self {
            key: [0; 512],
            flags: 0,
            value: Value {
                kind: TYPE_BOOL,
                data: Data { whole: [0; 3] },
            },
        };
        info.key[..name.len()].copy_from_slice(name.as_bytes());
        info.value.data.flag = flag;
        info
    }
}

struct Api {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
}

impl Api {
    fn load(chosen: Option<&str>) -> io::Result<Self> {
        let paths = match chosen {
            Some(path) => vec![path.to_owned()],
            None => {
                if let Ok(loaded) = Self::open(SONAME, libc::RTLD_NOLOAD) {
                    return Ok(loaded);
                }
                let launchers = ancestors().find_map(|process| {
                    let maps = std::fs::read(format!("/proc/{process}/maps")).ok()?;
                    library_in(&String::from_utf8_lossy(&maps))
                });
                launchers.into_iter().chain([SONAME.to_owned()]).collect()
            }
        };
        let mut reasons = String::new();
        for path in paths {
            match Self::open(&path, 0) {
                Ok(api) => return Ok(api),
                Err(error) => reasons += &format!("{}; ", error.source().unwrap_or(&error)),
            }
        }
        Err(io::Error::other(format!(
            "{reasons}set {OVERRIDE} to the launcher's {SONAME}"
        )))
    }

    fn open(path: &str, flags: c_int) -> Result<Self, libloading::Error> {
        // The bundled copy's plugins are not linked to it, and find only global symbols. Any other
        // stays local, so that it cannot replace the PMIx of an MPI that is loaded later.
        let scope = if path.ends_with(BUNDLED) {
            RTLD_GLOBAL
        } else {
            RTLD_LOCAL
        };
        // SAFETY: the file is the PMIx client of the launcher, the system or the user's choice, whose
        // initialisers are harmless. It is never unloaded, so the functions stay valid.
        let library =
            ManuallyDrop::new(unsafe { Library::open(Some(path), RTLD_NOW | scope | flags) }?);
        // SAFETY: each field has the signature that the PMIx standard gives the function.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
            })
        }
    }
}

/// The PMIx in a process's memory map. Launchers are often installed outside the system's path.
fn library_in(maps: &str) -> Option<String> {
    let paths = || {
        maps.lines()
            .filter_map(|line| Some(&line[line.find('/')?..]))
    };
    ["/libpmix.so", BUNDLED]
        .into_iter()
        .find_map(|name| paths().find(|path| path.contains(name)))
        .map(str::to_owned)
}

fn check(function: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::other(format!(
            "{function} returned status {status}"
        ))),
    }
}

/// An initialised PMIx client. The library lets any thread call it.
pub(crate) struct Client {
    api: Api,
    own: Process,
    pub size: usize,
    pub local_size: usize,
}

impl Client {
    /// `library` is the value of [`OVERRIDE`].
    pub fn connect(library: Option<&str>) -> io::Result<Self> {
        let api = Api::load(library)?;
        let mut own = Process {
            namespace: [0; 256],
            rank: 0,
        };
        // SAFETY: `own` is a live `pmix_proc_t` to fill, and no directives are passed.
        check("PMIx_Init", unsafe {
            (api.init)(&mut own, ptr::null_mut(), 0)
        })?;
        let mut client = Self {
            api,
            own,
            size: 0,
            local_size: 0,
        };
        let size = client.job_number(c"pmix.job.size");
        client.size = size.inspect_err(|_| client.finalize())?;
        client.local_size = client.job_number(c"pmix.local.size").unwrap_or(0);
        Ok(client)
    }

    pub fn rank(&self) -> usize {
        self.own.rank as usize
    }

    pub fn publish(&self, key: &str, text: &str) -> io::Result<()> {
        let (key, text) = (CString::new(key)?, CString::new(text)?);
        let mut value = Value {
            kind: TYPE_STRING,
            data: Data { whole: [0; 3] },
        };
        value.data.text = text.as_ptr();
        // SAFETY: both strings end in NUL and outlive the call, which copies them.
        check("PMIx_Put", unsafe {
            (self.api.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value)
        })?;
        // SAFETY: it takes no argument.
        check("PMIx_Commit", unsafe { (self.api.commit)() })
    }

    /// Waits for every rank, and fetches what they published. Fetching on demand would be answered
    /// from the last meeting's cache.
    pub fn fence(&self) -> io::Result<()> {
        let job = Process {
            rank: WHOLE_JOB,
            ..self.own
        };
        // SAFETY: each pointer is to one live element, as the counts say.
        check("PMIx_Fence", unsafe {
            (self.api.fence)(&job, 1, &Info::flag("pmix.collect", true), 1)
        })
    }

    /// With `immediate`, fails rather than waits if `rank` has not published the key.
    pub fn text(&self, rank: usize, key: &str, immediate: bool) -> io::Result<String> {
        let data = self.get(rank as u32, &CString::new(key)?, TYPE_STRING, immediate)?;
        // SAFETY: a value of this type holds a string from `malloc` that is ours now, or null.
        unsafe {
            let text = (!data.text.is_null())
                .then(|| CStr::from_ptr(data.text).to_string_lossy().into_owned());
            libc::free(data.text.cast_mut().cast());
            Ok(text.unwrap_or_default())
        }
    }

    pub fn finalize(&self) {
        // SAFETY: no directives are passed. Later calls fail with a status, as before `PMIx_Init`.
        unsafe { (self.api.finalize)(ptr::null(), 0) };
    }

    fn job_number(&self, key: &CStr) -> io::Result<usize> {
        let data = self.get(WHOLE_JOB, key, TYPE_UINT32, false)?;
        // SAFETY: `get` checked that the value has this type.
        Ok(unsafe { data.number } as usize)
    }

    fn get(&self, rank: u32, key: &CStr, kind: u16, immediate: bool) -> io::Result<Data> {
        let process = Process { rank, ..self.own };
        let info = immediate.then(|| Info::flag("pmix.immediate", true));
        let directives = info.as_ref().map_or(ptr::null(), ptr::from_ref);
        let mut found = ptr::null_mut();
        // SAFETY: all pointers are to live values, and `directives` is null exactly if its count is 0.
        check("PMIx_Get", unsafe {
            (self.api.get)(
                &process,
                key.as_ptr(),
                directives,
                immediate.into(),
                &mut found,
            )
        })?;
        // SAFETY: on success `found` is null or a value from `malloc` that the caller must free.
        let value = unsafe { found.as_ref() }
            .filter(|value| value.kind == kind)
            .map(|value| value.data);
        // SAFETY: as above; what was needed has been copied out.
        unsafe { libc::free(found.cast()) };
        value.ok_or_else(|| io::Error::other(format!("PMIx_Get gave {key:?} another type")))
    }
}

#[cfg(test)]
mod tests {
    use super::library_in;

    #[test]
    fn the_launchers_library_is_found_on_its_own_or_inside_open_mpi() {
        let found = |paths: &[&str]| {
            let line = |path| format!("7f00-7f10 r-xp 00000000 fe:00 12    {path}\n");
            library_in(&String::from_iter(paths.iter().map(line)))
        };
        let (alone, inside) = ("/my mpi/libpmix.so.2.6.2", "/m/mca_pmix_pmix3x.so");
        assert_eq!(found(&["[heap]", "/m/mca_pmix_ext3x.so"]), None);
        assert_eq!(found(&["/m/pmix/mca_gds_hash.so", inside]).unwrap(), inside);
        assert_eq!(found(&[inside, alone]).unwrap(), alone);
    }
}
