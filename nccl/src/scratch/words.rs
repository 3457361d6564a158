//! Words of host memory that any GPU can read and write.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaContext;

use super::pool::Pool;
use crate::ffi::cuda::DriverResult;
use crate::ffi::memory::pinned_words;

const AT_ONCE: usize = 256;

pub(crate) type Words = &'static [AtomicU64; 2];

static UNUSED: Pool<Words> = Pool::new();

/// Allocates ahead, since that can wait for a kernel. `context` is current.
pub(crate) fn reserve(context: &Arc<CudaContext>) -> DriverResult<()> {
    if UNUSED.len() < AT_ONCE / 2 {
        UNUSED.put(pinned_words(context, 2 * AT_ONCE)?.as_chunks().0);
    }
    Ok(())
}

/// They are zero. `context` is current.
pub(crate) fn take(context: &Arc<CudaContext>) -> DriverResult<Words> {
    loop {
        if let Some(words) = UNUSED.take(|_| true) {
            return Ok(words);
        }
        reserve(context)?;
    }
}

/// No GPU may use them any more.
pub(crate) fn give_back(words: Words) {
    (words.iter()).for_each(|word| word.store(0, Ordering::Release));
    UNUSED.put([words]);
}
