//! A dispatch's launch. Where NCCL moves the data, every rank gathers all tokens.

use std::ops::Range;

use super::kernels::{Local, Matrix, Routing, Work};
use super::layer::{Layer, at};
use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::memory::copy;
use crate::ffi::module::parameter;
use crate::ffi::nccl::Status;
use crate::operations::AllGather;
use crate::operations::call::Enqueue;
use crate::operations::launch_args::LaunchArgs;
use crate::types::element::DataType;
use crate::types::error::Result;

/// Its buffers are `x`, the ids, the weights, any scales, and the layer's memory. They have been checked.
pub(super) struct Dispatch<'l> {
    pub layer: &'l Layer,
    pub tokens: usize,
    pub row_bytes: usize,
    /// For each row.
    pub scales: usize,
}

impl Dispatch<'_> {
    fn arguments(&self, buffers: &[Span]) -> (Routing, Matrix, Matrix) {
        let (layer, base) = (
            self.layer,
            self.layer.base(buffers[buffers.len() - 1].address),
        );
        let matrix = |buffer: usize, array, row_bytes: usize| Matrix {
            from: if row_bytes > 0 {
                buffers[buffer].address
            } else {
                0
            },
            through: at(base, array),
            row_bytes: row_bytes as u32,
            ..Matrix::default()
        };
        let routing = Routing {
            ids: buffers[1].address,
            weights: buffers[2].address,
            ..layer.routing(base, self.tokens)
        };
        (
            routing,
            matrix(0, &layer.layout.rows, self.row_bytes),
            matrix(3, &layer.layout.scales, 4 * self.scales),
        )
    }
}

impl Enqueue for Dispatch<'_> {
    fn before(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        let layer = self.layer;
        if layer.peer.is_some() {
            return Ok(());
        }
        let (routing, rows, scales) = self.arguments(buffers);
        for Matrix {
            from,
            through,
            row_bytes,
            ..
        } in [rows, scales]
        {
            let address =
                through + (layer.rank * layer.shape.max_tokens) as u64 * u64::from(row_bytes);
            let bytes = self.tokens * row_bytes as usize;
            if bytes > 0 {
                // SAFETY: the buffer holds so many rows, and the layer's memory has room for this rank's.
                unsafe { copy(Span { address, bytes }, from, stream) }?;
            }
        }
        // SAFETY: that is the kernel's parameter, and the launch has acquired its memory.
        unsafe {
            (layer.local).launch(
                Local::OfferChoices,
                Work::Items(layer.choices()),
                &mut [parameter(&routing)],
                stream,
            )
        }
    }

    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        let (layer, arguments @ (routing, rows, scales)) =
            (self.layer, self.arguments(args.buffers));
        if let Some(peer) = &layer.peer {
            // SAFETY: the launch has acquired the buffers, and the layer's memory orders its calls.
            let launched = unsafe { peer.launch(false, layer, arguments, args.stream_ref()) };
            return launched
                .map(|()| Status::Done)
                .map_err(|error| args.caller.origin.cuda(error));
        }
        let (mut status, choice_bytes) = (Status::Done, 4 * layer.shape.top_k);
        let arrays = [
            (rows.through, self.row_bytes),
            (scales.through, 4 * self.scales),
            (routing.received_ids, choice_bytes),
            (routing.received_weights, choice_bytes),
        ];
        for (address, row_bytes) in arrays.into_iter().filter(|(_, bytes)| *bytes > 0) {
            let args = LaunchArgs {
                data_type: DataType::U8,
                ..args.at(address, address)
            };
            let part = layer.shape.max_tokens * row_bytes;
            // SAFETY: each array has such a part for each rank, and the call is compound.
            status = unsafe { AllGather::enqueue(&args, layer.rank * part, part) }?;
        }
        Ok(status)
    }

    fn after(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        let layer = self.layer;
        if layer.peer.is_some() {
            return Ok(());
        }
        let (routing, work) = (
            self.arguments(buffers).0,
            Work::Items(layer.ranks * layer.choices()),
        );
        // SAFETY: as before NCCL's calls.
        unsafe {
            (layer.local).launch(
                Local::KeepOwnChoices,
                work,
                &mut [parameter(&routing)],
                stream,
            )
        }
    }

    fn packed(&self) -> Range<usize> {
        0..usize::MAX
    }
}
