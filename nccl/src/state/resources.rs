//! What communicators have in common when NCCL lets them share its resources.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;

use super::health::{HealthCell, Teardown};
use super::peer_aborts::PeerAbortFile;
use crate::ffi::cuda::Event;
use crate::os::mutex::lock;
use crate::types::error::Error;

/// Its members take turns in NCCL, and fail together. Most communicators have one of their own.
#[repr(align(128))] // As `CommState`.
pub(crate) struct SharedResources {
    /// Held across every NCCL call on a member, so take it with the deadline.
    pub handle_lock: Mutex<HandleLock>,
    pub peer_aborts: Option<PeerAbortFile>,
    /// For some member, NCCL may leave it to its caller to order replays with other launches.
    pub orders_replays: AtomicBool,
    /// A member was captured. NCCL counts the graphs of all as one.
    pub was_captured: AtomicBool,
    members: Mutex<Vec<Arc<HealthCell>>>,
}

/// Holds the members' last launch, if this crate must order their replays.
pub(crate) struct HandleLock(pub(super) Option<LastLaunch>);

pub(crate) struct LastLaunch {
    pub end: Event,
    pub is_replay: bool,
    /// The event lasts only as long as this does.
    pub _context: Arc<CudaContext>,
}

impl SharedResources {
    pub(crate) fn new(peer_aborts: Option<PeerAbortFile>) -> Arc<Self> {
        Arc::new(Self {
            handle_lock: Mutex::new(HandleLock(None)),
            peer_aborts,
            orders_replays: AtomicBool::new(false),
            was_captured: AtomicBool::new(false),
            members: Mutex::default(),
        })
    }

    pub(super) fn add_member(&self) -> Arc<HealthCell> {
        let (health, mut members) = (Arc::new(HealthCell::new()), lock(&self.members));
        if let Some(cause) = members.iter().find_map(|m| m.get().failure().cloned()) {
            health.fail(&cause);
        }
        members.retain(is_open);
        members.push(Arc::clone(&health));
        health
    }

    pub(crate) fn is_shared(&self) -> bool {
        lock(&self.members).iter().filter(|m| is_open(m)).count() > 1
    }

    /// Returns whether that was news to any member.
    pub(crate) fn fail(&self, cause: &Error) -> bool {
        let cause = Arc::new(cause.clone());
        lock(&self.members)
            .iter()
            .filter(|m| m.fail(&cause))
            .count()
            > 0
    }
}

fn is_open(member: &Arc<HealthCell>) -> bool {
    member.get().teardown() != Teardown::Finished
}
