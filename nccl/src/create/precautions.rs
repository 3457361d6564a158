//! The cures for NCCL's faults that belong to making a communicator.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::neighbours::{self, Gpu, Neighbours};
use crate::ffi::nccl::{Caller, may_have_read_infiniband_variables};
use crate::ffi::pool::share_pools;
use crate::os::environment::set_defaults;
use crate::state::comm_state::CommParams;
use crate::types::error::{Error, Result};
use crate::workarounds::{Fault, Workarounds};

const RELAXED_ORDERING: &str = "NCCL_IB_PCI_RELAXED_ORDERING";

/// Those that were begun before NCCL's init, and end after it.
#[derive(Default)]
pub(super) struct Precautions {
    neighbours: Option<Neighbours>,
    /// NCCL reorders writes to the network, or may.
    has_relaxed_ordering: bool,
}

impl Precautions {
    pub(super) fn before(
        caller: Caller,
        params: &CommParams,
        context: &Arc<CudaContext>,
        workarounds: Workarounds,
    ) -> Result<Self> {
        for fault in [Fault::CollNet, Fault::WindowKernelsOnPlainMemory] {
            if workarounds.has(fault) {
                return Err(refusal(caller, fault));
            }
        }
        if workarounds.has(Fault::WritesToPeerPools) {
            share_pools(context);
        }
        let mut has_relaxed_ordering = workarounds.has(Fault::RelaxedOrdering);
        if has_relaxed_ordering && params.variables.get(RELAXED_ORDERING).is_empty() {
            if !may_have_read_infiniband_variables() {
                set_defaults(&[(RELAXED_ORDERING, "0")]);
            }
            // Another rank's thread may have been in time.
            has_relaxed_ordering =
                std::env::var_os(RELAXED_ORDERING).is_none_or(|value| value != "0");
        }
        // With NCCL 2.18.1 all ranks join, since it may be too late on only some.
        let asks = workarounds.has(Fault::NvlsOrder)
            || Fault::RelaxedOrdering.is_in(caller.library.version());
        let neighbours = params.identity.filter(|_| asks).map(Neighbours::join);
        Ok(Self {
            neighbours: neighbours.and_then(|joined| joined.ok()),
            has_relaxed_ordering,
        })
    }

    /// Returns the `workarounds` that this rank, of so many, turns out to need.
    pub(super) fn after(
        &mut self,
        caller: Caller,
        context: &CudaContext,
        (rank, size): (usize, usize),
        workarounds: Workarounds,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Workarounds> {
        let mut gpus = Vec::new();
        if let Some(neighbours) = self.neighbours.take() {
            let own = Gpu::of(rank, context).map_err(|error| caller.origin.cuda(error))?;
            gpus = neighbours.exchange(&own, keep_waiting)?;
        }
        let are_all_here = gpus.len() == size || size == 1;
        if self.has_relaxed_ordering && !are_all_here {
            return Err(refusal(caller, Fault::RelaxedOrdering));
        }
        let is_permuted = workarounds.has(Fault::NvlsOrder) && !neighbours::are_in_order(&gpus);
        // The ranks of other hosts cannot know, and so would not make the same calls.
        if is_permuted
            && !are_all_here
            && workarounds.has(Fault::NvlsOrderBetweenHosts)
            && has_multi_node_nvlink()
        {
            return Err(refusal(caller, Fault::NvlsOrderBetweenHosts));
        }
        Ok(match is_permuted && are_all_here {
            true => workarounds,
            false => workarounds.without(Fault::NvlsOrder),
        })
    }
}

/// NCCL can use it only with one of these.
fn has_multi_node_nvlink() -> bool {
    std::fs::read_dir("/dev/nvidia-caps-imex-channels").is_ok_and(|mut all| all.next().is_some())
}

fn refusal(caller: Caller, fault: Fault) -> Error {
    caller
        .origin
        .invalid(fault.explain(caller.library.version()))
}
