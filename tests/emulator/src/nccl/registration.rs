//! NCCL's allocator, registered buffers and windows.

use std::ops::Range;

use nccl_sys::NCCL_WIN_COLL_SYMMETRIC;

use super::comm::{Claim, Comm};
use super::inbox::Inbox;
use super::peer_memory::{WINDOWS, WindowInbox, map_window};
use super::placement::Memory;
use super::status::{Status, refuse};
use super::{Result, call, current_device, group, grouped_call, hardware, require};
use crate::boundary::{Handle, Ptr, new_handle, violation};
use crate::cuda::heap::{self, Origin, Span};
use crate::faults;

const WINDOW_ALIGNMENT: u64 = 4096;

/// While it lives, its memory cannot be freed.
pub struct Registration {
    span: Span,
    handle: Handle,
    window: Option<Window>,
    /// The segments that the peers have mapped, once a call has used the memory.
    mapped: Option<Range<u64>>,
}

struct Window {
    /// Each rank's part.
    parts: Vec<Part>,
    /// Only such a window gets window kernels and the copy engines, or is the source of a put.
    is_symmetric: bool,
}

#[derive(Clone, Copy)]
struct Part {
    address: u64,
    len: usize,
    starts_its_allocation: bool,
}

impl Registration {
    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.span.address) < self.span.len as u64
    }

    fn symmetric_window(&self) -> Option<&Window> {
        self.window.as_ref().filter(|window| window.is_symmetric)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.span.count_registration(-1);
        if self.window.is_some() {
            WINDOWS.remove(self.handle);
        }
    }
}

fn register(comm: &Comm, span: Span, handle: Handle, window: Option<Window>) -> Handle {
    span.count_registration(1);
    let registration = Registration {
        span,
        handle,
        window,
        mapped: None,
    };
    comm.state().registrations.insert(handle, registration);
    handle
}

fn deregister(comm: Handle, handle: Handle, is_window: bool) -> Result {
    let comm = Claim::any(comm)?;
    if handle != 0 {
        let removed = comm.state().registrations.remove(&handle);
        if removed.is_none_or(|registration| registration.window.is_some() != is_window) {
            violation!("{handle:#x} is not registered with this communicator in this way");
        }
    }
    Ok(())
}

/// How `comm` has registered the memory at `address`.
pub fn look_up(comm: &Comm, address: u64) -> Memory {
    let mut memory = Memory::default();
    let state = comm.state();
    for found in state
        .registrations
        .values()
        .filter(|one| one.holds(address))
    {
        let on_rank_0 = |window: &Window| window.parts[0].address + (address - found.span.address);
        memory.is_registered = true;
        memory.in_window = memory.in_window.or(found.symmetric_window().map(on_rank_0));
    }
    memory
}

/// The first call on registered memory has the peers map the segments under its `buffer`.
pub fn map_to_peers(comm: &Comm, buffer: Span) {
    let has_peers = comm.size() > 1 && comm.is_one_host() && buffer.len > 0;
    let allocation = heap::find(buffer.address);
    let Some(allocation) =
        allocation.filter(|_| has_peers && faults::SEVERAL_SEGMENTS.is_present())
    else {
        return;
    };
    let [first, last] =
        [0, buffer.len - 1].map(|at| allocation.segment(buffer.address + at as u64));
    let mut state = comm.state();
    for found in (state.registrations.values_mut()).filter(|one| one.holds(buffer.address)) {
        let mapped = found.mapped.get_or_insert(first.start..last.end);
        if first.start < mapped.start || mapped.end < last.end {
            violation!(
                "{} uses a segment of registered memory that the peers have not mapped",
                buffer.what
            );
        }
    }
}

