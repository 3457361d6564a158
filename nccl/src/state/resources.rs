//! What communicators have in common when NCCL lets them share its resources.

use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Mutex};

use super::health::{HealthCell, Teardown};
use crate::os::mutex::lock;
use crate::types::error::Error;

/// Its members take turns in NCCL, and fail together. Most communicators have one of their own.
#[repr(align(128))] // As `CommState`.
pub(crate) struct SharedResources {
    /// Held across every NCCL call on a member, so take it with the deadline.
    pub handle_lock: Mutex<()>,
    /// Which of the members' features have a part in every launch.
    pub joined: AtomicU8,
    members: Mutex<Vec<Arc<HealthCell>>>,
}

impl SharedResources {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            handle_lock: Mutex::default(),
            joined: AtomicU8::new(0),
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
