//! Making communicators under the deadline: from an id, or from a parent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::CudaStream;
use nccl_sys::ncclResult_t;

use super::features;
use super::pending::{Derive, Join, PendingComm};
use super::used_ids::{JoinedRanks, mark_formed};
use crate::comm::{Comm, CommBuilder};
use crate::ffi::comm::none_made;
use crate::os::clock::Timestamp;
use crate::os::deadline::Deadline;
use crate::os::{helper, host};
use crate::supervise::abort::abort_because;
use crate::supervise::management::{Step, manage};
use crate::types::digest::Digest;
use crate::types::error::{Error, Origin, Result};
use crate::types::ranks::check_size;
use crate::types::unique_id::UniqueId;

/// A rank that this process takes.
pub(super) struct LocalRank {
    pub stream: Arc<CudaStream>,
    pub rank: usize,
}

pub(super) struct ChildParams {
    pub operation: &'static str,
    pub how: Derive,
    /// The same on all ranks of the child, if this rank is one.
    pub identity: Option<Digest>,
    pub shares_resources: bool,
}

/// Makes a communicator from `parent`, on that handle's stream.
pub(super) fn derive(
    parent: &Comm,
    builder: &CommBuilder,
    child: ChildParams,
) -> Result<Option<Comm>> {
    let (state, stream) = (&parent.target.state, Arc::clone(parent.stream()));
    state.same_device(child.operation, "stream", stream.context())?;
    let origin = state.origin(child.operation);
    let mut pending = PendingComm::new(origin, &parent.for_child(builder), stream, child.identity)?;
    if child.shares_resources {
        pending.share_resources_of(state);
    }
    // Only a grown communicator is named after an id.
    let id = child
        .identity
        .filter(|_| matches!(child.how, Derive::Grow { .. }));
    let mut step = Step::of(&parent.target, child.operation);
    if !matches!(child.how, Derive::Shrink { .. }) {
        step = step.on_all_ranks();
    }
    manage(state, step, move |parent, guard| {
        pending.derive(child.how, parent, guard)
    })
    .inspect(|_| mark_formed(id.as_slice()))?
    // This launches, so the parent's handle must be unlocked: the child may share its lock.
    .map(features::set_up)
    .transpose()
}

/// Joins as each of `ranks`, on a thread each.
pub(super) fn join(
    operation: &'static str,
    builder: &CommBuilder,
    how: &Join,
    ranks: Vec<LocalRank>,
    size: usize,
) -> Result<Vec<Comm>> {
    let mut origin = Origin::new(operation);
    origin.rank = ranks.first().map(|local| local.rank);
    check_size(origin, size)?;
    let ids = how.ids();
    let digests = Arc::<[_]>::from_iter(ids.iter().map(UniqueId::digest));
    let (id, identity) = (&ids[0], digests[0]);
    let mut all = Vec::new();
    for LocalRank { stream, rank } in ranks {
        Origin::new(operation).rank_below("rank", rank, size)?;
        let mut pending =
            PendingComm::new(Origin::on(operation, rank), builder, stream, Some(identity))?;
        pending.params.differences = id.differences.clone();
        all.push((pending, rank));
    }
    let Some((first, _)) = all.first() else {
        return Err(origin.invalid("it needs at least one stream"));
    };
    let (timeout, version) = (
        first.params.settings.timeout,
        first.caller.library.version(),
    );
    let device = first.stream.context().ordinal();
    let ranks = all.iter().map(|(_, rank)| *rank).collect();
    let _joined = JoinedRanks::new(origin, &digests, ranks, size)?;

    let is_abandoned = Arc::new(AtomicBool::new(false));
    let jobs = all.into_iter().map(|(pending, rank)| {
        let (how, is_abandoned) = (how.clone(), Arc::clone(&is_abandoned));
        let digests = Arc::clone(&digests);
        move || {
            let give_up = || is_abandoned.load(Ordering::Relaxed);
            let comm = pending.join(&how, (rank, size), give_up)?;
            let comm =
                features::set_up(comm.ok_or_else(|| none_made(Origin::on(operation, rank)))?)?;
            mark_formed(&digests);
            if give_up() {
                abort_because(&comm.target.state, "nobody waits for it any more");
            }
            Ok(comm)
        }
    });
    let deadline = Deadline::after(timeout);
    let comms = helper::run_all(|| deadline.has_passed(), jobs);
    is_abandoned.store(!matches!(comms, Ok(Some(_))), Ordering::Relaxed);
    let comms =
        comms.map_err(|error| explain_shared_gpu(error.fatal()).quoting(&id.differences))?;
    comms.ok_or_else(|| Error::Timeout {
        origin,
        diagnosis: format!(
            "timed out after {:?} waiting for all {size} ranks to join (GPU {device}, NCCL {version})\n  \
             what to try:\n    \
             - see whether another rank crashed or never started\n    \
             - give every rank the same fresh id and size, and a rank of its own\n    \
             - set NCCL_DEBUG=INFO, and NCCL_SOCKET_IFNAME if it shows the wrong network\n    \
             - if the job is only slow, raise NCCL_RS_TIMEOUT\n  \
             seen on: host {}, {}",
            timeout.unwrap_or_default(),
            host::name(),
            Timestamp::now()
        ),
    }.quoting(&id.differences))
}

fn explain_shared_gpu(mut error: Error) -> Error {
    if let Error::Nccl { code, explanation, .. } = &mut error
        // NCCL 2.15 calls it an internal error, and 2.12 gives no warning to go by.
        && (explanation.contains("Duplicate GPU")
            || *code == ncclResult_t::ncclInvalidUsage.0
                && (explanation.contains(" GPU") || !explanation.contains("last warning")))
    {
        *explanation += "\nNCCL refuses two ranks on one GPU. Give each rank its own. For tests, \
            NCCL_MULTI_RANK_GPU_ENABLE=1 allows it from NCCL 2.30.3, and so does any version with \
            a different NCCL_HOSTID in each rank's process (add NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1)";
    }
    error
}
