//! The collectives that fusion serves, each in place.

use crate::ffi::cuda::Span;
use crate::ffi::nccl::Status;
use crate::operations::call::{Enqueue, Plan};
use crate::operations::launch_args::LaunchArgs;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::operations::validator::Validator;
use crate::operations::{AllReduce, Broadcast};
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::reduction::Operator;

#[derive(Clone, Copy)]
pub(super) enum Collective {
    AllReduce(Operator),
    /// From this root, which is a rank.
    Broadcast(usize),
}

impl Collective {
    /// What it is called on all the buffers, and on one.
    pub(super) fn kinds(self) -> (Kind, Kind) {
        match self {
            Self::AllReduce(_) => (Kind::AllReduceFused, Kind::AllReduce),
            Self::Broadcast(_) => (Kind::BroadcastFused, Kind::Broadcast),
        }
    }

    /// Checks the whole, as one call on `total` elements.
    pub(super) fn signature(
        self,
        validator: Validator<'_>,
        total: usize,
        data_type: DataType,
    ) -> Result<Signature> {
        match self {
            Self::AllReduce(op) => {
                validator.reducing(validator.signature(total, data_type, Peers::All), op)
            }
            Self::Broadcast(root) => Ok(validator.signature(total, data_type, Peers::Root(root))),
        }
    }

    /// For a call on so many `buffers`.
    pub(super) fn plan(self, buffers: usize) -> Plan {
        let is_compound = buffers > 1 || matches!(self, Self::AllReduce(op) if op.is_compound());
        Plan {
            is_compound,
            ..Plan::SIMPLE
        }
    }

    pub(super) fn reads_on(self, rank: usize) -> bool {
        !matches!(self, Self::Broadcast(root) if rank != root)
    }

    pub(super) fn writes_on(self, rank: usize) -> bool {
        !matches!(self, Self::Broadcast(root) if rank == root)
    }

    /// # Safety
    /// The stream in `args` may write `buffers`.
    pub(super) unsafe fn enqueue_each<'b>(
        self,
        args: &LaunchArgs,
        buffers: impl IntoIterator<Item = &'b Span>,
    ) -> Result<Status> {
        let (mut status, shift) = (Status::Done, args.data_type.size().ilog2());
        for buffer in buffers.into_iter().filter(|buffer| buffer.bytes > 0) {
            let args = &args.at(buffer.address, buffer.address);
            let count = buffer.bytes >> shift;
            // SAFETY: the buffer holds `count` elements, and a root is a rank.
            status = unsafe {
                match self {
                    Self::AllReduce(op) => AllReduce::enqueue(args, count, op),
                    Self::Broadcast(root) => Broadcast::enqueue(args, count, root),
                }
            }?;
        }
        Ok(status)
    }
}

/// On each buffer as it is.
impl Enqueue for Collective {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        // SAFETY: these are the call's own buffers, all outputs.
        unsafe { self.enqueue_each(args, args.buffers) }
    }
}
