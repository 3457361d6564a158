//! Mapping memory a second time, at addresses of our own.

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};

use super::cuda::{DriverResult, Span, beside_captures};
use super::device::{self, Access};
use super::memory::allocation_of;

/// Allocations of one size, side by side. They last as long as this does, whoever else frees them.
/// The context in which it was made is current when it is dropped.
pub(crate) struct Mapping {
    pub(crate) address: u64,
    pub(crate) part_bytes: usize,
    pub(crate) parts: usize,
    mapped: usize,
}

impl Mapping {
    /// Each of `starts` is where the current context has mapped a whole allocation, of one size and
    /// with at least `bytes`. Any other address is refused.
    pub(crate) fn new(starts: &[u64], bytes: usize) -> DriverResult<Self> {
        let part_bytes = allocation_of(starts[0])?.bytes.max(bytes);
        let (mut address, bytes) = (0, starts.len() * part_bytes);
        // SAFETY: `address` is a number to write to.
        unsafe { sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0) }.result()?;
        let mut mapping = Self {
            address,
            part_bytes,
            parts: starts.len(),
            mapped: 0,
        };
        starts.iter().try_for_each(|&start| mapping.add(start))?;
        let access = Access::read_write(device::current()?);
        // SAFETY: all of the range is mapped, and `access` is one descriptor.
        unsafe { sys::cuMemSetAccess(address, bytes, (&raw const access).cast(), 1) }.result()?;
        Ok(mapping)
    }

    fn part(&self, index: usize) -> u64 {
        self.address + (index * self.part_bytes) as u64
    }

    fn add(&mut self, start: u64) -> DriverResult<()> {
        let (Span { address, bytes }, mut handle) = (allocation_of(start)?, 0);
        if (address, bytes) != (start, self.part_bytes) {
            return Err(DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED));
        }
        // SAFETY: the part is reserved and not yet mapped. A mapping keeps its allocation alive, so
        // the handle can go.
        unsafe {
            sys::cuMemRetainAllocationHandle(&mut handle, start as _).result()?;
            let mapped = sys::cuMemMap(self.part(self.mapped), bytes, 0, handle, 0);
            let _ = sys::cuMemRelease(handle);
            mapped.result()?;
        }
        self.mapped += 1;
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range. Whoever gave kernels its addresses drops it only
        // once they have ended.
        let _ = beside_captures(|| unsafe {
            for index in 0..self.mapped {
                sys::cuMemUnmap(self.part(index), self.part_bytes).result()?;
            }
            sys::cuMemAddressFree(self.address, self.parts * self.part_bytes).result()
        });
    }
}
