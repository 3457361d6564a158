//! Aborting from another thread.

use std::fmt;
use std::sync::{Arc, Weak};

use super::communicator::Comm;
use crate::state::comm_state::CommState;
use crate::supervise::abort::abort_because;

/// Aborts a communicator from any thread. It does not keep the communicator alive.
#[derive(Clone)]
pub struct AbortHandle(Weak<CommState>);

impl AbortHandle {
    /// Ends the communicator's work, whose buffers then hold garbage. Its waits and later calls
    /// return errors.
    ///
    /// It can be called any number of times, and returns within about two seconds. While another
    /// thread is blocked inside an NCCL launch, the abort takes effect only once that returns.
    /// Each queued kernel takes some milliseconds to notice it. Before NCCL 2.26 that takes seconds, and
    /// the stream stays busy until then.
    ///
    /// A process that exits while an abort is running waits up to 2 s for it. It then leaves with the program's
    /// status but skips the remaining exit handlers, since CUDA's would free what the abort uses. It also skips
    /// them while a launch is blocked, or 2 s after an abort that came too late to start.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        if let Some(state) = self.0.upgrade() {
            abort_because(&state, "the program asked for it");
        }
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}

impl Comm {
    /// A handle with which any thread can abort this communicator.
    ///
    /// ```
    /// # nccl_emulator::install(1).unwrap();
    /// let comms = nccl::Comm::all_devices()?;
    /// let handle = comms[0].abort_handle();
    /// std::thread::spawn(move || handle.abort()).join().unwrap();
    /// assert!(comms[0].synchronize().is_err());
    /// # Ok::<(), nccl::Error>(())
    /// ```
    #[must_use = "this aborts nothing: call `abort` on the handle"]
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.target.state))
    }
}
