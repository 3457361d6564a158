//! The calls that the ranks make while they set up or connect.

use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::DriverError;

use super::exchange::{Exchange, move_to_private_stream};
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::ffi::cuda::StreamRef;
use crate::operations::Operation;
use crate::operations::signature::{Kind, Signature};
use crate::state::comm_state::CommState;
use crate::state::target::StreamTarget;
use crate::supervise::wait::synchronize;
use crate::types::error::{Error, Origin, Result};
use crate::types::reduction::ReduceOp;

/// All of its calls count as one in the history. They are made on a helper thread.
pub(crate) struct Trial<'t> {
    pub exchange: Exchange<'t>,
}

impl<'t> Trial<'t> {
    /// Moves `target` to the communicator's private stream.
    pub(crate) fn begin(
        target: &'t mut StreamTarget,
        kind: Kind,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        move_to_private_stream(target, kind.name())?;
        Exchange::begin(target, &Signature::of(kind), location).map(|exchange| Self { exchange })
    }

    pub(crate) fn target(&self) -> &'t StreamTarget {
        self.exchange.target
    }

    pub(crate) fn state(&self) -> &'t Arc<CommState> {
        &self.target().state
    }

    pub(crate) fn stream(&self) -> StreamRef<'t> {
        self.target().stream()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.state().origin(self.exchange.kind.name())
    }

    pub(crate) fn failed(&self) -> impl Fn(DriverError) -> Error + Copy + use<> {
        let origin = self.origin();
        move |error| origin.cuda(error)
    }

    pub(crate) fn run<'a>(&self, operation: impl Operation<'a>) -> Result<()> {
        let mut call = operation.lower(self.state())?;
        enqueue(&mut [Entry {
            sequence: Some(self.exchange.sequence),
            is_on_helper: true,
            ..Entry::of(self.target(), &mut call, Location::caller())
        }])
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        synchronize(self.target(), self.exchange.kind.name())
    }

    /// The least of the ranks' values at each place.
    pub(crate) fn least<const N: usize>(&mut self, own: [usize; N]) -> Result<[usize; N]> {
        let mut values = own.map(|value| value as u64);
        self.exchange.all_reduce(&mut values, ReduceOp::Min)?;
        Ok(values.map(|value| value as usize))
    }
}
