//! The GPU memory through which a communicator exchanges host values.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaContext;

use crate::ffi::cuda::DriverResult;
use crate::ffi::memory::DeviceBytes;
use crate::os::mutex::lock;
use crate::scratch::pool::Pool;
use crate::types::digest::Digest;
use crate::types::element::DataType;
use crate::types::reduction::ReduceOp;

/// Each rank's share of an exchange's first round, which holds its length and most messages whole.
pub(crate) const FIRST_ROUND: usize = 256;

const SMALLEST: usize = 1 << 20;
const SPARE: usize = 256;

static UNUSED: Pool<DeviceBytes> = Pool::new();

/// The memory of a failed communicator's ranks in this process. One rank's kernels write to its
/// neighbours', so none is reused until all have let go of this.
struct Quarantine(Pool<DeviceBytes>);

impl Quarantine {
    fn of(identity: Option<Digest>) -> Arc<Self> {
        static ALL: Mutex<BTreeMap<u128, Weak<Quarantine>>> = Mutex::new(BTreeMap::new());
        let new = || Arc::new(Self(Pool::new()));
        let Some(identity) = identity else {
            return new();
        };
        let mut all = lock(&ALL);
        all.retain(|_, other| other.strong_count() > 0);
        let known = all.get(&identity.value()).and_then(Weak::upgrade);
        let quarantine = known.unwrap_or_else(new);
        all.insert(identity.value(), Arc::downgrade(&quarantine));
        quarantine
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        UNUSED.put(self.0.take_all(|_| true));
    }
}

/// Memory that is set aside for a communicator before NCCL makes it. Afterwards, allocating could
/// wait for the first kernel of a faster rank in this process, which waits for this one.
#[derive(Default)]
pub(crate) struct Reservation(Option<DeviceBytes>);

impl Reservation {
    /// For at most so many `ranks`. `context` is current.
    pub(crate) fn new(context: &Arc<CudaContext>, ranks: usize) -> DriverResult<Self> {
        take_unused(context, ranks).map(|memory| Self(Some(memory)))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        UNUSED.put(self.0.take());
    }
}

fn capacity(ranks: usize) -> usize {
    SMALLEST.max(ranks * FIRST_ROUND)
}

fn take_unused(context: &Arc<CudaContext>, ranks: usize) -> DriverResult<DeviceBytes> {
    let bytes = capacity(ranks) + SPARE;
    let unused = UNUSED.take(|memory| memory.holds(context, bytes));
    unused.map_or_else(|| DeviceBytes::new(context, bytes), Ok)
}

/// An operation in place, at the start of the scratch memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum HostCall {
    Barrier,
    Broadcast(usize),
    AllReduce(DataType, ReduceOp),
    Send(usize),
    Recv(usize),
}

/// Made with the communicator, because allocating can wait for a peer's kernel.
pub(crate) struct HostScratch {
    /// Until the communicator has ended.
    held: Option<(DeviceBytes, Arc<Quarantine>)>,
    /// All ranks cut long messages by it.
    pub capacity: usize,
    /// Calls that have run before on so many bytes, and so do not wait for the peers to connect.
    pub connected: HashSet<(HostCall, usize)>,
}

impl HostScratch {
    /// `context` is current.
    pub(super) fn new(
        context: &Arc<CudaContext>,
        ranks: usize,
        identity: Option<Digest>,
        reservation: &mut Reservation,
    ) -> DriverResult<Self> {
        let capacity = capacity(ranks);
        let reserved = (reservation.0).take_if(|memory| memory.holds(context, capacity + SPARE));
        let memory = reserved.map_or_else(|| take_unused(context, ranks), Ok)?;
        Ok(Self {
            held: Some((memory, Quarantine::of(identity))),
            capacity,
            connected: HashSet::new(),
        })
    }

    pub(crate) fn memory(&self) -> Option<&DeviceBytes> {
        self.held.as_ref().map(|(memory, _)| memory)
    }

    /// A byte that any kernel may write at any time, since nobody uses its value.
    pub(super) fn spare_byte(&self) -> u64 {
        self.memory().map_or(0, DeviceBytes::address) + self.capacity as u64
    }

    /// Lets other communicators have the memory. This rank's kernels must have ended.
    pub(crate) fn release(&mut self, has_failed: bool) {
        if let Some((memory, quarantine)) = self.held.take() {
            (if has_failed { &quarantine.0 } else { &UNUSED }).put([memory]);
        }
    }
}
