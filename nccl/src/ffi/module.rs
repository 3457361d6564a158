//! Loading kernels, and launching them.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, result, sys};
use once_cell::sync::OnceCell;

use super::cuda::{DriverResult, StreamRef, beside_captures, bind};
use super::early_launch::{AWAIT_LAST_KERNEL, EarlyLaunch, without_wait};
use super::queue;
use crate::os::mutex::lock;

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// A `CUfunction`, as a number that can cross threads. It is never unloaded.
    function: usize,
    /// Only if the kernel itself waits for the one before it.
    early: Option<EarlyLaunch>,
}

impl Kernel {
    /// # Safety
    /// `parameters` point to the kernel's own, and the stream may use the memory that they name. The
    /// kernel's context is current.
    #[inline]
    pub(crate) unsafe fn launch(
        self,
        (columns, rows): (usize, usize),
        threads: usize,
        parameters: &mut [*mut c_void],
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (grid, block) = ([columns as u32, rows as u32, 1], [threads as u32, 1, 1]);
        queue::take(1);
        let function = self.function as sys::CUfunction;
        // SAFETY: the function is still loaded, and the caller vouches for the rest.
        unsafe {
            match self.early {
                Some(early) => early.launch(function, (grid, block), parameters, stream),
                None => {
                    let (grid, block) = (grid.into(), block.into());
                    result::launch_kernel(function, grid, block, 0, stream.raw(), parameters)
                }
            }
        }
    }
}

/// A kernel's parameter.
pub(crate) fn parameter<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// Embedded PTX, and the names of its kernels.
pub(crate) struct Module<const N: usize> {
    ptx: &'static str,
    names: [&'static CStr; N],
    /// For each GPU. The kernels last only as long as its context does.
    loaded: Mutex<BTreeMap<usize, Arc<Loaded<N>>>>,
}

type Loaded<const N: usize> = OnceCell<([Kernel; N], Arc<CudaContext>)>;

impl<const N: usize> Module<N> {
    /// `ptx` ends with a NUL.
    pub(crate) const fn new(ptx: &'static str, names: [&'static CStr; N]) -> Self {
        assert!(matches!(ptx.as_bytes().last(), Some(0)));
        let loaded = Mutex::new(BTreeMap::new());
        Self { ptx, names, loaded }
    }

    /// Once for each GPU and for good, since loading and unloading wait for the whole device.
    pub(crate) fn load(&self, context: &Arc<CudaContext>) -> DriverResult<[Kernel; N]> {
        // The list is not locked during a load, which may be waiting for a rank on another GPU.
        let loaded = Arc::clone(lock(&self.loaded).entry(context.ordinal()).or_default());
        let load = || {
            let early = EarlyLaunch::of(context.cu_device())?;
            let early = early.filter(|_| self.ptx.contains(AWAIT_LAST_KERNEL));
            let ptx = early.map_or_else(|| without_wait(self.ptx), |_| self.ptx.into());
            // SAFETY: the image is PTX that ends with a NUL.
            let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) }?;
            let mut kernels = [Kernel { function: 0, early }; N];
            for (kernel, name) in kernels.iter_mut().zip(self.names) {
                // SAFETY: the module is never unloaded.
                kernel.function =
                    unsafe { result::module::get_function(module, name.into()) }? as usize;
            }
            Ok((kernels, Arc::clone(context)))
        };
        let bind_and_load = || bind(context).and_then(|()| beside_captures(load));
        (loaded.get_or_try_init(bind_and_load)).map(|&(kernels, _)| kernels)
    }
}
