//! A combine's launch. Where NCCL moves the data, every rank gets all results for its tokens.

use std::ops::Range;

use super::grouping::Grouping;
use super::kernels::{Local, Matrix, Routing, Work};
use super::layer::{Layer, at};
use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::memory::copy;
use crate::ffi::module::parameter;
use crate::ffi::nccl::Status;
use crate::operations::call::Enqueue;
use crate::operations::launch_args::LaunchArgs;
use crate::peer::type_number;
use crate::types::element::DataType;
use crate::types::error::Result;

/// Its buffers are `y`, `out`, any floats for the choices with their output, and the layer's memory.
/// They have been checked.
pub(super) struct Combine<'l> {
    pub layer: &'l Layer,
    pub tokens: usize,
    pub has_floats: bool,
    /// If `y` is grouped by expert.
    pub grouping: Option<Grouping<'l>>,
}

impl Combine<'_> {
    /// The experts have finished with the rows and weights, so those hold what NCCL sends and what has
    /// been weighed.
    fn arguments(&self, buffers: &[Span]) -> (Routing, Matrix, Matrix) {
        let (layer, layout) = (self.layer, &self.layer.layout);
        let (base, is_copied) = (
            layer.base(buffers[buffers.len() - 1].address),
            layer.peer.is_none(),
        );
        let rows = Matrix {
            from: if is_copied || self.grouping.is_some() {
                at(base, &layout.rows)
            } else {
                buffers[0].address
            },
            through: at(base, &layout.results),
            to: buffers[1].address,
            row_bytes: layer.row_bytes() as u32,
            data_type: type_number(layer.data_type),
        };
        let floats = self.has_floats.then(|| Matrix {
            from: if is_copied {
                at(base, &layout.weights)
            } else {
                buffers[2].address
            },
            through: at(base, &layout.returned_floats),
            to: buffers[3].address,
            row_bytes: 4 * layer.shape.top_k as u32,
            data_type: type_number(DataType::F32),
        });
        (
            layer.routing(base, self.tokens),
            rows,
            floats.unwrap_or_default(),
        )
    }
}

impl Enqueue for Combine<'_> {
    fn before(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        let (_, rows, floats) = self.arguments(buffers);
        // SAFETY: the launch has acquired the buffers. Those that are copied are as long as their arrays.
        unsafe {
            match &self.grouping {
                Some(grouping) => grouping.weigh(
                    buffers[0].address,
                    buffers[buffers.len() - 1].address,
                    stream,
                )?,
                None if self.layer.peer.is_some() => {}
                None => copy(
                    Span {
                        address: rows.from,
                        ..buffers[0]
                    },
                    buffers[0].address,
                    stream,
                )?,
            }
            if self.has_floats && self.layer.peer.is_none() {
                copy(
                    Span {
                        address: floats.from,
                        ..buffers[2]
                    },
                    buffers[2].address,
                    stream,
                )?;
            }
        }
        Ok(())
    }

    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        let (layer, arguments @ (_, rows, floats)) = (self.layer, self.arguments(args.buffers));
        if let Some(peer) = &layer.peer {
            // SAFETY: the launch has acquired the buffers, and the layer's memory orders its calls.
            let launched = unsafe { peer.launch(true, layer, arguments, args.stream_ref()) };
            return launched
                .map(|()| Status::Done)
                .map_err(|error| args.caller.origin.cuda(error));
        }
        let mut status = Status::Done;
        for matrix in [rows, floats].into_iter().filter(|matrix| matrix.from != 0) {
            let args = LaunchArgs {
                data_type: DataType::U8,
                ..args.at(matrix.from, matrix.through)
            };
            let part = layer.shape.max_tokens * matrix.row_bytes as usize;
            // SAFETY: both arrays have such a part for each rank, and the call is compound.
            status = unsafe { args.exchange(args.parts(part), args.parts(part)) }?;
        }
        Ok(status)
    }

    fn after(&self, buffers: &[Span], stream: StreamRef<'_>) -> DriverResult<()> {
        let layer = self.layer;
        if layer.peer.is_some() {
            return Ok(());
        }
        let ((routing, rows, floats), work) = (
            self.arguments(buffers),
            Work::Rows(self.tokens, layer.row_bytes()),
        );
        let parameters = &mut [parameter(&routing), parameter(&rows), parameter(&floats)];
        // SAFETY: these are the kernel's parameters, and the launch has acquired their memory.
        unsafe {
            layer
                .local
                .launch(Local::AddResults, work, parameters, stream)
        }
    }

    fn packed(&self) -> Range<usize> {
        0..usize::MAX
    }
}
