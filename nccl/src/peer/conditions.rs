//! What the ranks must have and agree on before they map each other's memory.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use nccl_sys::Library;

use super::all_reduce;
use crate::ffi::device;
use crate::ffi::module::Kernel;
use crate::host::exchange::Exchange;
use crate::os::host;
use crate::types::agreement::groups;
use crate::types::error::Result;
use crate::workarounds::variables::Variables;

/// Loads the kernels, or says why this rank cannot use them. `context` is current.
pub(super) fn prepare(
    library: &Library,
    context: &Arc<CudaContext>,
) -> Result<[Kernel; 4], String> {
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
    all_reduce::load(context).map_err(failed)
}

/// NCCL's windows ignore these variables.
fn forbidding_variable(variables: &Variables) -> Option<String> {
    // Which pairs a lower level allows depends on the topology, which NCCL does not tell.
    let mut all = [("NCCL_P2P_DISABLE", "0"), ("NCCL_P2P_LEVEL", "SYS")].into_iter();
    let (name, _) = all.find(|(name, harmless)| variables.differs_from(name, harmless))?;
    Some(format!("{name} is {}", variables.get(name)))
}

/// The most blocks that this rank's kernel may have, or why the ranks cannot use it. Collective.
pub(super) fn compare(
    trial: &mut Exchange<'_>,
    problem: Option<&String>,
) -> Result<Result<usize, String>> {
    let state = &trial.target.state;
    let (device, failed) = (state.context.cu_device(), trial.failed());
    let (variables, options) = (
        &state.params.variables,
        state.params.settings.sums.to_string(),
    );
    trial.agree(options, "give all ranks the same options")?;
    let host = std::env::var("NCCL_HOSTID").unwrap_or_else(|_| host::name());
    let own = (host, device::uuid(device).map_err(failed)?);
    let all = trial.gather(&own)?;
    if groups(all.iter().map(|(host, _)| host)).len() > 1 {
        return Ok(Err("the ranks are on several hosts".into()));
    }
    // All ranks' blocks must be resident at once, beside those of NCCL's kernels.
    let sharing = all.iter().filter(|other| **other == own).count();
    let blocks = device::multiprocessors(device).map_err(failed)? / (2 * sharing);
    let problem = problem.cloned().or_else(|| forbidding_variable(variables));
    Ok(trial.first_problem(problem)?.map_or(Ok(blocks), Err))
}
