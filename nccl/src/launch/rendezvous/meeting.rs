//! What every rendezvous does, and what it is told of the ranks.

use std::fmt;
use std::time::Duration;

use crate::os::deadline::Deadline;
use crate::types::error::{Error, Origin, Result};
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::ranks::check_size;
use crate::types::unique_id::UniqueId;

/// How long past its deadline a rank waits to hear who was missing.
pub(super) const GRACE: Duration = Duration::from_millis(500);

const ORIGIN: Origin = Origin::new("rendezvous");

/// A way for the ranks of a job to share one id.
///
/// When a [`CommBuilder`](crate::CommBuilder) uses one of this crate's, directly or through a
/// wrapper, that also compares the ranks' NCCL versions and settings. Any other does not.
///
/// Implement it to use a store or a channel that your program already has:
///
/// ```
/// use std::sync::{Condvar, Mutex};
/// use std::time::Duration;
///
/// use nccl::launch::{LaunchError, Meeting, Rendezvous};
/// use nccl::{Result, UniqueId};
///
/// /// Serves one communicator whose ranks are threads.
/// struct Mailbox(Mutex<Option<UniqueId>>, Condvar);
///
/// impl Rendezvous for Mailbox {
///     fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
///         let mut slot = self.0.lock().unwrap();
///         if meeting.rank() == 0 {
///             *slot = Some(make_id()?);
///             self.1.notify_all();
///         }
///         let time = meeting.time_left().unwrap_or(Duration::MAX);
///         let (slot, _) = self.1.wait_timeout_while(slot, time, |id| id.is_none()).unwrap();
///         Ok(slot.clone().ok_or_else(|| LaunchError::custom("rank 0 did not come"))?)
///     }
/// }
///
/// # nccl_emulator::install(2).unwrap();
/// let mailbox = Mailbox(Mutex::new(None), Condvar::new());
/// let meet = |rank| nccl::Comm::builder().shared_id(&mailbox, rank, 2).unwrap();
/// let (first, second) = std::thread::scope(|threads| {
///     let second = threads.spawn(|| meet(1));
///     (meet(0), second.join().unwrap())
/// });
/// assert_eq!(first.as_bytes(), second.as_bytes());
/// ```
pub trait Rendezvous {
    /// Calls `make_id` on one rank, and returns that id on every rank. Collective.
    ///
    /// It must never return the id of an earlier call or of another job.
    ///
    /// # Errors
    /// It must fail, and not wait on, once [`Meeting::time_left`] is zero.
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId>;
}

/// Who comes to a [`Rendezvous`], and until when it waits.
#[derive(Clone, Debug)]
pub struct Meeting {
    rank: usize,
    size: usize,
    pub(crate) deadline: Deadline,
    /// What this rank wants compared with the others'. Only a builder fills it in.
    pub(crate) settings: String,
}

impl Meeting {
    /// Rank `rank` of `size` waits for `timeout` from now, or for ever with `None`.
    ///
    /// # Errors
    /// Unless `rank` is below `size`, and `size` is one that a communicator can have.
    pub fn new(rank: usize, size: usize, timeout: Option<Duration>) -> Result<Self> {
        check_size(ORIGIN, size)?;
        ORIGIN.rank_below("rank", rank, size)?;
        Ok(Self {
            rank,
            size,
            deadline: Deadline::after(timeout),
            settings: String::new(),
        })
    }

    /// The caller's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks that meet.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The time to the deadline, if there is one.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.left()
    }

    pub(crate) fn timeout(&self, channel: impl fmt::Display, missing: MissingRanks) -> Error {
        LaunchError::Timeout {
            channel: channel.to_string(),
            waited: self.deadline.elapsed(),
            missing,
        }
        .into()
    }

    /// A launcher's barrier spans its whole job, so no other set of ranks can meet at it.
    pub(crate) fn check_rank_and_size(
        &self,
        channel: &str,
        (rank, size): (usize, usize),
    ) -> Result<()> {
        if (self.rank, self.size) == (rank, size) {
            return Ok(());
        }
        Err(ORIGIN.invalid(format!(
            "this process came as rank {} of {}, but {channel} knows it as rank {rank} of {size}. \
             Other sets of ranks can meet over TCP or in a folder",
            self.rank, self.size
        )))
    }
}
