//! What a test can make the emulator do, from safe code.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use crate::boundary::{inside, violation};
use crate::cuda::heap::{self, Span};
use crate::cuda::marks::Garbage;
use crate::cuda::stream::resolve;
use crate::nccl::comm::COMMS;

/// Keeps a stream from running what is submitted after [`hold`], until this is dropped.
#[must_use]
#[derive(Debug)]
pub struct Hold(#[expect(dead_code, reason = "dropping it releases the stream")] Sender<()>);

/// Holds back the stream with this `CUstream`, as a long kernel would. It orders nothing.
///
/// The default and per-thread handles name a stream of the current context.
pub fn hold<T>(stream: *mut T) -> Hold {
    inside(|| {
        let Ok(stream) = resolve(stream.addr()) else {
            violation!("a default stream cannot be held while no context is current");
        };
        let (sender, receiver) = channel();
        stream.delay(Box::new(move || _ = receiver.recv()));
        Hold(sender)
    })
}

/// Makes the allocation at `address` stand for mappings of `bytes` each, side by side, as a
/// framework's allocator that grows in place makes them.
pub fn split_into_segments(address: u64, bytes: std::num::NonZeroUsize) {
    inside(|| heap::split(address, bytes.get()));
}

/// Whether any of the `bytes` at the device address `address` are garbage now, and why.
///
/// Ask once a wait has said `Ok` for them: the answer must then be `None`.
pub fn garbage(address: u64, bytes: usize) -> Option<Garbage> {
    inside(|| {
        let device = heap::find(address).map_or(0, |found| found.device);
        Span::new("the search for garbage", device, address, bytes).garbage()
    })
}

/// Makes the next launch on the communicator with this `ncclComm_t` fail to connect.
///
/// As NCCL does then, the launch cancels this rank's earlier kernels of that communicator. It
/// returns `ncclSystemError` after `delay`. A graph's replay connects nothing, and does not fail.
pub fn fail_connection<T>(comm: *mut T, delay: Duration) {
    inside(|| COMMS.get(comm.addr()).state().failing_connection = Some(delay));
}

thread_local!(static LAUNCHES: RefCell<BTreeMap<&'static str, usize>> = const { RefCell::new(BTreeMap::new()) });

/// How often this thread has launched or captured the kernel of that name.
pub fn launches(kernel: &str) -> usize {
    LAUNCHES.with_borrow(|all| all.get(kernel).copied().unwrap_or(0))
}

pub(crate) fn count_launch(kernel: &'static str) {
    LAUNCHES.with_borrow_mut(|all| *all.entry(kernel).or_default() += 1);
}

/// The driver's functions that [`fail_once`] knows, without their `_v2`.
pub const FALLIBLE_DRIVER_FUNCTIONS: &[&str] = &[
    "cuEventCreate",
    "cuEventRecord",
    "cuGraphInstantiateWithFlags",
    "cuGraphLaunch",
    "cuLaunchKernel",
    "cuMemAlloc",
    "cuMemAllocAsync",
    "cuMemcpyDtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoDAsync",
    "cuMemsetD8Async",
    "cuModuleLoadData",
    "cuStreamCreate",
    "cuStreamWaitEvent",
];

#[derive(Clone, Copy)]
struct Planned {
    function: &'static str,
    status: u32,
    spared: usize,
}

thread_local!(static PLANNED: Cell<Option<Planned>> = const { Cell::new(None) });

/// A failure that [`fail_once`] has planned. Dropping it withdraws the plan.
#[must_use]
#[derive(Debug)]
pub struct Failure(PhantomData<*const ()>);

/// Lets `spared` calls of `function` on this thread through, and makes the next return `status`.
///
/// `function` is any of NCCL's, or one of [`FALLIBLE_DRIVER_FUNCTIONS`]. A thread has one plan at a time.
pub fn fail_once(function: &'static str, status: u32, spared: usize) -> Failure {
    if nccl_sys::since(function).is_none() && !FALLIBLE_DRIVER_FUNCTIONS.contains(&function) {
        violation!("{function} cannot be made to fail");
    }
    PLANNED.set(Some(Planned {
        function,
        status,
        spared,
    }));
    Failure(PhantomData)
}

impl Failure {
    /// Whether the call has been made, and failed.
    pub fn has_happened(&self) -> bool {
        PLANNED.get().is_none()
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        PLANNED.set(None);
    }
}

/// Counts a call of `function`, and gives the status that it must fail with.
pub(crate) fn planned_status(function: &str) -> Option<u32> {
    let planned = PLANNED
        .get()
        .filter(|planned| planned.function == function)?;
    let rest = planned.spared.checked_sub(1);
    PLANNED.set(rest.map(|spared| Planned { spared, ..planned }));
    rest.is_none().then_some(planned.status)
}
