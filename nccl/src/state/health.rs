//! Where a communicator is in its life.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::os::clock::Moment;
use crate::os::deadline::Deadline;
use crate::os::mutex::lock;
use crate::types::error::{Error, Origin, Result};

#[derive(Clone)]
pub(crate) enum Health {
    Ready,
    Suspended,
    Revoked {
        by: usize,
        /// Whether `ncclCommRevoke` was called here. A rank may only have heard of it.
        in_nccl: bool,
    },
    /// This is set before NCCL's abort flag, so a wait that an abort ends always sees it.
    Dead {
        cause: Arc<Error>,
        teardown: Teardown,
    },
    /// All its work finished well.
    Closed {
        teardown: Teardown,
    },
}

/// How far NCCL's abort or destroy has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Teardown {
    NotStarted,
    Running,
    Finished,
}

impl Health {
    pub(crate) fn teardown(&self) -> Teardown {
        match *self {
            Self::Dead { teardown, .. } | Self::Closed { teardown } => teardown,
            _ => Teardown::NotStarted,
        }
    }

    pub(crate) fn failure(&self) -> Option<&Arc<Error>> {
        match self {
            Self::Dead { cause, .. } => Some(cause),
            _ => None,
        }
    }

    /// Says why no kernel may be launched, if none may. NCCL does not check for suspension.
    pub(crate) fn require_ready(self, origin: Origin) -> Result<()> {
        Err(match self {
            Self::Ready => return Ok(()),
            Self::Suspended => Error::Suspended { origin },
            Self::Revoked { by, .. } => Error::Revoked { origin, by },
            Self::Dead { cause, .. } => Error::Dead { origin, cause },
            Self::Closed { .. } => origin.invalid("the communicator is closed"),
        })
    }
}

/// A [`Health`], with all the ways in which it can change.
pub(crate) struct HealthCell {
    health: Mutex<Health>,
    changed: Condvar,
    /// When the teardown began.
    began: OnceLock<Moment>,
    /// Mirrors `health`, so that a call need not lock it.
    is_ready: AtomicBool,
}

impl HealthCell {
    pub(super) fn new() -> Self {
        Self {
            health: Mutex::new(Health::Ready),
            changed: Condvar::new(),
            began: OnceLock::new(),
            is_ready: AtomicBool::new(true),
        }
    }

    pub(crate) fn get(&self) -> Health {
        lock(&self.health).clone()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Acquire)
    }

    /// Each change returns whether it applied to the state that it found.
    fn change(&self, next: impl FnOnce(&Health) -> Option<Health>) -> bool {
        let mut health = lock(&self.health);
        let Some(next) = next(&health) else {
            return false;
        };
        self.is_ready
            .store(matches!(next, Health::Ready), Ordering::Release);
        *health = next;
        self.changed.notify_all();
        true
    }

    pub(crate) fn suspend(&self) -> bool {
        self.change(|health| matches!(health, Health::Ready).then_some(Health::Suspended))
    }

    pub(crate) fn resume(&self) -> bool {
        self.change(|health| matches!(health, Health::Suspended).then_some(Health::Ready))
    }

    pub(crate) fn revoke(&self, by: usize) -> bool {
        let revoked = Health::Revoked { by, in_nccl: false };
        self.change(|health| matches!(health, Health::Ready | Health::Suspended).then_some(revoked))
    }

    pub(crate) fn revoke_in_nccl(&self) -> bool {
        self.change(|health| match *health {
            Health::Revoked { by, in_nccl: false } => Some(Health::Revoked { by, in_nccl: true }),
            _ => None,
        })
    }

    pub(super) fn fail(&self, cause: &Arc<Error>) -> bool {
        self.change(|health| {
            let (cause, teardown) = (Arc::clone(cause), health.teardown());
            let applies = health.failure().is_none() && teardown != Teardown::Finished;
            applies.then_some(Health::Dead { cause, teardown })
        })
    }

    /// Moves the teardown on from `from`. A communicator that is not dead is closed by that.
    pub(crate) fn advance_teardown(&self, from: Teardown, teardown: Teardown) -> bool {
        self.began.get_or_init(Moment::now);
        self.change(|health| {
            (health.teardown() == from).then(|| match health.failure().cloned() {
                Some(cause) => Health::Dead { cause, teardown },
                None => Health::Closed { teardown },
            })
        })
    }

    pub(crate) fn teardown_time(&self) -> Duration {
        self.began
            .get()
            .map_or(Duration::ZERO, |began| began.elapsed())
    }

    pub(crate) fn wait_for_teardown(&self, deadline: Deadline) {
        let mut health = lock(&self.health);
        while health.teardown() == Teardown::Running && !deadline.has_passed() {
            let wait = self
                .changed
                .wait_timeout(health, deadline.left().unwrap_or(Duration::MAX));
            health = wait.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
