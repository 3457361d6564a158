//! The steps of the set-up, in order.

use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::all_reduce::{AllReduceKernel, INBOX_BYTES, MOST_RANKS, capacity};
use super::feature::Peer;
use super::inboxes::Inboxes;
use super::local::LocalKernels;
use super::{conditions, self_test, timing};
use crate::comm::Comm;
use crate::feature::Features;
use crate::ffi::cuda::DriverResult;
use crate::ffi::mapping::Mapping;
use crate::ffi::memory::zero;
use crate::host::exchange::Exchange;
use crate::memory::block::{Block, MemoryKind};
use crate::operations::signature::Kind;
use crate::scratch::words;
use crate::state::settings::SumSettings;
use crate::state::target::StreamTarget;
use crate::supervise::abort::abort;
use crate::supervise::management::{Step, on_helper};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};

/// Loads the kernels that the settings need. `context` is current.
pub(crate) fn load(
    settings: SumSettings,
    library: &Library,
    context: &Arc<CudaContext>,
) -> DriverResult<()> {
    if settings.low_latency || settings.reproducible {
        LocalKernels::load(context)?;
    }
    if settings.low_latency {
        // The set-up tells the other ranks of a problem.
        drop(conditions::prepare(library, context));
    }
    Ok(())
}

/// Collective, with `low_latency`. After an error the communicator is aborted.
pub(crate) fn set_up(comm: &Comm) -> Result<()> {
    let (state, own) = (&comm.target.state, comm.target.clone());
    if !state.params.settings.sums.low_latency {
        return Ok(());
    }
    let most_blocks = comm.settings().config.most_blocks(&state.params.variables);
    let paths = on_helper(&[state], Step::new(Kind::LowLatency.name()), move || {
        find_paths(own, most_blocks)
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
    Features::get::<Peer>(state)
        .agreed_paths
        .get_or_init(|| paths);
    Ok(())
}

fn find_paths(mut target: StreamTarget, most_blocks: usize) -> Result<AllReducePaths> {
    let state = Arc::clone(&target.state);
    let fall_back = |reason| {
        Ok(AllReducePaths::without_peer_kernels(
            state.is_reproducible,
            reason,
        ))
    };
    if !(2..=MOST_RANKS).contains(&state.size) {
        return fall_back(format!(
            "our kernels take 2 to {MOST_RANKS} ranks, not {}",
            state.size
        ));
    }
    let trial = &mut Exchange::for_trials(&mut target, Kind::LowLatency, Location::caller())?;
    let kernels = conditions::prepare(state.library, &state.context);
    let blocks = match conditions::compare(trial, kernels.as_ref().err())? {
        Ok(blocks) => blocks.min(most_blocks),
        Err(reason) => return fall_back(reason),
    };
    let kernels = kernels.map_err(|reason| trial.origin().invalid(reason))?;
    let mut problem = match map_inboxes(trial)? {
        Ok(mapping) => {
            let words = words::take(&state.context).map_err(trial.failed())?;
            let inboxes = Inboxes::new(mapping, state.rank, words);
            // SAFETY: each rank zeroed its inbox before it registered it, and has no other use for it.
            let kernel = unsafe { AllReduceKernel::new(kernels, inboxes, blocks) };
            Features::get::<Peer>(&state)
                .all_reduce
                .get_or_init(|| kernel);
            Features::join_launches::<Peer>(&state);
            trial.first_problem(None)?
        }
        Err(problem) => trial.first_problem(Some(problem))?,
    };
    if problem.is_none() {
        let own = self_test::run(trial)?;
        problem = trial.first_problem(own)?;
    }
    problem.map_or_else(|| choose_sizes(trial), fall_back)
}

/// NCCL passes the memory between the ranks as a window. But its abort unmaps that without waiting
/// for our kernels, so they use a second mapping.
fn map_inboxes(trial: &Exchange<'_>) -> Result<Result<Mapping, String>> {
    let state = &trial.target.state;
    let mut block = Block::new(state, INBOX_BYTES)?;
    let mut map = || {
        // SAFETY: the block is so long, and is released behind this stream.
        unsafe { zero(block.span, trial.target.stream()) }.map_err(trial.failed())?;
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
    block.release(trial.target, true, false);
    mapping
}

fn choose_sizes(trial: &mut Exchange<'_>) -> Result<AllReducePaths> {
    let (settings, ranks) = (
        trial.target.state.params.settings.sums,
        trial.target.state.size,
    );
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
