//! Making the second NCCL communicator, which carries only the messages of large ordered sums.
//!
//! NCCL pairs the messages between two ranks by their order. On the program's own communicator, a sum's
//! would be paired with any send that is still waiting for its receive.
#![allow(unsafe_code)]

use std::panic::Location;
use std::sync::Arc;

use super::used_ids::ids_repeat;
use crate::comm::Comm;
use crate::comm::config::RawConfig;
use crate::feature::Features;
use crate::ffi::comm::{OwnedComm, init_rank, none_made};
use crate::ffi::nccl::{call, int};
use crate::host::exchange::Exchange;
use crate::operations::signature::Kind;
use crate::peer::Peer;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::state::target::StreamTarget;
use crate::supervise::abort::abort;
use crate::supervise::management::{Step, await_child, manage, on_helper};
use crate::types::error::Result;
use crate::types::reduction::ReduceOp::Min;
use crate::types::unique_id::UniqueId;

const NAME: &str = Kind::Reproducible.name();

/// How a rank can make it, from the worst way to the best.
const NOT_AT_ALL: u8 = 0;
const BY_ID: u8 = 1;
const BY_SPLIT: u8 = 2;

/// Collective, if any sum takes the ordered path. After an error the communicator is aborted.
pub(super) fn add(comm: &Comm) -> Result<()> {
    let (state, config) = (&comm.target.state, &comm.settings().config);
    if state.size == 1 || !state.kernels.paths().has_ordered() {
        return Ok(());
    }
    // A child that shares resources shares the connections too.
    let can_split = state.library.api().ncclCommSplit.is_some()
        && !config.may_share("split_share", &state.params.variables);
    let own_way = match (can_split, ids_repeat()) {
        (true, _) => BY_SPLIT,
        (false, false) => BY_ID,
        (false, true) => NOT_AT_ALL,
    };
    let add = || {
        let config = config.to_raw(state.caller(NAME), state.params.settings.nonblocking)?;
        let own = comm.target.clone();
        let (way, id) = on_helper(&[state], Step::new(NAME), move || agree(own, own_way))?;
        if way == NOT_AT_ALL {
            return Ok(());
        }
        let step = Step::new(NAME).on_all_ranks();
        manage(state, step, |state, guard| {
            make(state, guard, id, config.for_messages())
        })
    };
    add().map_err(|error| abort(state, error))
}

/// The best way that all ranks have, and its id if it takes one.
fn agree(mut target: StreamTarget, own_way: u8) -> Result<(u8, Option<UniqueId>)> {
    let (state, mut way) = (Arc::clone(&target.state), [own_way]);
    let mut trial = Exchange::for_trials(&mut target, Kind::Reproducible, Location::caller())?;
    trial.all_reduce(&mut way, Min)?;
    if way != [BY_ID] {
        return Ok((way[0], None));
    }
    let own = (state.rank == 0).then(|| state.caller(NAME).unique_id());
    let mut ids = trial.gather(&own.transpose()?.map(|id| id.to_string()))?;
    Ok((BY_ID, Some(ids.swap_remove(0).unwrap_or_default().parse()?)))
}

fn make(
    state: &CommState,
    guard: &mut HandleGuard<'_>,
    id: Option<UniqueId>,
    mut config: RawConfig,
) -> Result<()> {
    let (caller, config) = (state.caller(NAME), config.as_mut_ptr());
    let start = |slot| {
        if let Some(id) = &id {
            // SAFETY: the slot is `OwnedComm::make`'s, and the config outlives that call.
            return unsafe { init_rank(caller, slot, id, (state.rank, state.size), config) };
        }
        let first = state.handle(guard, NAME)?.raw();
        // SAFETY: as above, and the first handle is locked.
        let started =
            unsafe { call!(caller, ?ncclCommSplit(first, 0, int(state.rank), slot, config)) };
        await_child(state, guard, NAME, started)
    };
    // SAFETY: an init fills the slot before it returns, and `start` outlasts the worker of a split.
    let made = unsafe { OwnedComm::make(caller, start, || state.require_alive(NAME)) }?;
    let (second, _) = made.ok_or_else(|| none_made(caller.origin))?;
    // An abort that has begun meanwhile waits for the lock, and so ends this one too.
    state.set_second(guard, second);
    Features::get::<Peer>(state).use_second();
    Ok(())
}
