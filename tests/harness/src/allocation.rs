//! Device memory that a test allocates itself, as a framework does.

use std::ptr::null_mut;

use cudarc::driver::result::{free_sync, malloc_sync};

use crate::Result;
use crate::fixture::Team;

/// Memory from `ncclMemAlloc`, or from the driver where NCCL lacks that. Unless it is
/// [freed](Self::free) it leaks, since after a failure a free could wait for a stuck kernel.
pub struct Allocation {
    /// Where it starts.
    pub address: u64,
}

impl Allocation {
    /// All ranks call this together.
    pub fn new(team: &Team, bytes: usize) -> Result<Self> {
        let (api, mut address) = (nccl_sys::load()?.api(), null_mut());
        team.stream.context().bind_to_thread()?;
        // SAFETY: `address` is there to write to.
        team.between_barriers(|| unsafe {
            match api.ncclMemAlloc {
                Some(allocate) => assert_eq!(allocate(&mut address, bytes).0, 0),
                None => address = malloc_sync(bytes)? as _,
            }
            Ok(())
        })?;
        let address = address as u64;
        Ok(Self { address })
    }

    /// All ranks call this together.
    ///
    /// # Safety
    /// The work on the memory has finished, and it is not registered.
    pub unsafe fn free(self, team: &Team) -> Result {
        let api = nccl_sys::load()?.api();
        // SAFETY: it came from the same allocator, and the caller vouches for the rest.
        team.between_barriers(|| unsafe {
            match api.ncclMemFree {
                Some(free) => assert_eq!(free(self.address as _).0, 0),
                None => free_sync(self.address)?,
            }
            Ok(())
        })
    }
}
