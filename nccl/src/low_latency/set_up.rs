//! The steps of the set-up, in order.

use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::{conditions, self_test, timing};
use crate::block::{Block, MemoryKind};
use crate::ffi::cuda::{self, DriverResult, Span};
use crate::ffi::local_kernels::LocalKernels;
use crate::ffi::mapping::Mapping;
use crate::ffi::memory::zero;
use crate::ffi::peer_kernels::{INBOX_BYTES, MOST_RANKS, PeerKernels, Preparation, capacity};
use crate::host::trial::Trial;
use crate::operations::signature::Kind;
use crate::state::settings::SumSettings;
use crate::state::target::StreamTarget;
use crate::supervise::abort::abort;
use crate::supervise::management::on_helper;
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};

/// A set-up that is to be finished once NCCL has made the communicator.
pub(crate) struct PendingSetUp {
    /// Or why this rank cannot use the peer kernels.
    preparation: Result<Preparation, String>,
    most_blocks: usize,
}

impl PendingSetUp {
    /// Loads the kernels that the settings need. There is nothing to finish without `low_latency`.
    pub(crate) fn begin(
        settings: SumSettings,
        library: &Library,
        context: &Arc<CudaContext>,
        most_blocks: usize,
    ) -> DriverResult<Option<Self>> {
        if settings.low_latency || settings.reproducible {
            cuda::bind(context).and_then(|()| LocalKernels::load(context))?;
        }
        Ok(settings.low_latency.then(|| Self {
            preparation: conditions::prepare(library, context),
            most_blocks,
        }))
    }

    /// Collective. After an error the communicator is aborted.
    pub(crate) fn finish(self, target: &StreamTarget) -> Result<()> {
        let (state, own) = (&target.state, target.clone());
        let paths = on_helper(&[state], Kind::LowLatency.name(), true, move || {
            self.find_paths(own)
        });
        let paths = paths.map_err(|error| abort(state, error))?;
        if state.rank == 0 {
            let is_refused = paths.why_not.is_some() && state.size > 1;
            let level = if is_refused {
                log::Level::Warn
            } else {
                log::Level::Info
            };
            log::log!(level, "all-reduce on {} ranks, {paths}", state.size);
        }
        state.kernels.agreed_paths.get_or_init(|| paths);
        Ok(())
    }

    fn find_paths(self, mut target: StreamTarget) -> Result<AllReducePaths> {
        let state = Arc::clone(&target.state);
        let is_reproducible = state.params.settings.sums.reproducible;
        let fall_back = |reason| AllReducePaths::without_peer_kernels(is_reproducible, reason);
        if !(2..=MOST_RANKS).contains(&state.size) {
            let size = state.size;
            return Ok(fall_back(format!(
                "our kernels take 2 to {MOST_RANKS} ranks, not {size}"
            )));
        }
        let trial = &mut Trial::begin(&mut target, Kind::LowLatency, Location::caller())?;
        let blocks = match conditions::compare(trial, self.preparation.as_ref().err())? {
            Ok(blocks) => blocks.min(self.most_blocks),
            Err(reason) => return Ok(fall_back(reason)),
        };
        let preparation = self
            .preparation
            .map_err(|reason| trial.origin().invalid(reason))?;
        let mapped = map_inboxes(trial)?.map(|inboxes| {
            // SAFETY: each rank zeroed its inbox before it registered it, and has no other use for it.
            let peer = unsafe { PeerKernels::new(preparation, inboxes, state.rank, blocks) };
            state.kernels.peer.get_or_init(|| peer);
        });
        let mut agreed = trial.agree(mapped.err())?;
        if agreed.is_ok() {
            let problem = self_test::run(trial)?;
            agreed = trial.agree(problem)?;
        }
        match agreed {
            Ok(()) => choose_sizes(trial),
            Err(reason) => Ok(fall_back(reason)),
        }
    }
}

/// NCCL passes the memory between the ranks as a window. But its abort unmaps that without waiting
/// for our kernels, so they use a second mapping.
fn map_inboxes(trial: &Trial<'_>) -> Result<Result<Mapping, String>> {
    let state = trial.state();
    let mut block = Block::new(state, INBOX_BYTES)?;
    let mut map = || {
        let (address, bytes) = (block.address, INBOX_BYTES);
        // SAFETY: the block is so long, and is released behind this stream.
        unsafe { zero(Span { address, bytes }, trial.stream()) }.map_err(trial.failed())?;
        trial.synchronize()?;
        block.register(state, MemoryKind::Window)?;
        let starts = (0..state.size).map(|rank| block.peer_address(state, rank));
        let Some(starts) = starts.collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(Err(
                "NCCL gives the GPUs no direct access to each other".into()
            ));
        };
        let mapping = Mapping::new(&starts, INBOX_BYTES);
        Ok(mapping.map_err(|error| format!("the peers' memory cannot be mapped: {error}")))
    };
    let mapping = map();
    // Deregistering now could wait for the next kernel of a faster rank on this GPU.
    block.release(trial.target(), true, false);
    mapping
}

fn choose_sizes(trial: &mut Trial<'_>) -> Result<AllReducePaths> {
    let (settings, ranks) = (trial.state().params.settings.sums, trial.state().size);
    let most = capacity(AllReducePath::TwoShot, ranks);
    let (one_shot_bytes, faster_to) = match settings.forces_two_shot {
        Some(true) => (0, most),
        Some(false) => (capacity(AllReducePath::OneShot, ranks), most),
        None => timing::crossovers(trial)?,
    };
    // The ordered path is two of NCCL's calls, so it is never the faster.
    let two_shot_bytes = if settings.reproducible {
        most
    } else {
        faster_to
    };
    Ok(AllReducePaths {
        one_shot_bytes: one_shot_bytes.min(two_shot_bytes),
        two_shot_bytes,
        is_reproducible: settings.reproducible,
        why_not: (two_shot_bytes == 0).then(|| "NCCL was faster when both were timed".into()),
    })
}
