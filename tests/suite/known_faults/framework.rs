//! What a framework does for itself: allocating tensors, and capturing a stream.

use std::ptr::null_mut;

use nccl::cudarc::driver::result;
use nccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{Comm, DataType, RawBuffer};
use nccl_harness::Result;
use nccl_harness::fixture::{Fixture, UNTOUCHED, assert_same, terms_of};

#[derive(Clone, Copy)]
pub enum Allocator {
    /// `ncclMemAlloc`, and so `cuMemCreate`.
    Mapped,
    /// `cuMemAlloc`.
    Legacy,
    /// `cuMemAllocAsync`.
    Pool,
}

/// A framework's own `i32`s, which the crate has never heard of. They last as long as the world.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub address: u64,
    len: usize,
}

impl Tensor {
    pub fn new(fixture: &Fixture, allocator: Allocator, values: &[i32]) -> Result<Self> {
        let (stream, bytes, len) = (&fixture.stream, size_of_val(values), values.len());
        stream.context().bind_to_thread()?;
        // SAFETY: the allocation has room for the values, and the copy is awaited.
        fixture.between_barriers(|| unsafe {
            let address = match allocator {
                Allocator::Legacy => result::malloc_sync(bytes)?,
                Allocator::Pool => result::malloc_async(stream.cu_stream(), bytes)?,
                Allocator::Mapped => {
                    let (api, mut address) = (nccl::sys::load()?.api(), null_mut());
                    let allocate = api.ncclMemAlloc.ok_or("no ncclMemAlloc")?;
                    assert_eq!(allocate(&mut address, bytes).0, 0);
                    address as u64
                }
            };
            result::memcpy_htod_async(address, values, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(Self { address, len })
        })
    }

    pub fn terms(fixture: &Fixture, allocator: Allocator, len: usize) -> Result<Self> {
        Self::new(fixture, allocator, &terms_of(fixture.rank(), len))
    }

    pub fn untouched(fixture: &Fixture, allocator: Allocator, len: usize) -> Result<Self> {
        Self::new(fixture, allocator, &vec![UNTOUCHED; len])
    }

    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len);
        let address = self.address + 4 * start as u64;
        Self { address, len }
    }

    pub fn raw(self) -> RawBuffer {
        // SAFETY: the memory is never freed, and only the fixture's stream uses it.
        unsafe { RawBuffer::new(self.address, self.len, DataType::I32) }
    }

    #[track_caller]
    pub fn assert_holds(self, fixture: &Fixture, expected: &[i32]) -> Result {
        let mut values = vec![0; self.len];
        fixture.between_barriers(|| {
            // SAFETY: `values` is as long as the tensor, and the copy is awaited.
            unsafe {
                result::memcpy_dtoh_async(&mut values, self.address, fixture.stream.cu_stream())
            }?;
            Ok(fixture.stream.synchronize()?)
        })?;
        assert_same(&values, expected);
        Ok(())
    }
}

/// Captures `calls` as a framework would, and replays them once.
pub fn replay(fixture: &Fixture, calls: impl FnOnce(&Comm) -> nccl::Result<()>) -> Result {
    let stream = &fixture.stream;
    // SAFETY: the graph is dropped first, and all ranks replay it once on this stream.
    let comm = unsafe { fixture.comm.allow_capture() };
    let graph = fixture.between_barriers(|| {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outcome = calls(&comm);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        outcome?;
        let graph = graph?.ok_or("nothing was captured")?;
        graph.upload()?;
        stream.synchronize()?;
        Ok(graph)
    })?;
    fixture.together(&comm, || Ok(graph.launch()?))?;
    drop(graph);
    fixture.barrier();
    Ok(())
}
