//! Communicators for the cases, and the barriers that ranks on one GPU need.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nccl::cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use nccl::{Comm, CommBuilder, Element, UniqueId};
use nccl_harness::{Rank, Result};

/// The world's communicator, once all ranks have left the case before.
pub fn comm(rank: &mut Rank) -> Result<Rc<Comm>> {
    rank.barrier();
    rank.cached(|rank| {
        let stream = CudaContext::new(rank.device())?.new_stream()?;
        join(rank, Comm::builder(), stream)
    })
}

/// A communicator that the case may spoil.
pub fn own_comm(rank: &mut Rank, builder: CommBuilder) -> Result<Comm> {
    let stream = Arc::clone(comm(rank)?.stream());
    join(rank, builder, stream)
}

fn join(rank: &Rank, builder: CommBuilder, stream: Arc<CudaStream>) -> Result<Comm> {
    let own = (rank.rank() == 0).then(UniqueId::new).transpose()?;
    let id = rank.broadcast(own.map_or_else(Vec::new, |id| id.as_bytes().to_vec()));
    let id = UniqueId::from_bytes(id.as_slice().try_into()?);
    let builder = builder.timeout(Duration::from_secs(15));
    let comm = builder.init(stream, &id, rank.rank(), rank.size())?;
    rank.barrier();
    Ok(comm)
}

/// A handle whose buffers cudarc does not track.
pub fn without_tracking(comm: &Comm) -> Result<Comm> {
    let context = CudaContext::new(comm.stream().context().ordinal())?;
    // SAFETY: the context's buffers are only used on its one stream.
    unsafe { context.disable_event_tracking() };
    Ok(comm.on(&context.new_stream()?))
}

/// Runs `calls` to their end while no rank does anything else.
pub fn together<T>(rank: &Rank, comm: &Comm, calls: impl FnOnce() -> nccl::Result<T>) -> Result<T> {
    rank.barrier();
    let value = calls()?;
    comm.synchronize()?;
    rank.barrier();
    Ok(value)
}

pub fn download<T: Element>(comm: &Comm, buffer: &impl DevicePtr<T>) -> Result<Vec<T>> {
    Ok(comm.stream().clone_dtoh(buffer)?)
}

/// The sum of `rank + 1` over the ranks.
pub fn triangle(comm: &Comm) -> usize {
    comm.size() * (comm.size() + 1) / 2
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: nccl::Result<T>, words: &str) {
    let message = outcome.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
