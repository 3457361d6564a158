//! Cancelling a communicator's work without freeing it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use nccl_sys::NCCL_REVOKE_DEFAULT;

use crate::ffi::nccl::call;
use crate::submission::shared::Shared;
use crate::{Comm, Result};

const REVOKE: &str = "revoke";

impl Comm {
    /// Cancels this rank's unfinished calls, whose buffers then hold garbage, and refuses new ones
    /// (NCCL 2.28.7). Unlike an aborted communicator, it can still be [shrunk](Self::shrink) or
    /// [split](Self::split).
    ///
    /// Waits give [`Error::Revoked`](crate::Error::Revoked), here and on this host's other ranks.
    /// It returns once those have revoked too, or are dead, so each rank needs a thread of its own.
    /// Calling it again does nothing.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), or if the communicator is dead, borrowed or
    /// shares its resources. A timeout or a failure inside NCCL aborts it.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        let shared = &self.lane.shared;
        shared.caller(REVOKE).require("ncclCommRevoke")?;
        shared.mark_revoked(REVOKE)?;
        shared.manage(REVOKE, |shared, gate| {
            let (caller, handle) = (shared.caller(REVOKE), shared.handle(gate, REVOKE)?);
            if shared.revoked_in_nccl.swap(true, Ordering::Relaxed) {
                return Ok(());
            }
            shared.release_attachments();
            // SAFETY: the gate keeps the handle alive and to ourselves.
            let outcome = unsafe { call!(caller, ?ncclCommRevoke(handle, NCCL_REVOKE_DEFAULT)) };
            shared.settle(gate, REVOKE, outcome)
        })
    }
}

impl Shared {
    pub(super) fn mark_revoked(&self, operation: &'static str) -> Result<()> {
        self.alive(operation)?;
        self.require_sole_use(operation)?;
        self.announce_revocation();
        Ok(())
    }
}
