//! Which features a communicator has. A new one is added here, and nowhere in the core.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::second;
use crate::comm::Comm;
use crate::diagnostics::checking::Checking;
use crate::diagnostics::profile::Profile;
use crate::experts::BadIds;
use crate::feature::{Feature, Features};
use crate::ffi::cuda::DriverResult;
use crate::fusion::Fusion;
use crate::graph::Graphs;
use crate::memory::Memory;
use crate::peer::{self, Peer};
use crate::scratch::words;
use crate::state::comm_state::CommState;
use crate::state::settings::Settings;
use crate::types::error::Result;
use crate::workarounds::{Fault, Workarounds};

/// Loads and allocates ahead what they will take. `context` is current.
pub(super) fn load(
    settings: &Settings,
    library: &Library,
    context: &Arc<CudaContext>,
    workarounds: Workarounds,
) -> DriverResult<()> {
    words::reserve(context)?;
    Memory::new(context, workarounds)?;
    peer::load(settings.sums, library, context)
}

/// The context is current.
pub(super) fn attach(state: &mut CommState, graphs: Graphs, peer: Arc<Peer>) -> Result<()> {
    let (settings, orders_replays) = (&state.params.settings, graphs.orders_replays());
    let memory = Memory::new(&state.context, state.workarounds)?;
    // Graphs and memory refuse what they must before checking mode tells the peers of a call.
    let mut all: Vec<Arc<dyn Feature>> = vec![Arc::new(graphs), Arc::new(memory)];
    if settings.check {
        all.push(Arc::new(Checking));
    }
    all.extend([
        Arc::new(Fusion::default()) as _,
        peer as _,
        Arc::new(BadIds::default()) as _,
    ]);
    // Last, so that it times none of the others' waits.
    if let Some(dir) = &settings.profile_dir {
        all.push(Arc::new(Profile::new(dir, state)?));
    }
    state.features.0 = Box::new(Features(all));
    Features::join_launches::<Checking>(state);
    Features::join_launches::<Profile>(state);
    if orders_replays {
        Features::join_launches::<Graphs>(state);
    }
    if state.workarounds.has(Fault::MisalignedLl128) {
        Features::join_launches::<Memory>(state);
    }
    Ok(())
}

/// The steps that need a working communicator. Collective.
pub(super) fn set_up(comm: Comm) -> Result<Comm> {
    peer::set_up(&comm)?;
    second::add(&comm).map(|()| comm)
}
