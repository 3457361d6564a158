//! The kernels of `kernels/`, and their arguments.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::module::{Kernel, Module};
use crate::peer::Peers;
use crate::types::paths::{THREADS, VECTOR_BYTES};

pub(super) static PEER: Module<4> = Module::new(
    concat!(include_str!("kernels/peer.ptx"), "\0"),
    [
        c"nccl_rs_dispatch",
        c"nccl_rs_combine",
        c"nccl_rs_dispatch_in_packets",
        c"nccl_rs_combine_in_packets",
    ],
);

static LOCAL: Module<7> = Module::new(
    concat!(include_str!("kernels/local.ptx"), "\0"),
    [
        c"nccl_rs_offer_choices",
        c"nccl_rs_keep_own_choices",
        c"nccl_rs_add_results",
        c"nccl_rs_count_groups",
        c"nccl_rs_place_groups",
        c"nccl_rs_fill_groups",
        c"nccl_rs_weigh_groups",
    ],
);

/// In the order of their module.
#[derive(Clone, Copy)]
pub(super) enum Local {
    OfferChoices,
    KeepOwnChoices,
    AddResults,
    CountGroups,
    PlaceGroups,
    FillGroups,
    WeighGroups,
}

/// What a local kernel's work is divided by.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// A thread for each.
    Items(usize),
    /// A block for each.
    Blocks(usize),
    /// A block for each of so many rows of so many bytes.
    Rows(usize, usize),
}

pub(super) struct LocalKernels([Kernel; 7]);

impl LocalKernels {
    pub(super) fn load(context: &Arc<CudaContext>) -> DriverResult<Self> {
        LOCAL.load(context).map(Self)
    }

    /// # Safety
    /// `parameters` point to the kernel's own, and the stream may use the memory that they name. Its
    /// context is current.
    pub(super) unsafe fn launch(
        &self,
        kernel: Local,
        work: Work,
        parameters: &mut [*mut c_void],
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (blocks, threads) = match work {
            Work::Items(items) => (items.div_ceil(THREADS), THREADS),
            Work::Blocks(blocks) => (blocks, THREADS),
            Work::Rows(rows, bytes) => (
                rows,
                bytes
                    .div_ceil(VECTOR_BYTES)
                    .next_multiple_of(32)
                    .min(THREADS),
            ),
        };
        // SAFETY: the contract is the same, and these kernels take any grid.
        unsafe {
            self.0[kernel as usize].launch(
                (blocks.clamp(1, 1 << 16), 1),
                threads,
                parameters,
                stream,
            )
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub ids: u64,
    pub weights: u64,
    pub sent_ids: u64,
    pub received_ids: u64,
    pub received_weights: u64,
    pub bad_id: u64,
    pub tokens: u32,
    pub max_tokens: u32,
    pub top_k: u32,
    pub experts_each: u32,
    pub rank: u32,
    pub ranks: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Matrix {
    pub from: u64,
    pub through: u64,
    pub to: u64,
    pub row_bytes: u32,
    pub data_type: u32,
}

#[repr(C)]
pub(super) struct Transfer {
    pub peers: Peers,
    pub routing: Routing,
    pub rows: Matrix,
    pub floats: Matrix,
    pub pieces: u32,
    pub piece_bytes: u32,
}

#[repr(C)]
pub(super) struct Groups {
    pub ids: u64,
    pub weights: u64,
    pub places: u64,
    pub counts: u64,
    pub offsets: u64,
    pub rows: u32,
    pub top_k: u32,
    pub first_expert: u32,
    pub experts: u32,
    pub alignment: u32,
    pub capacity: u32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::layout::assert_layout;

    #[test]
    fn the_arguments_are_the_kernels() {
        let source = concat!(
            include_str!("../peer/kernels/peers.cuh"),
            include_str!("kernels/routing.cuh"),
            include_str!("kernels/transfer.cuh"),
            include_str!("kernels/local.cu")
        );
        assert_layout! { source, Routing {
            ids, weights, sent_ids, received_ids, received_weights, bad_id, tokens, max_tokens, top_k, experts_each, rank, ranks
        } }
        assert_layout! { source, Matrix { from, through, to, row_bytes, data_type } }
        assert_layout! { source, Transfer { peers, routing, rows, floats, pieces, piece_bytes } }
        assert_layout! { source, Groups {
            ids, weights, places, counts, offsets, rows, top_k, first_expert, experts, alignment, capacity
        } }
    }

    #[test]
    fn the_peer_kernels_may_start_early() {
        crate::ffi::early_launch::assert_all_wait(include_str!("kernels/peer.ptx"), 4);
    }
}
