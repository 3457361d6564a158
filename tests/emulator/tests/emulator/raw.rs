//! A thin, unchecked layer over the C calls.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use nccl_harness::{Rank, Result};
use nccl_sys::*;

pub const LONG: Duration = Duration::from_secs(60);
pub const F32: ncclDataType_t = ncclDataType_t::ncclFloat32;
pub const OK: ncclResult_t = ncclResult_t::ncclSuccess;

pub fn api() -> &'static Api {
    load().unwrap().api()
}

/// Calls a function that must succeed. `?` marks one that older versions lack.
macro_rules! nccl {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(unsafe { ($crate::raw::api().$name)($($argument),*) }, $crate::raw::OK, stringify!($name))
    };
    ($name:ident?($($argument:expr),*)) => {
        assert_eq!(unsafe { $crate::raw::api().$name.unwrap()($($argument),*) }, $crate::raw::OK, stringify!($name))
    };
}
pub(crate) use nccl;

pub struct Raw {
    pub comm: ncclComm_t,
    pub stream: Arc<CudaStream>,
}

pub fn stream_on(device: usize) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(device)?;
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}

pub fn shared_id(rank: &Rank, make: impl FnOnce(&mut ncclUniqueId)) -> ncclUniqueId {
    let mut id = ncclUniqueId { internal: [0; 128] };
    if rank.rank() == 0 {
        make(&mut id);
    }
    let bytes = rank.broadcast(id.internal.map(|byte| byte as u8).to_vec());
    ncclUniqueId {
        internal: std::array::from_fn(|index| bytes[index] as _),
    }
}

pub fn at<T>(buffer: &CudaSlice<T>) -> *mut c_void {
    buffer.device_ptr(buffer.stream()).0 as _
}

/// Memory from `ncclMemAlloc`, which is never freed.
pub fn allocate(bytes: usize) -> *mut c_void {
    let mut start = null_mut();
    nccl!(ncclMemAlloc?(&mut start, bytes));
    start
}

impl Raw {
    pub fn start(rank: &Rank) -> Result<(Self, ncclResult_t)> {
        let (stream, mut comm) = (stream_on(rank.device())?, null_mut());
        let id = shared_id(rank, |id| nccl!(ncclGetUniqueId(id)));
        let status = unsafe {
            (api().ncclCommInitRank)(&mut comm, rank.size() as i32, id, rank.rank() as i32)
        };
        Ok((Self { comm, stream }, status))
    }

    pub fn new(rank: &mut Rank) -> Result<Self> {
        let (raw, status) = Self::start(rank)?;
        assert_eq!(status, OK);
        Ok(raw)
    }

    pub fn with(&self, comm: ncclComm_t) -> Self {
        Self {
            comm,
            stream: self.stream.clone(),
        }
    }

    pub fn cu(&self) -> cudaStream_t {
        self.stream.cu_stream().cast()
    }

    pub fn register(&self, start: *mut c_void, bytes: usize) {
        nccl!(ncclCommRegister?(self.comm, start, bytes, &mut null_mut()));
    }

    pub fn window(&self, start: *mut c_void, bytes: usize, flags: i32) -> ncclWindow_t {
        let mut window = null_mut();
        nccl!(ncclCommWindowRegister?(
            self.comm,
            start,
            bytes,
            &mut window,
            flags
        ));
        window
    }

    pub fn try_sum(&self, buffer: *mut c_void, count: usize) -> ncclResult_t {
        unsafe {
            (api().ncclAllReduce)(
                buffer,
                buffer,
                count,
                F32,
                ncclRedOp_t::ncclSum,
                self.comm,
                self.cu(),
            )
        }
    }

    pub fn sum(&self, buffer: &CudaSlice<f32>) {
        assert_eq!(self.try_sum(at(buffer), buffer.len()), OK);
    }

    pub fn sum_of(&self, value: f32) -> Result<f32> {
        let buffer = self.stream.clone_htod(&[value])?;
        self.sum(&buffer);
        Ok(self.stream.clone_dtoh(&buffer)?[0])
    }

    pub fn status(&self) -> ncclResult_t {
        let mut status = OK;
        nccl!(ncclCommGetAsyncError(self.comm, &mut status));
        status
    }

    pub fn wait_for_status(&self, wanted: ncclResult_t) {
        while self.status() != wanted {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn is_stuck(&self) -> Result<bool> {
        let event = self.stream.record_event(None)?;
        std::thread::sleep(Duration::from_millis(50));
        Ok(!event.is_complete())
    }

    pub fn abort(mut self) {
        nccl!(ncclCommAbort(std::mem::take(&mut self.comm)));
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            nccl!(ncclCommDestroy(self.comm));
        }
    }
}
