//! The calls that the ranks make while they set up or connect. They are made on a helper thread, and
//! count as one in the history.

use std::panic::Location;

use super::exchange::{Exchange, move_to_private_stream};
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::operations::Operation;
use crate::operations::signature::{Kind, Signature};
use crate::state::target::StreamTarget;
use crate::supervise::wait::synchronize;
use crate::types::error::Result;

impl<'t> Exchange<'t> {
    /// Moves `target` to the communicator's private stream.
    pub(crate) fn for_trials(
        target: &'t mut StreamTarget,
        kind: Kind,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        move_to_private_stream(target, kind.name())?;
        Self::begin(target, &Signature::of(kind), location)
    }

    pub(crate) fn run<'a>(&self, operation: impl Operation<'a>) -> Result<()> {
        let mut call = operation.lower(&self.target.state)?;
        enqueue(&mut [Entry {
            sequence: Some(self.sequence),
            is_on_helper: true,
            ..Entry::of(self.target, &mut call, Location::caller())
        }])
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        synchronize(self.target, self.kind.name())
    }
}
