//! What the calls on one layer of experts share.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::kernels::{LocalKernels, Matrix, Routing, Transfer};
use super::shape::{ExpertShape, Layout};
use crate::comm::Comm;
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::module::{Kernel, parameter};
use crate::operations::call::{Enqueue, Plan};
use crate::operations::signature::{Kind, Signature};
use crate::peer::{PIECE_BYTES, Peers, STRIPE_BYTES, grid_for_packets, threads_for_pieces};
use crate::types::buffer::Operand;
use crate::types::digest::of_lengths;
use crate::types::element::DataType;
use crate::types::error::Result;

/// The kernels that reach the other ranks' memory.
pub(super) struct PeerKernels {
    /// For a dispatch and for a combine, and the same in packets.
    pub kernels: [Kernel; 4],
    pub peers: Peers,
    /// Where they reach this rank's memory.
    pub address: u64,
    pub most_blocks: usize,
}

pub(super) struct Layer {
    pub shape: ExpertShape,
    pub data_type: DataType,
    pub layout: Layout,
    /// Among the communicator's layers.
    pub number: usize,
    pub rank: usize,
    pub ranks: usize,
    pub bad_id: u64,
    pub local: LocalKernels,
    /// Without them NCCL moves the data.
    pub peer: Option<PeerKernels>,
}

/// A buffer with its name, and the type and length that it must have.
pub(super) type Argument<'a> = (&'static str, Operand<'a>, DataType, usize);

/// Where an array lies, in memory that starts at `base`.
pub(super) fn at(base: u64, array: &Range<usize>) -> u64 {
    base + array.start as u64
}

impl Layer {
    /// For all ranks' tokens.
    pub(super) fn rows(&self) -> usize {
        self.ranks * self.shape.max_tokens
    }

    /// Of one rank's tokens.
    pub(super) fn choices(&self) -> usize {
        self.shape.max_tokens * self.shape.top_k
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.shape.hidden * self.data_type.size()
    }

    /// Where the kernels that move tokens reach the memory that lies at `address`.
    pub(super) fn base(&self, address: u64) -> u64 {
        self.peer.as_ref().map_or(address, |peer| peer.address)
    }

    pub(super) fn routing(&self, base: u64, tokens: usize) -> Routing {
        Routing {
            ids: 0,
            weights: 0,
            sent_ids: at(base, &self.layout.sent_ids),
            received_ids: at(base, &self.layout.ids),
            received_weights: at(base, &self.layout.weights),
            bad_id: self.bad_id,
            tokens: tokens as u32,
            max_tokens: self.shape.max_tokens as u32,
            top_k: self.shape.top_k as u32,
            experts_each: (self.shape.experts / self.ranks) as u32,
            rank: self.rank as u32,
            ranks: self.ranks as u32,
        }
    }

    /// The ranks must agree on the layer, and on how many `floats` go with each row.
    pub(super) fn signature(&self, kind: Kind, data_type: DataType, floats: usize) -> Signature {
        Signature {
            count: Some(self.shape.max_tokens * self.shape.hidden),
            data_type: Some(data_type),
            row_len: self.shape.hidden as u32,
            lengths: of_lengths([self.number, floats]),
            ..Signature::of(kind)
        }
    }

    /// Checks that each argument has its type and length, and launches `call` on them and then `memory`.
    #[track_caller]
    pub(super) fn launch<'a>(
        &self,
        comm: &Comm,
        signature: &Signature,
        arguments: impl IntoIterator<Item = Argument<'a>>,
        memory: Operand<'a>,
        call: &dyn Enqueue,
    ) -> Result<()> {
        let (validator, mut operands) = (
            comm.target.state.validator(signature.kind),
            ArrayVec::<_, 5>::new(),
        );
        for (name, operand, data_type, len) in arguments {
            validator.length(name, operand.len, len)?;
            validator.buffer(name, &operand, Some(data_type))?;
            operands.push(operand);
        }
        operands.push(memory);
        let is_compound = self.peer.is_none() && signature.is_collective();
        enqueue(&mut [Entry {
            plan: Plan {
                is_compound,
                ..Plan::SIMPLE
            },
            ..Entry::new(&comm.target, signature, &mut operands, call, comm.caller())
        }])
    }
}

impl PeerKernels {
    /// # Safety
    /// The addresses are this layer's, from [`Layer::base`], and those of buffers that the stream may
    /// use. The stream follows the layer's earlier calls, and its context is current.
    pub(super) unsafe fn launch(
        &self,
        is_combine: bool,
        layer: &Layer,
        (routing, rows, floats): (Routing, Matrix, Matrix),
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (tokens, row_bytes) = (layer.shape.max_tokens, rows.row_bytes as usize);
        // Both kernels keep a count for each block, so they have the same blocks.
        let blocks = (tokens * layer.row_bytes().div_ceil(STRIPE_BYTES)).min(self.most_blocks);
        // Few tokens are cut finer, so that all blocks share them.
        let pieces = row_bytes.div_ceil(PIECE_BYTES).max(blocks.div_ceil(tokens));
        let piece_bytes = row_bytes.div_ceil(pieces).next_multiple_of(STRIPE_BYTES);
        let (first, (blocks, threads)) = match layer.layout.slots {
            0 => (
                0,
                (
                    blocks,
                    threads_for_pieces(layer.rows() * row_bytes / blocks),
                ),
            ),
            slots => (2, grid_for_packets(slots, self.most_blocks)),
        };
        let call = Transfer {
            peers: self.peers,
            routing,
            rows,
            floats,
            pieces: row_bytes.div_ceil(piece_bytes) as u32,
            piece_bytes: piece_bytes as u32,
        };
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe {
            self.kernels[first + usize::from(is_combine)].launch(
                (blocks, 1),
                threads,
                &mut [parameter(&call)],
                stream,
            )
        }
    }
}
