//! Sorting a dispatch's rows by expert, and weighing the results back into those rows.

use super::kernels::{Groups, Local, Matrix, Work};
use super::layer::{Layer, at};
use super::shape::MOST;
use crate::ffi::cuda::{DriverResult, StreamRef};
use crate::ffi::module::parameter;
use crate::ffi::nccl::Status;
use crate::operations::call::Enqueue;
use crate::operations::launch_args::LaunchArgs;
use crate::peer::type_number;
use crate::types::error::Result;

#[derive(Clone, Copy)]
pub(super) struct Grouping<'l> {
    layer: &'l Layer,
    alignment: usize,
    /// The most rows that the groups can take.
    pub capacity: usize,
}

impl<'l> Grouping<'l> {
    pub(super) fn new(layer: &'l Layer, alignment: usize) -> Result<Self, String> {
        let experts = layer.shape.experts / layer.ranks;
        let most = (MOST - 1) / experts + 1;
        if !(1..=most).contains(&alignment) {
            return Err(format!(
                "`alignment` is {alignment}, but must be from 1 to {most} rows"
            ));
        }
        let capacity = layer.ranks * layer.choices() + experts * (alignment - 1);
        Ok(Self {
            layer,
            alignment,
            capacity,
        })
    }

    fn groups(&self, memory: u64) -> Groups {
        let (layer, layout) = (self.layer, &self.layer.layout);
        let experts = layer.shape.experts / layer.ranks;
        Groups {
            ids: at(memory, &layout.ids),
            weights: at(memory, &layout.weights),
            places: at(memory, &layout.places),
            counts: at(memory, &layout.counts),
            offsets: at(memory, &layout.offsets),
            rows: layer.rows() as u32,
            top_k: layer.shape.top_k as u32,
            first_expert: (layer.rank * experts) as u32,
            experts: experts as u32,
            alignment: self.alignment as u32,
            capacity: self.capacity as u32,
        }
    }

    /// Replaces the layer's rows.
    ///
    /// # Safety
    /// The stream may read a row for all of the capacity at `y`, and use the layer's `memory`, whose last
    /// dispatch was grouped so. Its context is current.
    pub(super) unsafe fn weigh(
        &self,
        y: u64,
        memory: u64,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let (layer, groups) = (self.layer, self.groups(memory));
        let rows = Matrix {
            from: y,
            to: at(memory, &layer.layout.rows),
            row_bytes: layer.row_bytes() as u32,
            data_type: type_number(layer.data_type),
            ..Matrix::default()
        };
        let (work, parameters) = (
            Work::Rows(layer.rows(), layer.row_bytes()),
            &mut [parameter(&groups), parameter(&rows)],
        );
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe {
            layer
                .local
                .launch(Local::WeighGroups, work, parameters, stream)
        }
    }
}

/// Its buffers are the grouped rows, any grouped scales, and the layer's memory. They have been checked.
impl Enqueue for Grouping<'_> {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        let (layer, groups, stream) = (self.layer, self.groups(args.output), args.stream_ref());
        let outputs = args.buffers[..args.buffers.len() - 1]
            .iter()
            .zip([&layer.layout.rows, &layer.layout.scales]);
        // SAFETY: these are the kernels' parameters, and the launch has acquired their memory.
        let launch = || unsafe {
            let local = &layer.local;
            local.launch(
                Local::CountGroups,
                Work::Blocks(groups.experts as usize),
                &mut [parameter(&groups)],
                stream,
            )?;
            local.launch(
                Local::PlaceGroups,
                Work::Blocks(1),
                &mut [parameter(&groups)],
                stream,
            )?;
            for (output, array) in outputs {
                let row_bytes = output.bytes / self.capacity;
                let rows = Matrix {
                    from: at(args.output, array),
                    to: output.address,
                    row_bytes: row_bytes as u32,
                    ..Matrix::default()
                };
                let parameters = &mut [parameter(&groups), parameter(&rows)];
                local.launch(
                    Local::FillGroups,
                    Work::Rows(layer.rows().max(groups.experts as usize), row_bytes),
                    parameters,
                    stream,
                )?;
            }
            Ok(Status::Done)
        };
        launch().map_err(|error| args.caller.origin.cuda(error))
    }
}
