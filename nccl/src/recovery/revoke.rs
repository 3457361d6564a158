//! Cancelling a communicator's work without freeing it.

use crate::{Comm, Result};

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
        self.lane.shared.revoke()
    }
}
