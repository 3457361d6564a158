//! The entry points of puts and signals.

use super::calls::{issue, span};
use super::operation::Operation;
use super::reduce::DataType;
use super::status::Status;
use super::{Result, registration, require};
use crate::boundary::{Handle, Ptr};
use crate::cuda::heap::Span;

fn signal_index(index: i32, context: i32, flags: u32) -> Result<u64> {
    require(
        (index, context, flags) == (0, 0, 0),
        "sigIdx, ctx and flags must be 0",
    )
    .map(|()| index as u64)
}

pub extern "C" fn ncclPutSignal(
    from: u64,
    count: usize,
    data_type: DataType,
    peer: i32,
    window: Handle,
    offset: usize,
    index: i32,
    context: i32,
    flags: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    issue("ncclPutSignal", comm, stream, |comm| {
        let (peer, input) = (
            comm.peer(peer)?,
            span("ncclPutSignal", comm, from, count, data_type)?,
        );
        let address = registration::put_target(comm, input, window, peer, offset)?;
        Ok(Some(Operation::Signal {
            peer,
            index: signal_index(index, context, flags)?,
            input,
            address,
        }))
    })
}

pub extern "C" fn ncclSignal(
    peer: i32,
    index: i32,
    context: i32,
    flags: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    issue("ncclSignal", comm, stream, |comm| {
        let (peer, input) = (comm.peer(peer)?, Span::new("ncclSignal", comm.device, 0, 0));
        Ok(Some(Operation::Signal {
            peer,
            index: signal_index(index, context, flags)?,
            input,
            address: 0,
        }))
    })
}

pub extern "C" fn ncclWaitSignal(
    count: i32,
    descriptors: Ptr<[i32; 4]>,
    comm: Handle,
    stream: Handle,
) -> Status {
    issue("ncclWaitSignal", comm, stream, |comm| {
        require(count > 0, "there must be at least one descriptor")?;
        let mut signals = Vec::new();
        for [times, peer, index, context] in descriptors.read(count as usize) {
            require(times > 0, "opCnt must be positive")?;
            signals.extend(vec![
                (comm.peer(peer)?, signal_index(index, context, 0)?);
                times as usize
            ]);
        }
        Ok(Some(Operation::WaitSignal(signals)))
    })
}
