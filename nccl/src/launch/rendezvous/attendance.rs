//! Who has come to a meeting, and what each is told. No input or output happens here.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;

use super::meeting::Meeting;
use super::wire::{Hello, Reply};
use crate::launch::comparison::{Comparison, other_release};
use crate::types::digest::Digest;
use crate::types::error::Result;
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

/// One rank's view of a meeting that has a server.
pub struct Participant<'a> {
    pub(crate) meeting: &'a Meeting,
    pub(crate) make_id: &'a dyn Fn() -> Result<UniqueId>,
    /// The part of an old communicator that meets again: ascending, with the caller among them.
    /// Ranks keep their old numbers until they have met.
    pub(crate) survivors: Option<&'a [usize]>,
    /// Of the old communicator, or 0.
    pub(crate) identity: u128,
    /// Fails once another list of survivors has regrouped.
    pub(crate) still_possible: &'a dyn Fn() -> Result<()>,
}

/// A rendezvous at which any set of ranks can meet. Other crates cannot name it.
pub trait Sealed {
    fn attend(&self, participant: &Participant<'_>) -> Result<UniqueId>;
    /// Where the record of a regroup is kept.
    fn record_folder(&self) -> PathBuf;
}

impl<'a> Participant<'a> {
    pub(super) fn new(meeting: &'a Meeting, make_id: &'a dyn Fn() -> Result<UniqueId>) -> Self {
        Self {
            meeting,
            make_id,
            survivors: None,
            identity: 0,
            still_possible: &|| Ok(()),
        }
    }

    /// Tells this meeting from others at the same address or folder.
    pub(super) fn topic(&self, job: &str) -> u128 {
        Digest::of(&self.identity.to_le_bytes())
            .bytes(job.as_bytes())
            .value()
    }

    pub(super) fn hello(&self, nonce: u128) -> Hello {
        let survivors = self.survivors.unwrap_or_default().iter().copied();
        let members = survivors.fold(Digest::of(&[]), Digest::number).value();
        Hello {
            nonce,
            members: Some((members ^ (members >> 64)) as u64),
            rank: self.meeting.rank(),
            size: self.meeting.size(),
        }
    }

    pub(super) fn lowest(&self) -> usize {
        self.survivors.map_or(0, |list| list[0])
    }

    pub(super) fn check(&self) -> Result<()> {
        (self.still_possible)()
    }

    /// Whether the reply came from a server that is not a member, so that another may yet answer.
    pub(super) fn can_retry_after(&self, reply: &[u8]) -> bool {
        matches!(Reply::decode(reply), Some((Reply::GaveUp { server }, _)) if !self.includes(server))
    }

    pub(super) fn client_outcome(
        &self,
        channel: impl fmt::Display,
        reply: &[u8],
    ) -> Result<UniqueId> {
        let Some((reply, comparison)) = Reply::decode(reply) else {
            let differences = other_release(self.survivors.map_or("rank 0", |_| "a member"));
            return Err(LaunchError::RanksDiffer { differences }.into());
        };
        comparison.apply(self.outcome(channel, reply))
    }

    fn outcome(&self, channel: impl fmt::Display, reply: Reply) -> Result<UniqueId> {
        let error = match reply {
            Reply::Id(id) => return Ok(id),
            Reply::Missing(missing) => return Err(self.meeting.timeout(channel, missing)),
            Reply::Duplicate { rank } => LaunchError::DuplicateRank { rank },
            Reply::SizeMismatch {
                rank,
                expected,
                actual,
            } => LaunchError::SizeMismatch {
                rank,
                expected,
                actual,
            },
            Reply::NoId { server } => self.check().map(|()| LaunchError::NoId { rank: server })?,
            Reply::LeftOut => LaunchError::LeftOut {
                rank: self.meeting.rank(),
            },
            Reply::MembersDiffer { rank } | Reply::GaveUp { server: rank } => {
                LaunchError::MembersDiffer { rank }
            }
        };
        Err(error.into())
    }

    pub(super) fn count(&self) -> usize {
        self.survivors.map_or(self.meeting.size(), <[usize]>::len)
    }

    fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.count()).map(|index| self.survivors.map_or(index, |list| list[index]))
    }

    fn includes(&self, rank: usize) -> bool {
        self.survivors
            .is_none_or(|list| list.binary_search(&rank).is_ok())
    }
}

/// A TCP connection's number, or in a store the nonce of the hello.
pub(super) type ClientId = u128;

