//! Using a communicator that other code made.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl_sys::ncclComm_t;

use super::pending::PendingComm;
use crate::comm::{Comm, CommBuilder};
use crate::types::error::{Origin, Result};

impl Comm {
    /// Takes over a communicator that other code made, and will end it.
    ///
    /// # Safety
    /// As [`CommBuilder::from_raw`].
    ///
    /// # Errors
    /// As [`CommBuilder::from_raw`].
    pub unsafe fn from_raw(stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { Self::builder().from_raw(stream, handle) }
    }

    /// Uses a communicator that other code keeps owning.
    ///
    /// # Safety
    /// As [`CommBuilder::from_raw_borrowed`].
    ///
    /// # Errors
    /// As [`CommBuilder::from_raw`].
    pub unsafe fn from_raw_borrowed(stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { Self::builder().from_raw_borrowed(stream, handle) }
    }
}

impl CommBuilder {
    /// Takes over a communicator that other code made, and will end it. NCCL's own options are
    /// fixed by then, so only this crate's apply.
    ///
    /// # Safety
    /// `handle` is a ready communicator of the NCCL that this crate loaded, shares no resources
    /// with another (nor will with a child), and is used by no other code from now on.
    ///
    /// # Errors
    /// If `handle` is null or on another GPU than `stream`. The caller then still owns it.
    pub unsafe fn from_raw(&self, stream: Arc<CudaStream>, handle: ncclComm_t) -> Result<Comm> {
        // SAFETY: the caller hands the communicator over.
        unsafe { self.adopt(stream, handle, false) }
    }

    /// Uses a communicator that other code keeps owning.
    ///
    /// It is never aborted or destroyed here. After a failure its kernels stay stuck until its
    /// owner aborts it.
    ///
    /// # Safety
    /// `handle` is a ready communicator of the NCCL that this crate loaded, and will share no
    /// resources with a child. It is not ended, revoked or suspended before the result and all that
    /// was made from it are dropped, and no other code calls it while one of their methods runs or
    /// a completion is awaited.
    ///
    /// # Errors
    /// As [`from_raw`](Self::from_raw).
    pub unsafe fn from_raw_borrowed(
        &self,
        stream: Arc<CudaStream>,
        handle: ncclComm_t,
    ) -> Result<Comm> {
        // SAFETY: the caller lends the communicator.
        unsafe { self.adopt(stream, handle, true) }
    }

    /// # Safety
    /// As [`from_raw`](Self::from_raw), or [`from_raw_borrowed`](Self::from_raw_borrowed).
    unsafe fn adopt(
        &self,
        stream: Arc<CudaStream>,
        handle: ncclComm_t,
        is_borrowed: bool,
    ) -> Result<Comm> {
        let origin = Origin::new("from_raw");
        if handle.is_null() {
            return Err(origin.invalid("`handle` is null"));
        }
        let pending = PendingComm::new(origin, self, stream, None)?;
        // SAFETY: the caller vouches for the handle.
        unsafe { pending.adopt_foreign(handle, is_borrowed) }
    }
}
