//! Allocation, copies and fills.

use std::cell::Cell;
use std::sync::Arc;

use super::context::{self, CONTEXTS};
use super::heap::{self, Origin, Span};
use super::races::Mode;
use super::stream::resolve;
use super::{Result, Status, answer, call, capture, injected, pool, work};
use crate::boundary::{Handle, Ptr, violation};
use crate::settings::SETTINGS;

const NULL_STREAM: Handle = 0;

thread_local! {
    /// This thread has just made one of several ranks in the process, and launched nothing since.
    /// A faster one may have, and allocating can wait for that kernel.
    pub static PEERS_MAY_WAIT: Cell<bool> = const { Cell::new(false) };
}

fn check_no_peer_waits(function: &str) {
    if SETTINGS.driver_waits && PEERS_MAY_WAIT.get() {
        violation!("{function} just after init can wait for another rank's first kernel");
    }
}

pub extern "C" fn cuMemGetInfo_v2(free: Ptr<usize>, total: Ptr<usize>) -> Status {
    total.set(heap::DEVICE_BYTES);
    answer(free, || Ok(heap::free_bytes(context::current()?.device)))
}

fn allocate(len: usize, origin: Origin) -> Result<u64> {
    capture::forbid_by_mode()?;
    heap::allocate(context::current()?.device, len, origin)
}

fn synchronize_and_free(what: &'static str, address: u64, origin: Origin) -> Result {
    capture::forbid_by_mode()?;
    context::current()?
        .synchronize()
        .map(|()| heap::free_from_host(what, address, origin))
}

pub extern "C" fn cuMemAlloc_v2(out: Ptr<u64>, len: usize) -> Status {
    answer(out, || {
        injected("cuMemAlloc")?;
        check_no_peer_waits("cuMemAlloc");
        if len == 0 {
            Err(Status::INVALID_VALUE)
        } else {
            allocate(len, Origin::Driver)
        }
    })
}

pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call(|| synchronize_and_free("cuMemFree", address, Origin::Driver))
}

pub extern "C" fn cuMemHostAlloc(out: Ptr<u64>, len: usize, _flags: u32) -> Status {
    check_no_peer_waits("cuMemHostAlloc");
    answer(out, || allocate(len, Origin::Host))
}

pub extern "C" fn cuMemHostGetDevicePointer_v2(out: Ptr<u64>, address: u64, _flags: u32) -> Status {
    answer(out, || {
        is_pinned(address)
            .then_some(address)
            .ok_or(Status::INVALID_VALUE)
    })
}

pub extern "C" fn cuMemFreeHost(address: u64) -> Status {
    call(|| synchronize_and_free("cuMemFreeHost", address, Origin::Host))
}

pub extern "C" fn cuMemAllocAsync(out: Ptr<u64>, len: usize, stream: Handle) -> Status {
    answer(out, || {
        injected("cuMemAllocAsync")?;
        pool::require_support()?;
        let stream = resolve(stream)?;
        if len == 0 {
            return Ok(0);
        }
        let is_captured = capture::position(&stream)?.is_some();
        let address = heap::allocate_from_pool(stream.device(), len)?;
        if !is_captured {
            stream.allocated(Span::new("cuMemAllocAsync", stream.device(), address, len))?;
        }
        Ok(address)
    })
}

pub extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    call(|| {
        pool::require_support()?;
        let stream = resolve(stream)?;
        if capture::position(&stream)?.is_some() {
            // A graph's allocation has the same address in every launch, so here it is kept.
            return Ok(());
        }
        if address == 0 {
            return Ok(());
        }
        // Any device's stream may free, as long as it is ordered after the accesses.
        let uses = vec![(heap::whole("cuMemFreeAsync", address), Mode::Free)];
        stream.submit(work::new(uses, move || heap::free(address, Origin::Driver)))
    })
}

pub extern "C" fn cuPointerGetAttribute(out: Ptr<u8>, attribute: u32, address: u64) -> Status {
    call(|| {
        let found = heap::find(address).ok_or(Status::INVALID_VALUE)?;
        match attribute {
            2 => out.write(
                &(if found.origin == Origin::Host {
                    1u32
                } else {
                    2
                })
                .to_ne_bytes(),
            ), // memory type
            9 => out.write(&found.device.to_ne_bytes()),
            10 => out.write(&u32::from(found.is_legacy()).to_ne_bytes()), // takes legacy IPC
            11 => out.write(&found.start.to_ne_bytes()),
            12 => out.write(&found.len.to_ne_bytes()),
            _ => return Err(Status::NOT_SUPPORTED),
        }
        Ok(())
    })
}

