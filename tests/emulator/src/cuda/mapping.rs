//! Virtual memory, as far as it takes to map the parts of a window.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::heap::{self, Origin, Span};
use super::{Status, answer, call, context};
use crate::boundary::{Handle, Handles, Ptr, lock, violation};
use crate::nccl::peer_memory::PeerMemory;

/// Above all of the heap.
pub const FIRST_ADDRESS: u64 = 1 << 56;
pub const COUNTERS_BYTES: usize = 5;
const PAGE_BYTES: u64 = 2 << 20;

/// Memory at an address of its own.
pub struct Part {
    pub memory: Arc<PeerMemory>,
    /// Stands for what a kernel keeps in the memory, so that the heap checks the order of the
    /// kernels and the unmapping. NCCL's own mappings have none.
    pub counters: u64,
}

impl Part {
    fn mapped_bytes(&self) -> usize {
        self.memory.len.next_multiple_of(PAGE_BYTES as usize)
    }
}

static PARTS: Mutex<BTreeMap<u64, Arc<Part>>> = Mutex::new(BTreeMap::new());
/// `None` stands for memory from `ncclMemAlloc`, which cannot be mapped again here.
static ALLOCATIONS: Handles<Option<Arc<PeerMemory>>> = Handles::new("allocation");

fn reserve(len: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(FIRST_ADDRESS);
    let room = (len as u64).next_multiple_of(PAGE_BYTES) + PAGE_BYTES;
    NEXT.fetch_add(room, Ordering::Relaxed)
}

/// A mapping that NCCL has made.
pub struct View {
    pub address: u64,
    pub len: usize,
}

impl View {
    pub fn new(memory: PeerMemory) -> Self {
        let (address, len) = (reserve(memory.len), memory.len);
        let (memory, counters) = (Arc::new(memory), 0);
        lock(&PARTS).insert(address, Arc::new(Part { memory, counters }));
        Self { address, len }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        lock(&PARTS).remove(&self.address);
    }
}

fn find(address: u64) -> Option<(u64, Arc<Part>)> {
    let parts = lock(&PARTS);
    let (&start, part) = parts.range(..=address).next_back()?;
    (address - start < part.mapped_bytes() as u64).then(|| (start, part.clone()))
}

/// What `cuMemMap` has mapped at `start`.
pub fn part(what: &str, start: u64) -> Arc<Part> {
    match find(start) {
        Some((found, part)) if found == start && part.counters != 0 => part,
        _ => violation!("use after free: {what} at {start:#x}, where nothing is mapped"),
    }
}

/// Where the mapping that holds `address` starts.
pub fn start_of(what: &str, address: u64) -> u64 {
    mapped(what, address).0
}

fn mapped(what: &str, address: u64) -> (u64, Arc<Part>) {
    find(address).unwrap_or_else(|| {
        violation!("use after free: {what} at {address:#x}, where nothing is mapped")
    })
}

/// The memory behind a mapped address.
pub fn translate(span: Span) -> Span {
    let Span { what, address, .. } = span;
    let (start, part) = mapped(what, address);
    let Some(local) = part.memory.local else {
        violation!("{what} cannot reach another process's memory on the emulator");
    };
    Span {
        device: local.device,
        address: local.address + (address - start),
        ..span
    }
}

pub extern "C" fn cuMemAddressReserve(
    out: Ptr<u64>,
    len: usize,
    _alignment: usize,
    _wanted: u64,
    _flags: u64,
) -> Status {
    answer(out, || Ok(reserve(len)))
}

pub extern "C" fn cuMemAddressFree(address: u64, len: usize) -> Status {
    call(|| {
        let is_mapped = (lock(&PARTS).range(address..address + len as u64).next()).is_some();
        (!is_mapped).then_some(()).ok_or(Status::INVALID_VALUE)
    })
}

pub extern "C" fn cuMemGetAddressRange_v2(base: Ptr<u64>, len: Ptr<usize>, address: u64) -> Status {
    answer(base, || {
        let mapped = find(address).map(|(start, part)| (start, part.mapped_bytes()));
        let allocated = || {
            let segment = heap::find(address)?.segment(address);
            Some((segment.start, (segment.end - segment.start) as usize))
        };
        let (start, bytes) = mapped.or_else(allocated).ok_or(Status::NOT_FOUND)?;
        len.set(bytes);
        Ok(start)
    })
}

pub extern "C" fn cuMemRetainAllocationHandle(out: Ptr<Handle>, address: u64) -> Status {
    answer(out, || {
        let mapped = find(address).map(|(_, part)| part.memory.clone());
        let is_nccls = heap::find(address).is_some_and(|found| found.origin == Origin::Nccl);
        match mapped.is_some() || is_nccls {
            true => Ok(ALLOCATIONS.add(mapped)),
            false => Err(Status::INVALID_VALUE),
        }
    })
}

pub extern "C" fn cuMemRelease(allocation: Handle) -> Status {
    call(|| {
        ALLOCATIONS.remove(allocation);
        Ok(())
    })
}

pub extern "C" fn cuMemMap(
    address: u64,
    len: usize,
    offset: usize,
    allocation: Handle,
    _flags: u64,
) -> Status {
    call(|| {
        let memory = Option::clone(&ALLOCATIONS.get(allocation)).ok_or(Status::NOT_SUPPORTED)?;
        let device = context::current()?.device;
        let is_in_pages = (address | len as u64).is_multiple_of(PAGE_BYTES);
        if (offset, len) != (0, memory.len.next_multiple_of(PAGE_BYTES as usize))
            || !is_in_pages
            || find(address).is_some()
        {
            return Err(Status::INVALID_VALUE);
        }
        let counters = heap::allocate(device, COUNTERS_BYTES, Origin::Driver)?;
        Span::new("cuMemMap", device, counters, COUNTERS_BYTES).fill(0);
        lock(&PARTS).insert(address, Arc::new(Part { memory, counters }));
        Ok(())
    })
}

pub extern "C" fn cuMemSetAccess(address: u64, len: usize, _who: Ptr<u8>, _count: usize) -> Status {
    call(|| {
        let ends = find(address).and(find(address + len as u64 - 1));
        ends.map(drop).ok_or(Status::INVALID_VALUE)
    })
}

/// It waits for nothing.
pub extern "C" fn cuMemUnmap(address: u64, _len: usize) -> Status {
    call(|| {
        let counters = part("cuMemUnmap", address).counters;
        heap::free_from_host("cuMemUnmap", counters, Origin::Driver);
        lock(&PARTS).remove(&address);
        Ok(())
    })
}
