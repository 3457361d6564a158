//! The points at which the core calls a feature.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::entry::{Entry, Launch, Marker, StreamBatch};
use super::temporaries::Buffers;
use crate::control::Place;
use crate::ffi::cuda::DriverResult;
use crate::operations::call::Staging;
use crate::state::comm_state::{CommState, HandleGuard};
use crate::types::buffer::Operand;
use crate::types::error::Result;

/// A launch that has been checked, as one of its features sees it.
pub(crate) struct Checked<'l, 'e, 'a> {
    pub entries: &'l mut [Entry<'e, 'a>],
    /// The feature's own, and those whose features come later.
    pub batches: &'l [StreamBatch<'e>],
    pub joined: Joined,
    /// Among the first batch's features that have joined.
    pub next: usize,
    pub stages: &'l dyn Fn(&mut [Entry<'e, 'a>]) -> Result<()>,
}

impl<'e> Checked<'_, 'e, '_> {
    pub(crate) fn batch(&self) -> &StreamBatch<'e> {
        &self.batches[0]
    }

    /// Goes on to the other features, and then to the stages.
    pub(crate) fn proceed(mut self) -> Result<()> {
        while let [batch, others @ ..] = self.batches {
            self.next += 1;
            if let Some(feature) = self.joined.of(batch.state()).get(self.next - 1) {
                return feature.around(self);
            }
            (self.batches, self.next) = (others, 0);
        }
        (self.stages)(self.entries)
    }
}

/// What a communicator has beyond plain calls.
///
/// The first six methods are a launch's, in its order. They are called only once the feature has
/// [joined](Features::join_launches), or for a call that may need staging.
pub(crate) trait Feature: Any + Send + Sync {
    /// After the check, once for each batch, and with nothing locked. It may refuse the launch, make
    /// launches of its own first, and hold things while the launch proceeds.
    fn around(&self, launch: Checked<'_, '_, '_>) -> Result<()> {
        launch.proceed()
    }

    /// For each call. It may give NCCL temporary memory in place of a buffer.
    fn stage(&self, _: &mut Buffers<'_, '_, '_>) -> DriverResult<()> {
        Ok(())
    }

    /// Just before the kernels. An error refuses the launch, unless it is NCCL's.
    fn before(&self, _: &Launch<'_, '_, '_>) -> Result<()> {
        Ok(())
    }

    /// However the kernels' launch has gone. The batch's stream must follow any other that the feature
    /// has used for them.
    fn join(&self, _: &Launch<'_, '_, '_>) -> Result<()> {
        Ok(())
    }

    /// Once they are in their streams. An error aborts the communicator.
    fn after(&self, _: &Launch<'_, '_, '_>) -> Result<()> {
        Ok(())
    }

    /// However the launch has gone, unless it is captured.
    fn mark(&self, _: &mut Marker<'_, '_>) {}

    /// Where a buffer lies, if that is memory of the feature's own.
    fn place(&self, _: &Entry<'_, '_>, _: &Operand<'_>) -> Option<Place> {
        None
    }

    /// Bad input that one of its kernels has found. It fails the communicator.
    fn fault(&self) -> Option<String> {
        None
    }

    /// A line for the diagnosis of a timeout.
    fn explain(&self) -> Option<String> {
        None
    }

    /// The work has finished and the handle is locked, at a resume or a close.
    fn when_idle(&self, _: &CommState, _: &mut HandleGuard<'_>, _operation: &'static str) {}

    /// NCCL is about to abort, revoke or destroy the communicator, so nothing of the feature's may
    /// go on waiting for a peer or hold NCCL up. Of a failure, the other ranks have been told.
    fn cancel(&self, _: &CommState) {}

    /// The communicator has ended.
    ///
    /// # Safety
    /// So have its kernels, there will be no others, and their context is current.
    unsafe fn release(&self, _: &CommState) {}
}

static JOINING_ALL: AtomicUsize = AtomicUsize::new(0);

/// A communicator's features. Those that begin something come in this order, and those that end it
/// in the reverse.
pub(crate) struct Features(pub Vec<Arc<dyn Feature>>);

impl Features {
    #[inline]
    pub(crate) fn of(state: &CommState) -> &[Arc<dyn Feature>] {
        (state.features.downcast_ref()).map_or(&[], |Self(all)| all)
    }

    pub(crate) fn find<F: Feature>(state: &CommState) -> Option<&F> {
        (Self::of(state).iter()).find_map(|feature| (&**feature as &dyn Any).downcast_ref())
    }

    /// For those that every communicator has.
    pub(crate) fn get<F: Feature>(state: &CommState) -> &F {
        Self::find(state).expect("every communicator has it")
    }

    pub(crate) fn cancel(state: &CommState) {
        (Self::of(state).iter().rev()).for_each(|feature| feature.cancel(state));
    }

    /// Does nothing unless the handle has been taken and the work has ended.
    pub(crate) fn release(state: &CommState) {
        if state.unguarded_handle().is_null()
            && state.progress.unfinished_call().is_none()
            && state.bind("close").is_ok()
        {
            // SAFETY: no launch is made without the handle, and each earlier one has finished. A
            // framework has promised that its replays have too.
            (Self::of(state).iter().rev()).for_each(|feature| unsafe { feature.release(state) });
        }
    }

    /// From now on `F` has a part in every launch of `state`, and of the communicators that share
    /// its resources.
    pub(crate) fn join_launches<F: Feature>(state: &CommState) {
        let index = (Self::of(state).iter()).position(|feature| (&**feature as &dyn Any).is::<F>());
        let bit = index.map_or(0, |index| 1 << index);
        (state.params.resources.joined).fetch_or(bit, Ordering::Relaxed);
    }

    /// The same for all features of all communicators, for as long as the result is kept.
    pub(crate) fn join_all_launches() -> impl Drop {
        struct Guard;
        impl Drop for Guard {
            fn drop(&mut self) {
                JOINING_ALL.fetch_sub(1, Ordering::Relaxed);
            }
        }
        JOINING_ALL.fetch_add(1, Ordering::Relaxed);
        Guard
    }

    #[inline(always)]
    pub(crate) fn have_joined_all() -> bool {
        JOINING_ALL.load(Ordering::Relaxed) > 0
    }
}

/// The features that have a part in a launch, as a bit for each place in a communicator's list. Those
/// of several communicators are merged, since one that is called without need does nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Joined(u8);

impl Joined {
    pub(crate) const NONE: Self = Self(0);

    /// Adds those that a call needs.
    #[inline(always)]
    pub(crate) fn add(&mut self, entry: &Entry<'_, '_>) {
        let needs_all = entry.plan.staging != Staging::None || Features::have_joined_all();
        let own = (entry.target.state.params.resources.joined).load(Ordering::Relaxed);
        self.0 |= if needs_all { u8::MAX } else { own };
    }

    /// From the first that has joined to the last.
    #[inline(always)]
    pub(crate) fn of(self, state: &CommState) -> &[Arc<dyn Feature>] {
        let Some(last) = self.0.checked_ilog2() else {
            return &[];
        };
        let all = Features::of(state);
        let end = all.len().min(last as usize + 1);
        &all[end.min(self.0.trailing_zeros() as usize)..end]
    }
}
