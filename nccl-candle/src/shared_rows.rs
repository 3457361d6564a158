//! Finding ranks that have the same rows of a weight and have not said so.

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{Result, Tensor, bail};
use nccl::Comm;

use crate::storage::failed;

/// Compares a layer's weight between the ranks, until it has once differed on all.
///
/// A tensor does not know where it was cut from, so equal bits are the only sign of a shared shard.
#[derive(Debug)]
pub(crate) struct SharedRowsCheck {
    weight: Tensor,
    has_passed: AtomicBool,
}

impl SharedRowsCheck {
    pub(crate) fn new(weight: &Tensor) -> Self {
        Self {
            weight: weight.detach(),
            has_passed: AtomicBool::new(false),
        }
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.has_passed.load(Relaxed)
    }

    /// Collective. All ranks get the same answer.
    pub(crate) fn run(&self, comm: &Comm) -> Result<()> {
        if self.has_passed() {
            return Ok(());
        }
        let all = (comm.all_gather_bytes(&self.digest(comm)?)).map_err(failed)?;
        for (rank, own) in all.iter().enumerate().filter(|(_, own)| !own.is_empty()) {
            if let Some(first) = all[..rank].iter().position(|other| other == own) {
                bail!(
                    "ranks {first} and {rank} have the same weight in a `ColumnParallelLinear`. If \
                     they share those rows, make it with `from_shard`, which sums their gradients. \
                     If not, seed each rank differently, or pass it `Shard::of(comm, 0)`"
                )
            }
        }
        self.has_passed.store(true, Relaxed);
        Ok(())
    }

    /// Empty for zeros, with which different rows often start.
    fn digest(&self, comm: &Comm) -> Result<Vec<u8>> {
        // A copy behind stuck work would block with no deadline.
        comm.synchronize().map_err(failed)?;
        let mut bytes = Vec::new();
        self.weight.write_bytes(&mut bytes)?;
        if bytes.iter().all(|&byte| byte == 0) {
            return Ok(Vec::new());
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Ok(hasher.finish().to_le_bytes().into())
    }
}
