//! Why ranks could not find their place in a job, or each other.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// Why a rank could not read its launcher's variables, or meet the other ranks.
///
/// `Debug` prints the same text as `Display`.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each variant's message shows what its fields mean"
)]
pub enum LaunchError {
    /// Variables are half set, malformed or contradictory.
    #[error("{problem}")]
    #[non_exhaustive]
    Environment { problem: String },

    /// Several GPUs are visible, but not one for each rank of this host.
    #[error(
        "{local_ranks} ranks run on this host, but only {gpus} GPUs are visible. Start at most \
         {gpus} ranks on each host, or check CUDA_VISIBLE_DEVICES. If each rank has GPUs of its \
         own, show it only one"
    )]
    #[non_exhaustive]
    TooFewGpus { local_ranks: usize, gpus: usize },

    /// The ranks have no way to reach each other.
    #[error(
        "the ranks have no way to meet:\n{tried}Set MASTER_ADDR and MASTER_PORT to rank 0's host \
         and a free port, or NCCL_RS_RENDEZVOUS to a folder that all ranks share"
    )]
    #[non_exhaustive]
    NoRendezvous { tried: String },

    /// The socket, folder or library behind a rendezvous failed.
    #[error("meeting through {channel} failed: {reason}")]
    #[non_exhaustive]
    Channel { channel: String, reason: String },

    /// The deadline passed before every rank had come.
    #[error(
        "waited {waited:.1?} at {channel}, but {missing} did not come. Check that every rank is \
         running and was given the same place to meet, or raise NCCL_RS_TIMEOUT"
    )]
    #[non_exhaustive]
    Timeout {
        channel: String,
        waited: Duration,
        missing: MissingRanks,
    },

    /// Two processes came as the same rank.
    #[error(
        "two processes claim rank {rank}. Give each process its own rank, and each job its own \
         port or NCCL_RS_JOB"
    )]
    #[non_exhaustive]
    DuplicateRank { rank: usize },

    /// The ranks disagree on how many they are.
    #[error(
        "rank {rank} has a world size of {actual}, but rank 0 has {expected}. Give every rank \
         the same size, and each job its own port or NCCL_RS_JOB"
    )]
    #[non_exhaustive]
    SizeMismatch {
        rank: usize,
        expected: usize,
        actual: usize,
    },

    /// The ranks differ in NCCL version, checking mode, a variable or their release of this crate,
    /// in a way that cannot work.
    #[error("the ranks differ in what must be the same on all:\n{differences}")]
    #[non_exhaustive]
    RanksDiffer { differences: String },

    /// The rank that was to make the id could not.
    #[error("rank {rank} could not make the communicator's id; its own error says why")]
    #[non_exhaustive]
    NoId { rank: usize },

    /// The survivors' list of members does not hold this rank.
    #[error("rank {rank} was left out of the new communicator, and must stop")]
    #[non_exhaustive]
    LeftOut { rank: usize },

    /// A survivor came with another list of members.
    #[error("rank {rank} gave a different list of members. Find out again who is left, and retry")]
    #[non_exhaustive]
    MembersDiffer { rank: usize },

    /// The communicator has a successor already.
    #[error(
        "ranks {members} have already regrouped this communicator, which can be done only once"
    )]
    #[non_exhaustive]
    AlreadyRegrouped { members: String },

    /// A [`Rendezvous`](crate::launch::Rendezvous) of the program's own failed.
    #[error(transparent)]
    Custom(Arc<dyn std::error::Error + Send + Sync>),
}

impl LaunchError {
    /// Wraps the error, or the message, of a [`Rendezvous`](crate::launch::Rendezvous) of your own.
    pub fn custom(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Custom(cause.into().into())
    }

    pub(crate) fn environment(problem: impl Into<String>) -> Self {
        Self::Environment {
            problem: problem.into(),
        }
    }

    pub(crate) fn channel(channel: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::Channel {
            channel: channel.to_string(),
            reason: reason.to_string(),
        }
    }
}

impl fmt::Debug for LaunchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The ranks that did not come to a rendezvous, as far as its channel can tell.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MissingRanks {
    lowest: Vec<usize>,
    count: usize,
}

impl MissingRanks {
    pub(crate) const MAX_NAMED: usize = 31;

    pub(crate) fn new(count: usize, ascending: impl IntoIterator<Item = usize>) -> Self {
        let lowest = ascending
            .into_iter()
            .take(count.min(Self::MAX_NAMED))
            .collect();
        Self { lowest, count }
    }

    /// The lowest of them, in order: all of them, unless there are dozens.
    pub fn lowest(&self) -> &[usize] {
        &self.lowest
    }

    /// How many are missing, or `None` where the channel cannot know.
    pub fn count(&self) -> Option<usize> {
        (self.count > 0).then_some(self.count)
    }
}

impl fmt::Display for MissingRanks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named: Vec<_> = self.lowest.iter().map(usize::to_string).collect();
        match (self.count, self.count - named.len()) {
            (0, _) => f.write_str("some rank"),
            (1, 0) => write!(f, "rank {}", named[0]),
            (_, 0) => write!(f, "ranks {}", named.join(", ")),
            (_, more) => write!(f, "ranks {} and {more} more", named.join(", ")),
        }
    }
}
