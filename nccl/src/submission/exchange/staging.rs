//! A communicator's scratch memory on the GPU.
//!
//! It is never freed, only handed to the next communicator. Freeing waits for every kernel on the
//! GPU, and meanwhile holds up the driver calls with which other threads would end a stuck one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, result};

use super::FIRST_ROUND;
use crate::ffi::cuda::{DriverResult, StreamRef, beside_captures, bind};
use crate::submission::lock;

#[derive(Clone)]
struct Block {
    address: u64,
    capacity: usize,
    /// The memory lasts only as long as this does.
    context: Arc<CudaContext>,
}

static UNUSED: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// Taken with the communicator, because allocating can wait for a peer's kernel.
pub(in crate::submission) struct Staging {
    block: Block,
    /// From an upload until its download. If a failure comes between, a kernel of this rank or of a
    /// neighbour may write here at any later time.
    is_busy: AtomicBool,
}

impl Staging {
    const SMALLEST: usize = 1 << 20;
    const SPARE: usize = 256;

    pub(in crate::submission) fn new(
        context: &Arc<CudaContext>,
        ranks: usize,
    ) -> DriverResult<Self> {
        // All ranks cut long messages by it, so a larger block will not do.
        let capacity = Self::SMALLEST.max(ranks * FIRST_ROUND);
        let fits = |block: &mut Block| block.capacity == capacity && block.context == *context;
        let unused = lock(&UNUSED).extract_if(.., fits).next();
        let block = match unused {
            Some(block) => block,
            None => {
                bind(context)?;
                // SAFETY: the memory is only ever read as bytes, by the device or through a copy.
                let allocate = || unsafe { result::malloc_sync(capacity + Self::SPARE) };
                Block {
                    address: beside_captures(allocate)?,
                    capacity,
                    context: Arc::clone(context),
                }
            }
        };
        Ok(Self {
            block,
            is_busy: AtomicBool::new(false),
        })
    }

    /// A byte that any kernel may write at any time, since nobody uses its value.
    pub(in crate::submission) fn spare_byte(&self) -> u64 {
        self.block.address + self.block.capacity as u64
    }

    pub(super) fn address(&self) -> u64 {
        self.block.address
    }

    pub(super) fn capacity(&self) -> usize {
        self.block.capacity
    }

    pub(super) fn upload(
        &self,
        offset: usize,
        data: &[u8],
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        assert!(offset + data.len() <= self.capacity());
        self.is_busy.store(true, Ordering::Relaxed);
        if data.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is inside the block, and the driver has read pageable memory by the
        // time it returns.
        unsafe { result::memcpy_htod_async(self.address() + offset as u64, data, stream.raw()) }
    }

    /// For use once a wait has vouched for the work since the upload.
    pub(super) fn download(&self, bytes: usize, stream: StreamRef<'_>) -> DriverResult<Vec<u8>> {
        assert!(bytes <= self.capacity());
        let mut data = vec![0; bytes];
        // SAFETY: the range is inside the block, and the driver has written pageable memory by
        // the time it returns.
        unsafe { result::memcpy_dtoh_async(&mut data, self.address(), stream.raw()) }?;
        self.is_busy.store(false, Ordering::Relaxed);
        Ok(data)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !*self.is_busy.get_mut() {
            lock(&UNUSED).push(self.block.clone());
        }
    }
}
