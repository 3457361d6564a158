//! Allocating, filling and copying memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cudarc::driver::{CudaContext, result, sys};

use super::cuda::{DriverResult, Span, StreamRef, beside_captures};
use super::queue;

/// An allocation that is never freed.
pub(crate) struct DeviceBytes {
    address: u64,
    len: usize,
    /// The memory lasts only as long as this does.
    context: Arc<CudaContext>,
}

impl DeviceBytes {
    /// `context` is current.
    pub(crate) fn new(context: &Arc<CudaContext>, len: usize) -> DriverResult<Self> {
        Ok(Self {
            // SAFETY: the memory is only ever read as bytes, by the device or through a copy.
            address: beside_captures(|| unsafe { result::malloc_sync(len) })?,
            len,
            context: Arc::clone(context),
        })
    }

    pub(crate) fn holds(&self, context: &CudaContext, len: usize) -> bool {
        *self.context == *context && self.len >= len
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn upload(&self, data: &[u8], on: StreamRef<'_>) -> DriverResult<()> {
        assert!(data.len() <= self.len);
        // SAFETY: the range is inside the allocation.
        unsafe { upload(self.address, data, on) }
    }

    pub(crate) fn download(&self, len: usize, on: StreamRef<'_>) -> DriverResult<Vec<u8>> {
        assert!(len <= self.len);
        // SAFETY: the range is inside the allocation.
        unsafe { download(self.address, len, on) }
    }
}

/// # Safety
/// When `stream` reaches this point, it may write as much as `data` at `to`.
pub(crate) unsafe fn upload(to: u64, data: &[u8], stream: StreamRef<'_>) -> DriverResult<()> {
    if data.is_empty() {
        return Ok(());
    }
    // SAFETY: the driver has read pageable memory by the time it returns.
    unsafe { result::memcpy_htod_async(to, data, stream.raw()) }
}

/// # Safety
/// When `stream` reaches this point, it may read `len` bytes at `from`.
pub(crate) unsafe fn download(
    from: u64,
    len: usize,
    stream: StreamRef<'_>,
) -> DriverResult<Vec<u8>> {
    let mut data = vec![0; len];
    if len > 0 {
        // SAFETY: the driver has written pageable memory by the time it returns.
        unsafe { result::memcpy_dtoh_async(&mut data, from, stream.raw()) }?;
    }
    Ok(data)
}

/// # Safety
/// When `stream` reaches this point, it may write `span`.
pub(crate) unsafe fn fill(span: Span, byte: u8, stream: StreamRef<'_>) -> DriverResult<()> {
    queue::take(1);
    // SAFETY: the caller vouches for the range.
    unsafe { result::memset_d8_async(span.address, byte, span.bytes, stream.raw()) }
}

/// # Safety
/// When `stream` reaches this point, it may write `to` and read as much at `from`.
pub(crate) unsafe fn copy(to: Span, from: u64, stream: StreamRef<'_>) -> DriverResult<()> {
    if to.bytes == 0 || to.address == from {
        return Ok(());
    }
    queue::take(1);
    // SAFETY: the caller vouches for both ranges.
    unsafe { result::memcpy_dtod_async(to.address, from, to.bytes, stream.raw()) }
}

/// The allocation, or the one segment of it, that holds `address`.
pub(crate) fn allocation_of(address: u64) -> DriverResult<Span> {
    let mut span = Span::default();
    // SAFETY: the driver only looks the address up, and writes two numbers.
    unsafe { sys::cuMemGetAddressRange_v2(&mut span.address, &mut span.bytes, address) }
        .result()?;
    Ok(span)
}

/// Whether the memory at `address` is from `cuMemCreate` or `cuMemAlloc`, which the driver can map
/// into another process. A pool's is neither.
pub(crate) fn can_be_shared(address: u64) -> bool {
    let (mut handle, mut has_ipc) = (0, 0_i32);
    let name = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    // SAFETY: the driver only looks the address up, and writes one number. The handle is given back.
    let ask = || unsafe {
        match sys::cuMemRetainAllocationHandle(&mut handle, address as _).result() {
            Ok(()) => sys::cuMemRelease(handle).result().map(|()| true),
            Err(_) => sys::cuPointerGetAttribute((&raw mut has_ipc).cast(), name, address)
                .result()
                .map(|()| has_ipc != 0),
        }
    };
    beside_captures(ask) == Ok(true)
}

/// Words of host memory to which any GPU can copy without a wait. They are never freed, since that
/// would wait for every kernel. `context` is current.
pub(crate) fn pinned_words(
    context: &Arc<CudaContext>,
    len: usize,
) -> DriverResult<&'static [AtomicU64]> {
    // The memory would end with the context.
    std::mem::forget(Arc::clone(context));
    let (bytes, flags) = (len * size_of::<u64>(), sys::CU_MEMHOSTALLOC_PORTABLE);
    // SAFETY: the allocation is aligned to a page, holds `len` words, and is zeroed before use.
    unsafe {
        let start = beside_captures(|| result::malloc_host(bytes, flags))?.cast::<AtomicU64>();
        start.write_bytes(0, len);
        Ok(std::slice::from_raw_parts(start, len))
    }
}
