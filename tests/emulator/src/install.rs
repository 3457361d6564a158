//! Puts the stand-in libraries into the process, under the names that cudarc and `nccl-sys` load.

use std::error::Error;
use std::ffi::c_void;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{LazyLock, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::boundary::{Ptr, inside, say, violation};
use crate::devices;
use crate::settings::{SETTINGS, variable};

const NCCL_IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libnccl.so.2"));
const DRIVER_IMAGES: [&[u8]; 3] = [
    include_bytes!(concat!(env!("OUT_DIR"), "/libnvidia-ml.so.1")),
    include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so")),
    include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1")),
];

const VERBS_IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1"));

/// Once it has been tried. Where `install_if_no_gpu` found a GPU, it has not.
static INSTALLED: OnceLock<Result<(), InstallError>> = OnceLock::new();

/// Why the emulator cannot stand in for the driver and NCCL.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the emulator cannot stand in because {0}")]
pub struct InstallError(&'static str);

/// Installs the emulator, whether or not this machine has a GPU, and gives the calling thread so
/// many `devices`.
///
/// Call it first in each test. Other threads see the most that any test has asked for.
///
/// # Errors
/// If the real driver or NCCL is linked or has been used, or `NCCL_RS_LIBRARY` is set.
pub fn install(devices: u8) -> Result<(), InstallError> {
    devices::set(devices);
    *INSTALLED.get_or_init(|| load_all(is_loaded("libcuda.so.1")).map_err(InstallError))
}

/// Installs the emulator unless this machine has a GPU, and says so on stderr.
///
/// Call it before anything uses CUDA or NCCL; later calls do nothing. The real NCCL cannot run
/// on the emulator, so when the program is tied to it (by `NCCL_RS_LIBRARY`, or by linking),
/// this says so and installs nothing.
pub fn install_if_no_gpu() {
    static LINKED_TO_DRIVER: LazyLock<bool> =
        LazyLock::new(|| HAS_GPU.get().is_none() && is_loaded("libcuda.so.1"));
    let linked_to_driver = *LINKED_TO_DRIVER;
    if has_gpu() {
        return;
    }
    INSTALLED.get_or_init(|| {
        let result = load_all(linked_to_driver).map_err(InstallError);
        say(&match result {
            Ok(()) => format!(
                "no GPU found; running on the emulator, with {} devices",
                devices::count()
            ),
            Err(error) => format!("no GPU found, and {error}"),
        });
        result
    });
}

fn load_all(linked_to_driver: bool) -> Result<(), &'static str> {
    if variable("NCCL_RS_LIBRARY").is_some() {
        return Err("NCCL_RS_LIBRARY names a real NCCL: unset it");
    }
    if linked_to_driver {
        return Err(
            "the real driver is linked or already loaded: build without cudarc's \
             `dynamic-linking` feature, and install the emulator before using CUDA",
        );
    }
    let load =
        |image| load(image).unwrap_or_else(|error| violation!("cannot load the emulator: {error}"));
    LazyLock::force(&SETTINGS);
    load(NCCL_IMAGE);
    let ours = address("ncclGroupStart");
    if nccl_sys::load().is_ok_and(|library| library.api().ncclGroupStart as *const c_void != ours) {
        return Err(
            "the real NCCL is linked or already loaded: build without the `dynamic`, \
             `static` and `vendored` features, and install the emulator before using NCCL",
        );
    }
    DRIVER_IMAGES.into_iter().for_each(load);
    Ok(())
}

/// NCCL loads the InfiniBand library just before it reads that transport's variables, which is the
/// only sign that it has. This one is empty.
pub fn load_verbs() {
    load(VERBS_IMAGE).unwrap_or_else(|error| violation!("cannot load libibverbs: {error}"));
}

/// Whether the emulator is in this process.
pub fn is_installed() -> bool {
    INSTALLED.get().is_some_and(Result::is_ok)
}

static HAS_GPU: OnceLock<bool> = OnceLock::new();

/// Whether NVIDIA's driver is present and sees a GPU. The emulator's devices never count.
pub fn has_gpu() -> bool {
    *HAS_GPU.get_or_init(|| {
        // SAFETY: this is the CUDA driver, and these are its functions' signatures.
        let probe = || unsafe {
            let driver = Library::new("libcuda.so.1").ok()?;
            let init = driver.get::<extern "C" fn(u32) -> u32>("cuInit").ok()?;
            let count = driver
                .get::<extern "C" fn(&mut i32) -> u32>("cuDeviceGetCount")
                .ok()?;
            let mut devices = 0;
            // A driver that has started has threads, so it must stay loaded.
            (init(0) == 0).then(|| std::mem::forget(driver))?;
            Some(count(&mut devices) == 0 && devices > 0)
        };
        !is_installed() && probe().unwrap_or(false)
    })
}

fn is_loaded(soname: &str) -> bool {
    // SAFETY: `RTLD_NOLOAD` loads nothing, so no initializer runs.
    unsafe { Library::open(Some(soname), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

fn load(image: &[u8]) -> Result<(), Box<dyn Error>> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"nccl-emulator".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    // SAFETY: the descriptor was just opened, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(image)?;
    type SetLookup = extern "C" fn(extern "C" fn(Ptr<u8>) -> *const c_void);
    // SAFETY: the image is shim.c, which has no initializers and gives the function this type.
    unsafe {
        let library = Library::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        library.get::<SetLookup>("emulator_set_lookup")?(lookup);
        // The loader knows the library by its path, so the number must never be reused.
        std::mem::forget((library, file));
    }
    Ok(())
}

extern "C" fn lookup(name: Ptr<u8>) -> *const c_void {
    inside(|| address(&name.string()))
}

#[inline(never)] // so that a function has one address
fn address(name: &str) -> *const c_void {
    if nccl_sys::since(name).is_some_and(|since| since.code() > SETTINGS.version) {
        return std::ptr::null();
    }
    include!(concat!(env!("OUT_DIR"), "/lookup.rs"))
}
