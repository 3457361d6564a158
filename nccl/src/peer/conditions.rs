//! What the ranks must have and agree on before they map each other's memory.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::distance;
use super::launcher::{self, Kernels};
use crate::ffi::device;
use crate::host::exchange::Exchange;
use crate::os::host;
use crate::types::agreement::groups;
use crate::types::error::Result;

/// Loads the kernels, or says why this rank cannot use them. `context` is current.
pub(super) fn prepare(library: &Library, context: &Arc<CudaContext>) -> Result<Kernels, String> {
    if library.api().ncclGetPeerDevicePointer.is_none() {
        let loaded = library.version();
        return Err(format!(
            "NCCL {loaded} gives no peer addresses, which needs 2.29.2"
        ));
    }
    let failed = |error| format!("the kernels did not load: {error}");
    if device::major_capability(context.cu_device()).map_err(failed)? < 8 {
        return Err("the GPU is older than Ampere".into());
    }
    launcher::load(context).map_err(failed)
}

/// The most blocks that the ranks' kernels may have, or why they cannot be used. Collective.
pub(super) fn compare(
    trial: &mut Exchange<'_>,
    problem: Option<&String>,
    most_blocks: usize,
) -> Result<Result<usize, String>> {
    let state = &trial.target.state;
    let (device, failed) = (state.context.cu_device(), trial.failed());
    let (variables, options) = (
        &state.params.variables,
        state.params.settings.sums.to_string(),
    );
    trial.agree(options, "give all ranks the same options")?;
    let host = std::env::var("NCCL_HOSTID").unwrap_or_else(|_| host::name());
    let own = (
        host,
        device::uuid(device).map_err(failed)?,
        device::pci_address(device).map_err(failed)?,
    );
    let all = trial.gather(&own)?;
    if groups(all.iter().map(|(host, ..)| host)).len() > 1 {
        return Ok(Err("the ranks are on several hosts".into()));
    }
    // All ranks' blocks must be resident at once, beside those of NCCL's kernels.
    let sharing = all.iter().filter(|other| **other == own).count();
    let blocks = device::multiprocessors(device).map_err(failed)? / (2 * sharing);
    let blocks = trial
        .gather(&blocks.min(most_blocks))?
        .into_iter()
        .fold(usize::MAX, usize::min);
    let addresses = Vec::from_iter(all.iter().map(|(.., address)| *address));
    let problem = problem
        .cloned()
        .or_else(|| distance::check(variables, own.2, &addresses).err());
    Ok(trial.first_problem(problem)?.map_or(Ok(blocks), Err))
}