/// The address on `peer` that a put of `input` goes to.
pub fn put_target(
    comm: &Comm,
    input: Span,
    window: Handle,
    peer: usize,
    offset: usize,
) -> Result<u64> {
    let state = comm.state();
    let sources = (state.registrations.values()).filter(|one| one.holds(input.address));
    let Some(source) = sources.filter_map(Registration::symmetric_window).next() else {
        return refuse(
            Status::INVALID_ARGUMENT,
            "the source of a put is not in a window",
        );
    };
    let Some(target) = (state.registrations.get(&window)).and_then(|found| found.window.as_ref())
    else {
        violation!("{window:#x} is not a window of this communicator");
    };
    let ends = [source.parts[comm.rank()], target.parts[peer]];
    let is_remote = comm.members()[peer].host() != comm.members()[comm.rank()].host();
    let is_shifted = ends.iter().any(|end| !end.starts_its_allocation);
    if faults::PUT_OFFSET.is_present() && is_remote && is_shifted {
        violation!("a put to another host uses a window that starts inside its allocation");
    }
    let Part { address, len, .. } = ends[1];
    require(offset < len, "the offset of a put is outside the window")?;
    if input.len > len - offset {
        violation!(
            "a put of {} bytes at offset {offset} overruns rank {peer}'s window of {len}",
            input.len
        );
    }
    Ok(address + offset as u64)
}

pub extern "C" fn ncclMemAlloc(out: Ptr<u64>, len: usize) -> Status {
    call("ncclMemAlloc", || {
        let device = current_device()?;
        out.set(if len == 0 {
            0
        } else {
            heap::allocate(device, len, Origin::Nccl)?
        });
        Ok(())
    })
}

/// Not ordered with any stream.
pub extern "C" fn ncclMemFree(address: u64) -> Status {
    call("ncclMemFree", || {
        current_device().map(|_| heap::free_from_host("ncclMemFree", address, Origin::Nccl))
    })
}

pub extern "C" fn ncclCommRegister(
    comm: Handle,
    address: u64,
    len: usize,
    out: Ptr<Handle>,
) -> Status {
    call("ncclCommRegister", || {
        let comm = Claim::ready(comm)?;
        if current_device()? != comm.device {
            violation!("ncclCommRegister ran while another device was current");
        }
        if len > 0 {
            out.set(register(
                &comm,
                Span::new("ncclCommRegister", comm.device, address, len),
                new_handle(),
                None,
            ));
        }
        Ok(())
    })
}

pub extern "C" fn ncclCommDeregister(comm: Handle, handle: Handle) -> Status {
    call("ncclCommDeregister", || deregister(comm, handle, false))
}

pub extern "C" fn ncclCommWindowRegister(
    comm: Handle,
    address: u64,
    len: usize,
    out: Ptr<Handle>,
    flags: i32,
) -> Status {
    super::create::hide_progress(grouped_call("ncclCommWindowRegister", || {
        let comm = Claim::ready(comm)?;
        let allocation =
            heap::find(address).filter(|found| found.origin == Origin::Nccl && len > 0);
        require(
            allocation.is_some(),
            "a window needs memory from ncclMemAlloc",
        )?;
        require(
            address.is_multiple_of(WINDOW_ALIGNMENT),
            "a window must be aligned to 4096 bytes",
        )?;
        out.set(0);
        let is_first = allocation.is_some_and(|found| found.segment(address).start == address);
        let is_symmetric = flags & NCCL_WIN_COLL_SYMMETRIC != 0;
        group::defer(comm, move |comm| {
            let inbox = WindowInbox(Inbox::open(comm.device));
            let own = [address, len as u64, inbox.0.id, is_first.into()];
            let ranks = comm.all_gather("window", &own)?;
            let parts = Vec::from_iter(ranks.iter().map(|words| Part {
                address: words[0],
                len: words[1] as usize,
                starts_its_allocation: words[3] != 0,
            }));
            let span = Span::new("ncclCommWindowRegister", comm.device, address, len);
            let window = Window {
                parts,
                is_symmetric,
            };
            let window = register(comm, span, map_window(comm, inbox, &ranks), Some(window));
            out.set(window);
            hardware::bind_multicast(comm, window, len, is_symmetric)
        });
        Ok(())
    }))
}

pub extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Status {
    call("ncclCommWindowDeregister", || {
        deregister(comm, window, true)
    })
}

pub extern "C" fn ncclWinGetUserPtr(comm: Handle, window: Handle, out: Ptr<u64>) -> Status {
    call("ncclWinGetUserPtr", || {
        match Claim::ready(comm)?.state().registrations.get(&window) {
            Some(registration) => {
                out.set(registration.span.address);
                Ok(())
            }
            None => refuse(Status::INVALID_ARGUMENT, "no such window"),
        }
    })
}
