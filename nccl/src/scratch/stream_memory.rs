//! Memory in the order of a stream: from the GPU's pool, or from a list of ours if it has none.

use cudarc::driver::result;
use cudarc::driver::sys::CUdevice;

use super::pool::Pool;
use crate::ffi::cuda::{DriverResult, Event, StreamId, StreamRef, beside_captures};
use crate::ffi::device;

/// Memory of a GPU that has no pool. A communicator's scratch memory keeps its context alive.
struct Block {
    address: u64,
    device: CUdevice,
    bytes: usize,
}

struct Unused {
    block: Block,
    stream: StreamId,
    last_use: Event,
}

static IN_USE: Pool<Block> = Pool::new();
static UNUSED: Pool<Unused> = Pool::new();

/// Device memory that lives in the order of one stream. That stream's context is current when it is
/// made and when it is dropped.
#[derive(Debug)]
pub(crate) struct Temporary<'a> {
    address: u64,
    stream: StreamRef<'a>,
}

impl<'a> Temporary<'a> {
    pub(crate) fn new(bytes: usize, stream: StreamRef<'a>) -> DriverResult<Self> {
        let address = allocate(bytes, stream)?;
        Ok(Self { address, stream })
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        // SAFETY: this value owns the allocation, which only this stream's earlier work uses.
        let _ = unsafe { free(self.address, self.stream) };
    }
}

/// The memory is there for `stream`'s later work, and holds junk. The stream's context is current.
pub(crate) fn allocate(bytes: usize, stream: StreamRef<'_>) -> DriverResult<u64> {
    let device = device::current()?;
    if device::has_pools(device)? {
        // SAFETY: only kernels and copies read the memory, to which any bits are numbers.
        return unsafe { result::malloc_async(stream.raw(), bytes) };
    }
    // SAFETY: as above.
    let new = |bytes| beside_captures(|| unsafe { result::malloc_sync(bytes) });
    if stream.is_capturing()? {
        // The graph uses it in every launch, so it is on no list.
        return new(bytes.max(1));
    }
    // Few sizes, so that the list stays short.
    let bytes = bytes.checked_next_power_of_two().unwrap_or(bytes);
    let address = reuse(device, bytes, stream)?.map_or_else(|| new(bytes), Ok)?;
    IN_USE.put([Block {
        address,
        device,
        bytes,
    }]);
    Ok(address)
}

/// # Safety
/// `address` is from [`allocate`], and there will be no other use or free. `stream` follows its
/// last use, and that stream's context is current.
pub(crate) unsafe fn free(address: u64, stream: StreamRef<'_>) -> DriverResult<()> {
    if device::has_pools(device::current()?)? {
        // SAFETY: the memory is the pool's, and the caller vouches for the order.
        return unsafe { result::free_async(address, stream.raw()) };
    }
    let Some(block) = IN_USE.take(|block| block.address == address) else {
        return Ok(());
    };
    let last_use = Event::new()?;
    last_use.get().record(stream)?;
    UNUSED.put([Unused {
        block,
        stream: stream.id(),
        last_use,
    }]);
    Ok(())
}

/// Takes no memory that another stream still uses, since that may be waiting for this one.
fn reuse(device: CUdevice, bytes: usize, stream: StreamRef<'_>) -> DriverResult<Option<u64>> {
    let fits = |Unused { block, .. }: &Unused| (block.device, block.bytes) == (device, bytes);
    let mut fitting = UNUSED.take_all(fits);
    let is_free = |unused: &Unused| {
        unused.stream == stream.id()
            || beside_captures(|| unused.last_use.get().has_fired()) == Ok(true)
    };
    let found = (fitting.iter().position(is_free)).map(|index| fitting.swap_remove(index));
    UNUSED.put(fitting);
    let Some(unused) = found else { return Ok(None) };
    // A new stream can have the handle of a destroyed one.
    stream.wait(unused.last_use.get())?;
    Ok(Some(unused.block.address))
}