fn is_pinned(address: u64) -> bool {
    heap::find(address).is_some_and(|found| found.origin == Origin::Host)
}

pub extern "C" fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: Handle) -> Status {
    call(|| {
        injected("cuMemsetD8Async")?;
        let stream = resolve(stream)?;
        let span = Span::new("memset", stream.device(), address, len);
        stream.submit(work::new(vec![(span, Mode::Write)], move || {
            span.fill(value)
        }))
    })
}

pub extern "C" fn cuMemsetD32Async(address: u64, value: u32, len: usize, stream: Handle) -> Status {
    call(|| {
        let stream = resolve(stream)?;
        let span = Span::new("memset", stream.device(), address, 4 * len);
        stream.submit(work::new(vec![(span, Mode::Write)], move || {
            span.write(&value.to_ne_bytes().repeat(len))
        }))
    })
}

pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Status {
    call(|| {
        injected("cuMemcpyDtoDAsync")?;
        let stream = resolve(stream)?;
        let [to, from] = [to, from].map(|address| Span::new("copy", stream.device(), address, len));
        stream.submit(work::copy(to, from))
    })
}

pub extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    len: usize,
    stream: Handle,
) -> Status {
    call(|| {
        let to = Span::new("peer copy", CONTEXTS.get(to_context).device, to, len);
        let from = Span::new("peer copy", CONTEXTS.get(from_context).device, from, len);
        resolve(stream)?.submit(work::copy(to, from))
    })
}

/// Pageable memory is staged before the call returns.
pub extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: Ptr<u8>,
    len: usize,
    stream: Handle,
) -> Status {
    if is_pinned(from.address()) {
        return cuMemcpyDtoDAsync_v2(to, from.address(), len, stream);
    }
    call(|| {
        injected("cuMemcpyHtoDAsync")?;
        let stream = resolve(stream)?;
        capture::forbid_on(&stream, Status::STREAM_CAPTURE_UNSUPPORTED)?;
        let (to, staged) = (
            Span::new("copy from the host", stream.device(), to, len),
            from.read(len),
        );
        stream.submit(work::new(vec![(to, Mode::Write)], move || {
            to.write(&staged)
        }))
    })
}

/// A copy to pageable memory blocks until the stream has made it.
pub extern "C" fn cuMemcpyDtoHAsync_v2(
    to: Ptr<u8>,
    from: u64,
    len: usize,
    stream: Handle,
) -> Status {
    if is_pinned(to.address()) {
        return cuMemcpyDtoDAsync_v2(to.address(), from, len, stream);
    }
    call(|| {
        injected("cuMemcpyDtoHAsync")?;
        let stream = resolve(stream)?;
        capture::forbid_on(&stream, Status::STREAM_CAPTURE_UNSUPPORTED)?;
        let from = Span::new("copy to the host", stream.device(), from, len);
        let (sender, receiver) = std::sync::mpsc::channel();
        let uses = work::by_this_call(vec![(from, Mode::Read)]);
        stream.submit(Arc::new(move |order| {
            heap::submit(&uses, order);
            let (sender, clock) = (sender.clone(), order.clock.clone());
            Box::new(move || _ = sender.send((from.read(), clock)))
        }))?;
        let (bytes, clock) = receiver.recv().unwrap();
        clock.mark_awaited();
        to.write(&bytes);
        Ok(())
    })
}

fn and_wait(queued: Status) -> Status {
    if queued == Status::SUCCESS {
        super::stream::cuStreamSynchronize(NULL_STREAM)
    } else {
        queued
    }
}

pub extern "C" fn cuMemsetD8_v2(address: u64, value: u8, len: usize) -> Status {
    cuMemsetD8Async(address, value, len, NULL_STREAM)
}

pub extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) -> Status {
    cuMemcpyDtoDAsync_v2(to, from, len, NULL_STREAM)
}

pub extern "C" fn cuMemcpyHtoD_v2(to: u64, from: Ptr<u8>, len: usize) -> Status {
    and_wait(cuMemcpyHtoDAsync_v2(to, from, len, NULL_STREAM))
}

pub extern "C" fn cuMemcpyDtoH_v2(to: Ptr<u8>, from: u64, len: usize) -> Status {
    and_wait(cuMemcpyDtoHAsync_v2(to, from, len, NULL_STREAM))
}
