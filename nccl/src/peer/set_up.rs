//! The steps of the set-up, in order.

use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::feature::Peer;
use super::inboxes::{Inboxes, MOST_RANKS};
use super::launcher::{INBOX_BYTES, Launcher};
use super::local::LocalKernels;
use super::trial::Collective;
use super::{conditions, self_test, sizes, trial};
use crate::comm::Comm;
use crate::feature::Features;
use crate::ffi::cuda::DriverResult;
use crate::ffi::mapping::Mapping;
use crate::ffi::memory::fill;
use crate::host::exchange::Exchange;
use crate::memory::block::{Block, MemoryKind, Users};
use crate::operations::signature::Kind;
use crate::scratch::words;
use crate::state::settings::SumSettings;
use crate::state::target::StreamTarget;
use crate::supervise::abort::abort;
use crate::supervise::management::{Step, on_helper};
use crate::types::error::Result;
use crate::types::paths::AllReducePaths;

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
        log::log!(level, "on {} ranks, {paths}", state.size);
    }
    Features::get::<Peer>(state)
        .agreed_paths
        .get_or_init(|| paths);
    Ok(())
}

fn find_paths(mut target: StreamTarget, most_blocks: usize) -> Result<AllReducePaths> {
    let state = Arc::clone(&target.state);
    let fall_back = |reason| Ok(AllReducePaths::new(state.is_reproducible, Some(reason)));
    if !(2..=MOST_RANKS).contains(&state.size) {
        return fall_back(format!(
            "our kernels take 2 to {MOST_RANKS} ranks, not {}",
            state.size
        ));
    }
    let trial = &mut Exchange::for_trials(&mut target, Kind::LowLatency, Location::caller())?;
    let kernels = conditions::prepare(state.library, &state.context);
    let blocks = match conditions::compare(trial, kernels.as_ref().err(), most_blocks)? {
        Ok(blocks) => blocks,
        Err(reason) => return fall_back(reason),
    };
    let kernels = kernels.map_err(|reason| trial.origin().invalid(reason))?;
    let problem = match map_inboxes(trial)? {
        Ok(mapping) => {
            let words = words::take(&state.context).map_err(trial.failed())?;
            let inboxes = Inboxes::new(mapping, state.rank, words);
            // SAFETY: each rank zeroed its inbox before it registered it, and has no other use for it.
            // They have agreed on the blocks.
            let launcher = unsafe { Launcher::new(kernels, inboxes, blocks) };
            Features::get::<Peer>(&state)
                .launcher
                .get_or_init(|| launcher);
            Features::join_launches::<Peer>(&state);
            trial.first_problem(None)?
        }
        Err(problem) => trial.first_problem(Some(problem))?,
    };
    if let Some(problem) = problem {
        return fall_back(problem);
    }
    let (collectives, window) = (Collective::comparable(trial)?, trial::window(trial));
    let own = self_test::run(trial, collectives, window)?;
    let paths = match trial.first_problem(own)? {
        Some(problem) => fall_back(problem),
        None => (sizes::choose(trial, collectives, window)).map(|paths| AllReducePaths {
            have_passed: true,
            ..paths
        }),
    };
    // SAFETY: it owns no mapping.
    unsafe { state.kernels.remove_window(window.address) };
    paths
}

/// NCCL passes the memory between the ranks as a window.
fn map_inboxes(trial: &Exchange<'_>) -> Result<Result<Mapping, String>> {
    let state = &trial.target.state;
    let mut block = Block::new(state, INBOX_BYTES)?;
    let mut map = || {
        // SAFETY: the block is so long, and is released behind this stream.
        unsafe { fill(block.span, 0, trial.target.stream()) }.map_err(trial.failed())?;
        trial.synchronize()?;
        block.register(state, MemoryKind::Window, Users::OwnKernels)?;
        block.map(state)
    };
    let mapping = map();
    // Deregistering now could wait for the next kernel of a faster rank on this GPU.
    block.release(trial.target, true, false);
    mapping
}
