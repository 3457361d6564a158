//! Device memory, and the check on every access to it.
//!
//! Device addresses are not host addresses and are never reused, so a stale pointer cannot land
//! in a newer allocation, and the host faults if it follows one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;

use super::marks::{self, Garbage, Marks};
use super::order::{Clock, Order};
use super::races::{Access, AccessLog, Mode};
use super::{Result, Status, mapping};
use crate::boundary::{lock, violation};
use crate::caller::Caller;

pub const DEVICE_BYTES: usize = 1 << 30;
pub const JUNK: u8 = 0xa5;

const FIRST_ADDRESS: u64 = 1 << 48;
const SPACING: u64 = 2 << 20;
const FREES_REMEMBERED: usize = 4096;

/// The allocator that a block came from, and must go back to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Driver,
    Nccl,
    /// Pinned host memory, which the host and every device can reach.
    Host,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub start: u64,
    pub len: usize,
    pub device: i32,
    pub origin: Origin,
    pub is_pooled: bool,
    /// It stands for mappings of this length, side by side.
    segment_len: usize,
}

impl Allocation {
    /// Whether it is from `cuMemAlloc`.
    pub fn is_legacy(&self) -> bool {
        self.origin == Origin::Driver && !self.is_pooled
    }

    /// The mapping that holds `address`.
    pub fn segment(&self, address: u64) -> Range<u64> {
        let len = self.segment_len as u64;
        let start = address - (address - self.start) % len;
        start..(start + len).min(self.start + self.len as u64)
    }
}

struct Block {
    allocation: Allocation,
    /// Wide elements, so that pinned memory is aligned for any type.
    storage: Vec<u128>,
    registrations: usize,
    accesses: AccessLog,
    marks: Marks,
}

struct Heap {
    blocks: BTreeMap<u64, Block>,
    freed: VecDeque<Range<u64>>,
    next: u64,
    used: BTreeMap<i32, usize>,
}

static HEAP: Mutex<Heap> = Mutex::new(Heap {
    blocks: BTreeMap::new(),
    freed: VecDeque::new(),
    next: FIRST_ADDRESS,
    used: BTreeMap::new(),
});

impl Heap {
    fn block_to_free(&mut self, address: u64) -> &mut Block {
        self.blocks.get_mut(&address).unwrap_or_else(|| {
            violation!("{address:#x} was freed twice, or is not the start of an allocation")
        })
    }

    fn block(&mut self, what: &str, device: i32, address: u64, len: usize) -> &mut Block {
        let access = || format!("{what} of {len} bytes at {address:#x} on device {device}");
        let nearest = self
            .blocks
            .range_mut(..=address)
            .next_back()
            .map(|(_, block)| block);
        let within =
            |block: &&mut Block| address - block.allocation.start <= block.allocation.len as u64;
        let Some(block) = nearest.filter(within) else {
            if self.freed.iter().any(|range| range.contains(&address)) {
                violation!("use after free: {}", access());
            }
            violation!("outside every allocation: {}", access());
        };
        let Allocation {
            start,
            len: size,
            device: owner,
            origin,
            ..
        } = block.allocation;
        if len > size - (address - start) as usize {
            violation!(
                "outside the allocation of {size} bytes at {start:#x}: {}",
                access()
            );
        }
        if owner != device && origin != Origin::Host {
            violation!("another device's memory (device {owner}): {}", access());
        }
        block
    }
}

/// Counts `len` bytes of the device as used.
pub fn take(device: i32, len: usize) -> Result {
    let mut heap = lock(&HEAP);
    let used = heap.used.entry(device).or_default();
    if len > DEVICE_BYTES - *used {
        return Err(Status::OUT_OF_MEMORY);
    }
    *used += len;
    Ok(())
}

pub fn allocate(device: i32, len: usize, origin: Origin) -> Result<u64> {
    take(device, len)?;
    let mut heap = lock(&HEAP);
    let mut storage = vec![u128::from_ne_bytes([JUNK; 16]); len.div_ceil(16).max(1)];
    let start = if origin == Origin::Host {
        storage.as_mut_ptr() as u64
    } else {
        heap.next
    };
    heap.next += (len as u64).next_multiple_of(SPACING) + SPACING;
    let allocation = Allocation {
        start,
        len,
        device,
        origin,
        is_pooled: false,
        segment_len: len,
    };
    heap.blocks.insert(
        start,
        Block {
            allocation,
            storage,
            registrations: 0,
            accesses: AccessLog::default(),
            marks: Marks::default(),
        },
    );
    Ok(start)
}

pub fn allocate_from_pool(device: i32, len: usize) -> Result<u64> {
    let start = allocate(device, len, Origin::Driver)?;
    lock(&HEAP).block_to_free(start).allocation.is_pooled = true;
    Ok(start)
}

pub fn split(start: u64, segment_len: usize) {
    lock(&HEAP).block_to_free(start).allocation.segment_len = segment_len;
}

