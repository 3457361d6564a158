//! Putting a profile's events around a launch.

use super::entry::{Entry, StreamBatch};
use crate::ffi::cuda::{DriverResult, SharedEvent, StreamRef};
use crate::profile::Profile;
use crate::profile::launch::{Begun, Calls};

/// Times one batch of a launch.
pub(super) struct Timer<'e> {
    profile: &'e Profile,
    calls: Calls,
    begun: Option<Begun>,
}

impl<'e> Timer<'e> {
    /// `None` unless `batch` is profiled. Its context must be current.
    #[inline]
    pub(super) fn start(batch: &StreamBatch<'e>, entries: &[Entry<'_, '_>]) -> Option<Self> {
        let profile = (batch.state().profile.as_deref()).filter(|_| !batch.is_capturing)?;
        let own = || entries.iter().filter(|entry| batch.holds(entry.target));
        let first = own().next().expect("a batch has a call");
        let mut calls = Calls::starting_with(first.signature, first.location);
        own().for_each(|entry| calls.add(entry.signature, entry.operands, batch.state().size));
        Some(Self {
            profile,
            calls,
            begun: profile.begin(batch.target.stream()),
        })
    }

    /// `mark` places the launch's marker, with the event that it is given.
    #[inline]
    pub(super) fn stop(
        self,
        stream: StreamRef<'_>,
        mark: impl FnOnce(Option<&SharedEvent>) -> DriverResult<u64>,
    ) -> DriverResult<u64> {
        let marker = mark(self.begun.as_ref().map(Begun::end_event))?;
        self.profile.end(self.begun, self.calls, stream, marker);
        Ok(marker)
    }

    #[cold]
    pub(super) fn cancel(self) {
        if let Some(begun) = self.begun {
            self.profile.cancel(begun);
        }
    }
}
