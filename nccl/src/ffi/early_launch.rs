//! Launching a kernel while the one before it in its stream is still ending, which CUDA calls a
//! programmatic dependent launch. For a small all-reduce, that gap is much of its time.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUdevice, CUfunction, CUresult, CUstream};

use super::cuda::{DriverResult, StreamRef, driver_function};
use super::device;

/// In PTX that has this instruction, every kernel starts with it.
pub(crate) const AWAIT_LAST_KERNEL: &str = "griddepcontrol.wait;";

/// The first CUDA that can capture such a launch.
const DRIVER: i32 = 12030;

const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchAttribute`.
#[repr(C)]
struct Attribute(u32, [u64; 8]);

/// `CUlaunchConfig`.
#[repr(C)]
struct Config<'a> {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: CUstream,
    attributes: &'a Attribute,
    attribute_count: u32,
}

/// `cuLaunchKernelEx`.
#[derive(Clone, Copy)]
pub(super) struct EarlyLaunch(
    unsafe extern "C" fn(&Config<'_>, CUfunction, *mut *mut c_void, *mut *mut c_void) -> CUresult,
);

impl EarlyLaunch {
    /// If `device` and its driver can.
    pub(super) fn of(device: CUdevice) -> DriverResult<Option<Self>> {
        let can = device::major_capability(device)? >= 9 && device::driver_version()? >= DRIVER;
        // SAFETY: that is the function's type.
        let find = || unsafe { driver_function("cuLaunchKernelEx").map(Self) };
        Ok(can.then(find).flatten())
    }

    /// # Safety
    /// As for any launch, and the kernel starts with [`AWAIT_LAST_KERNEL`].
    #[inline]
    pub(super) unsafe fn launch(
        self,
        function: CUfunction,
        (grid, block): ([u32; 3], [u32; 3]),
        parameters: &mut [*mut c_void],
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let config = Config {
            grid,
            block,
            shared_bytes: 0,
            stream: stream.raw(),
            attributes: &Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0, 0, 0, 0, 0, 0]),
            attribute_count: 1,
        };
        // SAFETY: the driver only reads `config`, and the caller vouches for the rest.
        unsafe { self.0(&config, function, parameters.as_mut_ptr(), null_mut()) }.result()
    }
}

/// `ptx` as Ampere and its first drivers take it. `scripts/compile-kernels` checks that they do.
pub(crate) fn without_wait(ptx: &str) -> String {
    let header = |version, target| format!(".version {version}\n.target sm_{target}\n");
    (ptx.replace(AWAIT_LAST_KERNEL, "")).replace(&header("7.8", 90), &header("7.0", 80))
}

/// That none of the `count` kernels touches memory before its wait.
#[cfg(test)]
pub(crate) fn assert_all_wait(ptx: &str, count: usize) {
    let kernels = Vec::from_iter(ptx.split(".entry ").skip(1));
    assert_eq!(kernels.len(), count);
    for kernel in kernels {
        let (before, after) = kernel.split_once(AWAIT_LAST_KERNEL).unwrap();
        for line in before.lines().map(str::trim) {
            let is_access = line.starts_with("ld.") || line.starts_with("st.");
            assert!(!is_access || line.starts_with("ld.param"), "{line}");
            assert!(!line.contains("bra"), "{line}");
        }
        // The assembler may move these ahead of the wait.
        assert!(!after.contains("ld.global.nc"));
    }
}

#[cfg(test)]
mod tests {
    use cudarc::driver::sys;

    use super::*;

    #[test]
    fn the_structs_are_the_drivers() {
        use std::mem::offset_of;
        assert_eq!(size_of::<Attribute>(), size_of::<sys::CUlaunchAttribute>());
        assert_eq!(size_of::<Config<'_>>(), size_of::<sys::CUlaunchConfig>());
        assert_eq!(
            offset_of!(Config<'_>, attributes),
            offset_of!(sys::CUlaunchConfig, attrs)
        );
    }
}