/// The server's list of clients.
pub(super) struct Attendance<'a> {
    participant: &'a Participant<'a>,
    own: Hello,
    clients: HashMap<ClientId, Hello>,
    /// The settings of each rank that is here, or `None` if it has another protocol.
    present: HashMap<usize, Option<String>>,
    /// Includes ranks that came and then timed out, so that they are not reported as missing.
    ever_present: HashSet<usize>,
    conflict: Option<Reply>,
}

impl<'a> Attendance<'a> {
    pub fn new(participant: &'a Participant<'a>) -> Self {
        let meeting = participant.meeting;
        Self {
            participant,
            own: participant.hello(0),
            clients: HashMap::new(),
            ever_present: HashSet::from([meeting.rank()]),
            present: HashMap::from([(meeting.rank(), Some(meeting.settings.clone()))]),
            conflict: None,
        }
    }

    /// A client of another protocol waits like the rest, so that ranks that come later hear of it too.
    pub fn admit(&mut self, id: ClientId, hello: Hello, settings: &str) {
        let (rank, settings) = (hello.rank, hello.members.map(|_| settings.to_owned()));
        self.clients.insert(id, hello);
        if hello.size != self.own.size {
            self.fail(Reply::SizeMismatch {
                rank,
                expected: self.own.size,
                actual: hello.size,
            });
        } else if !self.participant.includes(rank) {
            // It hears at the end whether it was left out, since this meeting may yet fail.
        } else if hello.members.is_some() && hello.members != self.own.members {
            self.fail(Reply::MembersDiffer { rank });
        } else if self.present.insert(rank, settings).is_none() {
            self.ever_present.insert(rank);
        } else {
            self.fail(Reply::Duplicate { rank });
        }
    }

    pub fn fail(&mut self, conflict: Reply) {
        self.conflict.get_or_insert(conflict);
    }

    /// Removes a client that stopped waiting, and returns its reply.
    pub fn leave(&mut self, id: ClientId) -> Option<Vec<u8>> {
        let hello = self.clients.remove(&id)?;
        let reply = match self.participant.includes(hello.rank) {
            true => self.failure(),
            false => Reply::LeftOut,
        };
        self.present.remove(&hello.rank);
        Some(match hello.members {
            Some(_) => reply.encode(&Comparison::default()),
            None => Reply::refusal(self.own.rank),
        })
    }

    /// Forgets who is here, so that each rank has to come again.
    pub fn start_over(&mut self) {
        self.present.retain(|&rank, _| rank == self.own.rank);
    }

    /// Drops the clients that are not to get a reply.
    pub fn retain(&mut self, keep: impl Fn(ClientId) -> bool) {
        self.clients.retain(|&id, _| keep(id));
    }

    pub fn has_met(&self) -> bool {
        self.conflict.is_none() && self.is_decided()
    }

    pub fn is_decided(&self) -> bool {
        self.conflict.is_some() || self.present.len() == self.participant.count()
    }

    /// Ends the meeting, decided or not, and gives `send` each client's reply.
    pub fn close(
        self,
        channel: impl fmt::Display,
        mut send: impl FnMut(ClientId, Vec<u8>),
    ) -> Result<UniqueId> {
        let server = self.own.rank;
        let has_met = self.has_met();
        let settings = |rank| self.present.get(&rank).map_or(Some(""), Option::as_deref);
        let comparison = match has_met {
            true => Comparison::of((0..self.own.size).map(settings)),
            false => Comparison::default(),
        };
        let made = (has_met && !comparison.is_error()).then(self.participant.make_id);
        let reply = match &made {
            Some(Ok(id)) => Reply::Id(id.clone()),
            _ if has_met => Reply::NoId { server },
            _ => self.failure(),
        };
        for (&id, hello) in &self.clients {
            let own_reply = match reply {
                _ if hello.members.is_none() => Reply::refusal(server),
                _ if hello.members == self.own.members => reply.encode(&comparison),
                Reply::Id(_) => Reply::LeftOut.encode(&comparison),
                _ => Reply::GaveUp { server }.encode(&comparison),
            };
            send(id, own_reply);
        }
        comparison.apply(made.unwrap_or_else(|| self.participant.outcome(channel, reply)))
    }

    /// Why there is no id: a conflict, or else the ranks that are missing.
    fn failure(&self) -> Reply {
        if let Some(conflict) = &self.conflict {
            return conflict.clone();
        }
        let count = self.participant.count();
        let here = if self.ever_present.len() < count {
            &self.ever_present
        } else {
            &self.present.keys().copied().collect()
        };
        let absent = self
            .participant
            .members()
            .filter(|rank| !here.contains(rank));
        Reply::Missing(MissingRanks::new(count - here.len(), absent))
    }
}
