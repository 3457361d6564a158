//! The part that graphs have in a communicator's launches and in its end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::{kept, recording};
use crate::feature::entry::{Launch, Marker, StreamBatch};
use crate::feature::{Checked, Feature, Features};
use crate::ffi::cuda::{self, RelaxedCaptureMode};
use crate::ffi::graph::Executable;
use crate::os::helper;
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::supervise::locking::with_deadline;
use crate::types::error::Result;
use crate::workarounds::Fault;

const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);

/// A graph that captured the communicator. NCCL's abort, destroy and revoke wait until it is gone,
/// so it is emptied just before those.
pub(super) type GraphSlot = Mutex<Option<Executable>>;

#[derive(Default)]
pub(crate) struct Graphs {
    shared: Arc<Shared>,
    slots: Mutex<Vec<Weak<GraphSlot>>>,
    /// One of those, which no user holds.
    kept: OnceCell<Arc<GraphSlot>>,
}

/// NCCL counts the graphs of communicators that share its resources as one's.
#[derive(Default)]
struct Shared {
    was_captured: AtomicBool,
    /// NCCL may leave it to its caller to order replays with other launches.
    orders_replays: AtomicBool,
    last_launch: Mutex<Option<LastLaunch>>,
}

#[derive(Clone)]
struct LastLaunch {
    state: Weak<CommState>,
    marker: u64,
    is_replay: bool,
}

impl Graphs {
    /// For a child that shares `parent`'s resources.
    pub(crate) fn beside(parent: &CommState) -> Self {
        let shared = Arc::clone(&Features::get::<Self>(parent).shared);
        Self {
            shared,
            ..Self::default()
        }
    }

    pub(crate) fn order_replays(&self) {
        self.shared.orders_replays.store(true, Ordering::Relaxed);
    }

    pub(crate) fn orders_replays(&self) -> bool {
        self.shared.orders_replays.load(Ordering::Relaxed)
    }

    pub(super) fn add(&self, graph: &Arc<GraphSlot>) {
        let mut slots = lock(&self.slots);
        slots.retain(|other| other.strong_count() > 0);
        slots.push(Arc::downgrade(graph));
    }

    /// Whether NCCL may know of a graph when `batch` is launched.
    fn may_exist(&self, batch: &StreamBatch<'_>) -> bool {
        batch.is_capturing || self.shared.was_captured.load(Ordering::Relaxed)
    }

    /// Makes `batch` come after the last launch. NCCL itself orders two that are both eager.
    fn follow_last(&self, batch: &StreamBatch<'_>) -> Result<()> {
        let Some(last) = lock(&self.shared.last_launch).clone() else {
            return Ok(());
        };
        // A communicator lasts until its work has ended.
        let Some(earlier) = last.state.upgrade() else {
            return Ok(());
        };
        let ordered = match (last.is_replay, batch.is_replay) {
            (false, false) => Ok(()),
            (_, true) => earlier.progress.follow_launches(batch.target.stream()),
            // The order of streams is not enough: an eager call starts work on the host at once.
            (true, false) => with_deadline(batch.state(), batch.name, false, || {
                let has_fired = earlier.progress.has_fired(last.marker);
                (has_fired != Ok(false)).then_some(has_fired.map(drop))
            })?,
        };
        ordered.map_err(|error| batch.failed(error))
    }
}

impl Feature for Graphs {
    fn around(&self, launch: Checked<'_, '_, '_>) -> Result<()> {
        recording::check_buffers(launch.entries)?;
        let batch = launch.batch();
        // Beside a graph, NCCL queries an event in each launch, which would spoil another thread's capture.
        let relaxed = self.may_exist(batch).then(RelaxedCaptureMode::new);
        let _relaxed = relaxed.transpose().map_err(|error| batch.failed(error))?;
        launch.proceed()
    }

    fn before(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        let (batch, state) = (launch.batch, launch.batch.state());
        if self.may_exist(batch) {
            self.shared.was_captured.store(true, Ordering::Relaxed);
            if self.kept.get().is_none() && state.workarounds.has(Fault::LastGraphEnds) {
                // The handle's lock keeps an abort from missing the graph.
                let graph = kept::record(state, state.handle(launch.lock, batch.name)?)?;
                self.add(self.kept.get_or_init(|| Arc::new(Mutex::new(Some(graph)))));
            }
        }
        if self.orders_replays() && !batch.is_capturing {
            self.follow_last(batch)?;
        }
        Ok(())
    }

    fn after(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        if launch.batch.is_capturing {
            recording::note(launch);
        }
        Ok(())
    }

    fn mark(&self, marker: &mut Marker<'_, '_>) {
        if self.orders_replays()
            && marker.has_launched
            && let Ok(number) = marker.place(None)
        {
            *lock(&self.shared.last_launch) = Some(LastLaunch {
                state: Arc::downgrade(marker.batch.state()),
                marker: number,
                is_replay: marker.batch.is_replay,
            });
        }
    }

    /// Destroying a graph can block behind the very kernel that is to be cancelled, so that goes on in
    /// the background if it is slow. NCCL waits for it by itself.
    fn cancel(&self, state: &CommState) {
        let slots = std::mem::take(&mut *lock(&self.slots));
        let graphs = Vec::from_iter(slots.iter().filter_map(Weak::upgrade));
        if graphs.is_empty() {
            return;
        }
        let context = Arc::clone(&state.context);
        helper::attempt(RELEASE_TIMEOUT, move || {
            let _ = cuda::bind(&context);
            graphs.iter().for_each(|graph| *lock(graph) = None);
        });
    }
}