/// Makes `uses` the next step of a stream, and checks them against the work submitted earlier.
pub fn submit(uses: &[(Span, Mode, Caller)], order: &mut Order) {
    let (step, mut heap) = (order.advance(), lock(&HEAP));
    for &(span, mode, ref caller) in uses.iter().filter(|(span, ..)| span.len > 0) {
        let block = heap.block(span.what, span.device, span.address, span.len);
        let access = Access {
            what: span.what,
            mode,
            addresses: span.address..span.address + span.len as u64,
            step: Some(step.clone()),
            caller: caller.clone(),
        };
        if mode == Mode::Write {
            order.writes.push(access.addresses.clone());
        }
        block.accesses.add(access, &order.clock);
    }
}

/// All of the allocation that `what` is about to free.
pub fn whole(what: &'static str, address: u64) -> Span {
    let mut heap = lock(&HEAP);
    let Allocation { len, device, .. } = heap.block_to_free(address).allocation;
    Span::new(what, device, address, len)
}

/// Frees at once, so the host must have waited for every access.
pub fn free_from_host(what: &'static str, address: u64, origin: Origin) {
    if address == 0 {
        return;
    }
    let (caller, mut heap) = (Caller::here(), lock(&HEAP));
    let block = heap.block_to_free(address);
    let access = Access {
        what,
        mode: Mode::Free,
        addresses: address..address + block.allocation.len as u64,
        step: None,
        caller,
    };
    block.accesses.add(access, &Clock::default());
    drop(heap);
    free(address, origin);
}

pub fn free(address: u64, origin: Origin) {
    let mut heap = lock(&HEAP);
    let &mut Block {
        allocation,
        registrations,
        ..
    } = heap.block_to_free(address);
    heap.blocks.remove(&address);
    if allocation.origin != origin {
        violation!(
            "{address:#x} came from the {:?} allocator and went back to the {origin:?} one",
            allocation.origin
        );
    }
    if registrations > 0 {
        violation!("{address:#x} was freed while it is registered with a communicator");
    }
    *heap.used.entry(allocation.device).or_default() -= allocation.len;
    heap.freed.truncate(FREES_REMEMBERED);
    heap.freed
        .push_front(address..address + allocation.len as u64);
}

pub fn free_bytes(device: i32) -> usize {
    DEVICE_BYTES - lock(&HEAP).used.get(&device).unwrap_or(&0)
}

pub fn find(address: u64) -> Option<Allocation> {
    let allocation = lock(&HEAP)
        .blocks
        .range(..=address)
        .next_back()?
        .1
        .allocation;
    (address - allocation.start < allocation.len as u64).then_some(allocation)
}

/// A range of memory as one device sees it. `what` names the operation in a report.
#[derive(Clone, Copy)]
pub struct Span {
    pub what: &'static str,
    pub device: i32,
    pub address: u64,
    pub len: usize,
}

impl Span {
    pub fn new(what: &'static str, device: i32, address: u64, len: usize) -> Self {
        let span = Self {
            what,
            device,
            address,
            len,
        };
        match address >> 56 == mapping::FIRST_ADDRESS >> 56 {
            true => mapping::translate(span),
            false => span,
        }
    }

    /// Ends the process unless all of the span is live memory that its device can reach. `body`
    /// gets its bytes, and its allocation's marks with its offsets there.
    fn access<R>(&self, body: impl FnOnce(&mut [u8], &mut Marks, Range<usize>) -> R) -> R {
        // The host writes to pinned memory unseen, so a mark there would never be cleared.
        let unkept = &mut Marks::default();
        if self.len == 0 {
            return body(&mut [], unkept, 0..0);
        }
        let mut heap = lock(&HEAP);
        let block = heap.block(self.what, self.device, self.address, self.len);
        let offset = (self.address - block.allocation.start) as usize;
        let bytes = block.storage.as_mut_ptr().cast::<u8>();
        // SAFETY: `block` checked that the range lies in the storage, and the heap is locked.
        let bytes = unsafe { std::slice::from_raw_parts_mut(bytes.add(offset), self.len) };
        let marks = match block.allocation.origin {
            Origin::Host => unkept,
            _ => &mut block.marks,
        };
        body(bytes, marks, offset..offset + self.len)
    }

    pub fn check(&self) {
        self.access(|_, _, _| ());
    }

    pub fn garbage(&self) -> Option<Garbage> {
        self.access(|_, marks, offsets| marks.get(offsets))
    }

    pub fn read(&self) -> Vec<u8> {
        self.access(|bytes, marks, offsets| {
            marks::note(marks.get(offsets));
            bytes.to_vec()
        })
    }

    /// Only for a job under [`marks::track`].
    pub fn write(&self, data: &[u8]) {
        self.access(|bytes, marks, offsets| {
            marks.set(offsets, marks::noted());
            bytes.copy_from_slice(data);
        });
    }

    pub fn fill(&self, value: u8) {
        self.fill_as(value, None);
    }

    pub fn fill_with_garbage(&self, garbage: Garbage) {
        self.fill_as(JUNK, Some(garbage));
    }

    fn fill_as(&self, value: u8, garbage: Option<Garbage>) {
        self.access(|bytes, marks, offsets| {
            marks.set(offsets, garbage);
            bytes.fill(value);
        });
    }

    /// Adds to, or takes from, the registrations that forbid freeing the allocation.
    pub fn count_registration(&self, change: isize) {
        let mut heap = lock(&HEAP);
        let block = heap.block(self.what, self.device, self.address, self.len);
        block.registrations = block.registrations.saturating_add_signed(change);
    }
}
