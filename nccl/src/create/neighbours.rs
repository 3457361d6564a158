//! Where a host's GPUs lie, and whether its ranks are in that order.

use cudarc::driver::CudaContext;

use crate::control::Gpu;
use crate::ffi::cuda::DriverResult;
use crate::ffi::device;

pub(super) fn gpu_of(context: &CudaContext) -> DriverResult<Gpu> {
    let address @ [domain, bus, device] = device::pci_address(context.cu_device())?;
    let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/numa_node");
    let numa_node = std::fs::read_to_string(path).ok();
    Ok(Gpu { address, numa_node })
}

/// Whether NCCL's walk of hosts, NUMA nodes and PCI switches surely meets these in rank order.
pub(super) fn are_in_order(gpus: &[(usize, Gpu)]) -> bool {
    let mut nodes = Vec::from_iter(gpus.iter().map(|(_, gpu)| &gpu.numa_node));
    nodes.dedup();
    let comes_back = (1..nodes.len()).any(|index| nodes[..index].contains(&nodes[index]));
    let follows = |one: &(usize, Gpu), next: &(usize, Gpu)| {
        one.0 + 1 == next.0 && one.1.address <= next.1.address
    };
    gpus.is_sorted_by(follows) && !comes_back
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_walk_is_in_order() {
        let in_order = |gpus: &[(usize, i32, &str)]| {
            let gpu = |&(rank, bus, node): &(_, _, &str)| {
                (
                    rank,
                    Gpu {
                        address: [0, bus, 0],
                        numa_node: Some(node.into()),
                    },
                )
            };
            are_in_order(&Vec::from_iter(gpus.iter().map(gpu)))
        };
        assert!(in_order(&[(8, 1, "3"), (9, 2, "3"), (10, 5, "1")]));
        assert!(!in_order(&[(0, 1, "0"), (1, 5, "0"), (2, 2, "0")]));
        assert!(!in_order(&[(0, 1, "0"), (1, 2, "1"), (2, 5, "0")]));
        // Another host's rank stands between them.
        assert!(!in_order(&[(0, 1, "0"), (2, 2, "0")]));
    }
}
