//! The cures for NCCL's faults that belong to making a communicator.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::neighbours;
use crate::control::Gpu;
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
        Ok(Self {
            has_relaxed_ordering,
        })
    }

    /// Returns the `workarounds` that a rank of so many turns out to need. `gpus` are this host's.
    pub(super) fn after(
        &self,
        caller: Caller,
        gpus: &[(usize, Gpu)],
        size: usize,
        workarounds: Workarounds,
    ) -> Result<Workarounds> {
        let has_relaxed_ordering = self.has_relaxed_ordering;
        settle(
            workarounds,
            gpus,
            size,
            has_relaxed_ordering,
            has_multi_node_nvlink,
        )
        .map_err(|fault| refusal(caller, fault))
    }
}

/// `gpus` are this host's. The error is a fault that cannot be cured.
fn settle(
    workarounds: Workarounds,
    gpus: &[(usize, Gpu)],
    size: usize,
    has_relaxed_ordering: bool,
    has_multi_node_nvlink: fn() -> bool,
) -> Result<Workarounds, Fault> {
    let is_permuted = workarounds.has(Fault::NvlsOrder) && !neighbours::are_in_order(gpus);
    if gpus.len() == size || size == 1 {
        if is_permuted {
            return Ok(workarounds);
        }
    } else if has_relaxed_ordering {
        return Err(Fault::RelaxedOrdering);
    } else if is_permuted
        && workarounds.has(Fault::NvlsOrderBetweenHosts)
        && has_multi_node_nvlink()
    {
        // The ranks of other hosts cannot know, and so would not make the same calls.
        return Err(Fault::NvlsOrderBetweenHosts);
    }
    Ok(workarounds.without(Fault::NvlsOrder))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workarounds::Setup;

    #[test]
    fn only_gpus_out_of_order_change_or_refuse_anything() {
        let workarounds = Workarounds::resolve(&Setup {
            version: nccl_sys::Version::new(2, 30, 7),
            ranks: 4,
            gpu: 9,
            has_multicast: true,
            variables: &Default::default(),
            is_borrowed: false,
            may_ask_for_copy_engines: false,
        });
        let avoids_nvls = |buses: &[i32], has_nvlink: fn() -> bool| {
            let gpu = |(rank, &bus)| {
                (
                    rank,
                    Gpu {
                        address: [0, bus, 0],
                        numa_node: None,
                    },
                )
            };
            let gpus = Vec::from_iter(buses.iter().enumerate().map(gpu));
            settle(workarounds, &gpus, 4, false, has_nvlink).map(|left| left.has(Fault::NvlsOrder))
        };
        assert_eq!(avoids_nvls(&[1, 2, 3, 4], || true), Ok(false));
        assert_eq!(avoids_nvls(&[1, 3, 2, 4], || true), Ok(true));
        // Two of the ranks are on another host.
        assert_eq!(avoids_nvls(&[1, 2], || true), Ok(false));
        assert_eq!(avoids_nvls(&[2, 1], || false), Ok(false));
        assert_eq!(
            avoids_nvls(&[2, 1], || true),
            Err(Fault::NvlsOrderBetweenHosts)
        );
    }
}
