//! An arena of a framework's memory, which calls see only as addresses.

use nccl::cudarc::driver::{CudaStream, result};
use nccl::{Comm, MemoryKind, RegisteredMemory};
use nccl_harness::fixture::Team;
use nccl_harness::{Allocation, Result};

/// `Comm::register` takes whole allocations, and NCCL's allocator rounds up to this.
const GRANULE: usize = 2 << 20;

pub struct ForeignArena {
    allocation: Allocation,
    len: usize,
    registration: Option<RegisteredMemory>,
}

impl ForeignArena {
    /// With no `kind`, the library never hears of the memory.
    pub fn new(team: &Team, comm: &Comm, len: usize, kind: Option<MemoryKind>) -> Result<Self> {
        let len = len.next_multiple_of(GRANULE);
        let allocation = Allocation::new(team, len)?;
        // SAFETY: it is a whole allocation, which only `free` frees.
        let register = |kind| unsafe { comm.register(allocation.address, len, kind) };
        let registration = team.together(comm, || kind.map(register).transpose())?;
        Ok(Self {
            allocation,
            len,
            registration,
        })
    }

    pub fn address(&self) -> u64 {
        self.allocation.address
    }

    pub fn granted(&self) -> Option<MemoryKind> {
        self.registration.as_ref().map(RegisteredMemory::kind)
    }

    pub fn upload(&self, bytes: &[u8], stream: &CudaStream) -> Result {
        assert!(bytes.len() <= self.len);
        // SAFETY: the range is in the allocation, and the driver has read `bytes` when it returns.
        Ok(unsafe { result::memcpy_htod_async(self.address(), bytes, stream.cu_stream()) }?)
    }

    pub fn download(&self, len: usize, stream: &CudaStream) -> Result<Vec<u8>> {
        assert!(len <= self.len);
        let mut bytes = vec![0; len];
        // SAFETY: the range is in the allocation, and `bytes` outlives the copy.
        unsafe { result::memcpy_dtoh_async(&mut bytes, self.address(), stream.cu_stream()) }?;
        stream.synchronize()?;
        Ok(bytes)
    }

    /// # Safety
    /// The work on the arena has finished, and no graph refers to it.
    pub unsafe fn free(self, team: &Team) -> Result {
        let deregister = || {
            self.registration
                .map(RegisteredMemory::deregister)
                .transpose()
        };
        team.between_barriers(|| Ok(deregister()?))?;
        // SAFETY: it is deregistered, and the caller vouches for the rest.
        unsafe { self.allocation.free(team) }
    }
}
