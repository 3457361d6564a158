//! Finding which ranks are on this host, and on which GPUs. It takes no NCCL call, which a peer of
//! another binding would not answer.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};

use cudarc::driver::CudaContext;
use serde::{Deserialize, Serialize};

use crate::ffi::cuda::DriverResult;
use crate::ffi::device;
use crate::os::backoff::Backoff;
use crate::os::exit::TemporaryName;
use crate::os::shared_file;
use crate::types::digest::Digest;
use crate::types::error::{Error, Result};

const JOINED: &str = "joined";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Gpu {
    pub rank: usize,
    /// Its PCI domain, bus and device.
    pub address: [i32; 3],
    pub numa_node: Option<String>,
}

impl Gpu {
    pub(super) fn of(rank: usize, context: &CudaContext) -> DriverResult<Self> {
        let address @ [domain, bus, device] = device::pci_address(context.cu_device())?;
        let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/numa_node");
        Ok(Self {
            rank,
            address,
            numa_node: fs::read_to_string(path).ok(),
        })
    }
}

/// A file to which each rank adds a line before NCCL's init, and its GPU after. Init returns only
/// once all have begun it, so the first lines tell how many of the second to wait for.
pub(super) struct Neighbours {
    file: File,
    _name: TemporaryName,
}

impl Neighbours {
    pub(super) fn join(identity: Digest) -> io::Result<Self> {
        let (mut file, _name) = shared_file::open(identity.bytes(b"neighbours"))?;
        file.write_all(format!("{JOINED}\n").as_bytes())?;
        Ok(Self { file, _name })
    }

    /// The GPUs of those that joined, in rank order.
    pub(super) fn exchange(
        mut self,
        own: &Gpu,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Vec<Gpu>> {
        let failed = |cause| Error::system("meeting this host's ranks in /dev/shm", cause);
        let line = serde_json::to_string(own).expect("it is plain data") + "\n";
        self.file.write_all(line.as_bytes()).map_err(failed)?;
        let backoff = Backoff::for_storage(1);
        loop {
            let mut text = String::new();
            (self
                .file
                .rewind()
                .and_then(|()| self.file.read_to_string(&mut text)))
            .map_err(failed)?;
            let mut gpus = Vec::<Gpu>::from_iter(text.lines().flat_map(serde_json::from_str));
            if gpus.len() >= text.lines().filter(|line| *line == JOINED).count() {
                gpus.sort_by_key(|gpu| gpu.rank);
                return Ok(gpus);
            }
            keep_waiting()?;
            backoff.pause();
        }
    }
}

/// Whether NCCL's walk of hosts, NUMA nodes and PCI switches surely meets these in rank order.
pub(super) fn are_in_order(gpus: &[Gpu]) -> bool {
    let mut nodes = Vec::from_iter(gpus.iter().map(|gpu| &gpu.numa_node));
    nodes.dedup();
    let comes_back = (1..nodes.len()).any(|index| nodes[..index].contains(&nodes[index]));
    let follows = |one: &Gpu, next: &Gpu| one.rank + 1 == next.rank && one.address <= next.address;
    gpus.is_sorted_by(follows) && !comes_back
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_walk_is_in_order() {
        let in_order = |gpus: &[(usize, i32, &str)]| {
            let gpu = |&(rank, bus, node): &(_, _, &str)| Gpu {
                rank,
                address: [0, bus, 0],
                numa_node: Some(node.into()),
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
