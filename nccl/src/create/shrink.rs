//! Cancelling a communicator's work, and making one of fewer ranks.

use super::pending::Derive;
use super::start::{ChildParams, derive};
use crate::comm::Comm;
use crate::ffi::comm::none_made;
use crate::supervise::management::{mark_revoked, revoke};
use crate::supervise::wait::Wait;
use crate::types::digest::Digest;
use crate::types::error::{Error, Result};
use crate::types::ranks::ascending;

const SHRINK: &str = "shrink";

impl Comm {
    /// Cancels this rank's unfinished calls, whose buffers then hold garbage, and refuses new ones
    /// (NCCL 2.28.7). Unlike an aborted communicator, it can still be [shrunk](Self::shrink) or
    /// [split](Self::split).
    ///
    /// Waits give [`Error::Revoked`], here and on the other ranks, whose kernels run on until they revoke,
    /// shrink or drop. Recorded graphs are destroyed.
    /// It returns once this host's have revoked too, or are dead, so each rank needs a thread of its own.
    /// Calling it again does nothing.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or if the communicator is dead, borrowed or
    /// shares its resources, as through `split_share`, `shrink_share` or `NCCL_COMM_*_SHARE_RESOURCES`. A
    /// timeout or a failure inside NCCL aborts it.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        self.target.require_deadline("revoke")?;
        revoke(&self.target.state)
    }

    /// Makes a communicator of all ranks but `excluded`, in their old order (NCCL 2.27). Collective
    /// among the ranks that stay, which pass the same list.
    ///
    /// It waits for this communicator's work first, or cancels it if the communicator is revoked.
    /// The child has this handle's stream and this communicator's options. This one stays usable.
    ///
    /// NCCL cannot shrink after losing a connection to another host. That happens when a rank there dies, and
    /// can when it revokes well before this one. Call [`regroup`](Self::regroup) on that error.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(3).unwrap(); spawn_threads(|comm| {
    /// // Of three ranks, rank 1 leaves.
    /// if comm.rank() != 1 {
    ///     let rest = comm.shrink(&[1])?;
    ///     assert_eq!((rest.rank(), rest.size()), (comm.rank() / 2, 2));
    /// }
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Unsupported`], and those of [`synchronize`](Self::synchronize). A list that is
    /// empty, repeats a rank, or names this rank or one out of range changes nothing.
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        let excluded = self.check_excluded(excluded)?;
        self.target.refuse_capture(SHRINK)?;
        let state = &self.target.state;
        match (state.require_ready(SHRINK)).and_then(|()| Wait::for_calls(state, SHRINK).block()) {
            Ok(()) => self.derive_without(excluded, false),
            Err(Error::Revoked { .. }) => self.derive_without(excluded, true),
            Err(error) => Err(error),
        }
    }

    /// As [`shrink`](Self::shrink), but cancels this communicator's unfinished calls, whose buffers
    /// then hold garbage, and leaves it [revoked](Self::revoke). It too needs only NCCL 2.27.
    ///
    /// # Errors
    /// As [`shrink`](Self::shrink) and [`revoke`](Self::revoke).
    #[doc(alias = "NCCL_SHRINK_ABORT")]
    pub fn revoke_and_shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.derive_without(self.check_excluded(excluded)?, true)
    }

    /// NCCL checks neither range nor duplicates, and sorts the list in place.
    fn check_excluded(&self, excluded: &[usize]) -> Result<Vec<usize>> {
        let caller = self.target.state.caller(SHRINK);
        caller.require("ncclCommShrink")?;
        self.target.require_deadline(SHRINK)?;
        let excluded = ascending(caller.origin, "excluded", excluded, self.size())?;
        if excluded.contains(&self.rank()) {
            let problem = "`excluded` holds this rank. Only the ranks that stay make the call";
            return Err(caller.origin.invalid(problem));
        }
        Ok(excluded)
    }

    fn derive_without(&self, excluded: Vec<usize>, cancels: bool) -> Result<Self> {
        let (state, config) = (&self.target.state, &self.settings().config);
        if cancels {
            mark_revoked(state, SHRINK)?;
        }
        let child = ChildParams {
            operation: SHRINK,
            identity: self.identity_without(&excluded),
            how: Derive::Shrink { excluded, cancels },
            shares_resources: !cancels && config.may_share("shrink_share", &state.params.variables),
        };
        let child = derive(self, self.settings(), child)?;
        (child.ok_or_else(|| none_made(state.origin(SHRINK)))?).connected_if_spawned()
    }

    /// The excluded ranks do not see a shrink, so it cannot count among the parent's splits.
    fn identity_without(&self, excluded: &[usize]) -> Option<Digest> {
        let base = self.target.state.params.identity?.bytes(SHRINK.as_bytes());
        let identity = excluded.iter().fold(base, |sum, &rank| sum.number(rank));
        Some(identity.bytes(b"#").number(self.count(identity)))
    }
}
