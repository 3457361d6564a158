//! All that goes over a channel's sockets. Change `id::VERSION` with any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::roster::{Member, Roster};
use super::word::Word;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Frame {
    /// The first on any connection, from the side that listens.
    Challenge(u128),
    /// For a rank of the channel with that name, or else for its registrar.
    Hello {
        name: u128,
        from: usize,
        to: Option<usize>,
        signature: Vec<u8>,
    },
    /// From then on a rank only listens.
    Welcome,
    /// This process has no such rank, and will not have it.
    Unknown,

    Register {
        member: Member,
        size: usize,
    },
    /// With the number that tells this communicator from others of the same id.
    Registered(u128),
    /// NCCL's init has returned, so whoever has not registered is of another binding.
    Formed,
    Roster(Roster),

    /// The collectives from that number on.
    Collectives(u64, Vec<Word>),
    Parcel(Parcel),
    Note(Note),
    /// Of the sender, and of its neighbours on its host, which may die with it.
    Statuses(Vec<(usize, Status)>),
    /// With the ranks on the sender's side that do not answer.
    Ping(Vec<usize>),
    Ask(Question),
    Answer(Question, Summary),
}

/// Asks all ranks beyond an edge for their state from now on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Question {
    pub number: u64,
    /// How many ranks are gone. Equal counts mean the same tree.
    pub gone: usize,
    /// Through how many other communicators to follow the data back.
    pub depth: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Summary {
    /// The fewest collectives that a rank has made, and that rank.
    pub slowest: Option<(u64, usize)>,
    /// A cancel now could spoil another communicator.
    pub is_busy: bool,
    /// A rank is in a launch that may be waiting for the others to connect.
    pub is_launching: bool,
    /// A rank had yet to compare a message with its sender's, whose word is now on its way.
    pub needs_another: bool,
    /// The communicators that answered, and those that the data may have come through.
    pub asked: BTreeSet<u64>,
    pub needed: BTreeSet<u64>,
    /// Only in a round about that.
    pub connecting: BTreeMap<usize, Connecting>,
    /// The most round trips between hosts that followed one another.
    pub trips: u32,
}

impl Summary {
    pub fn merge(&mut self, other: &Self) {
        self.slowest = self.slowest.into_iter().chain(other.slowest).min();
        self.is_busy |= other.is_busy;
        self.is_launching |= other.is_launching;
        self.needs_another |= other.needs_another;
        self.asked.extend(&other.asked);
        self.needed.extend(&other.needed);
        self.connecting.extend(other.connecting.clone());
        self.trips = self.trips.max(other.trips);
    }
}

/// In place of a depth, for a round that asks only who is [`Connecting`]. Nothing holds it up.
pub(super) const CONNECTIONS: u16 = u16::MAX;

/// One end of a connection for messages: the peer, and whether this end sends.
pub(crate) type End = (usize, bool);

/// A rank whose launch makes connections for messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Connecting {
    /// It waits for the other ends before it enters NCCL.
    Waits(Vec<End>),
    Entered(Vec<End>),
    /// It has entered, and may be connecting to any rank.
    Any,
}

/// One end's messages with another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Parcel {
    pub from: usize,
    pub to: usize,
    pub are_sends: bool,
    pub start: u64,
    pub words: Vec<Word>,
    /// How many of the other end's it has.
    pub received: u64,
    /// Some are in a framework's graph, so they cannot be counted.
    pub is_off: bool,
}

/// In place of the count of a rank that goes on in other code.
pub(super) const UNCOUNTED: u64 = u64::MAX;

/// What is known of a rank even if it dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Status {
    pub collectives: u64,
    /// Its calls follow unconfirmed ones on another communicator.
    pub is_exposed: bool,
    /// All of them have, and no framework can make more.
    pub has_finished: bool,
}

/// A collective, or a message from one rank to another, by its number from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub pair: Option<(usize, usize)>,
    pub index: u64,
}

/// What every rank is to know. Each passes on those that are new to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Note {
    Failed(Box<Failure>),
    /// Kernels may finish on garbage from now on.
    Spoiled,
    WantsHistory,
    /// A rank's call at the mismatch.
    Made(usize, String),
    Leaving(usize, Box<Leaving>),
    /// Its sockets are closed. With no status, it may have cancelled unheard.
    Gone(usize, Option<Status>),
    /// A rank's colour and new rank in the split of that number.
    Split(usize, usize, Option<(usize, usize)>),
}

/// A rank makes no more calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Leaving {
    /// What it is to a rank that waits for it.
    pub kind: FailureKind,
    pub status: Status,
    pub reason: String,
    /// Its last calls that others have yet to make.
    pub calls: Vec<(Position, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    /// In this communicator.
    pub rank: usize,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FailureKind {
    /// Others wait for a rank whose process has ended. They can still shrink.
    Died,
    Revoked,
    Aborted,
    Mismatch(Position),
    /// A rank's calls follow one that failed on another communicator.
    Followed,
}

impl FailureKind {
    /// A later failure replaces only a milder one.
    pub(super) fn severity(self) -> u8 {
        match self {
            Self::Died => 0,
            Self::Revoked => 1,
            _ => 2,
        }
    }
}

pub(super) const DIED: &str =
    "its process ended, or was killed, while other ranks needed it. See why in its output";

/// The first failure, on whichever communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cause {
    /// Tells the communicator from others of its title, as from the one that it replaced.
    pub channel: u128,
    pub communicator: String,
    pub world_rank: usize,
    pub reason: String,
}

impl Cause {
    /// Ranks may word one failure differently.
    pub fn is(&self, other: &Self) -> bool {
        self.channel == other.channel && self.world_rank == other.world_rank
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            communicator,
            world_rank,
            reason,
            ..
        } = self;
        write!(
            f,
            "communicator {communicator} failed on world rank {world_rank}: {reason}"
        )
    }
}

/// The longest frame that a stranger may send, and that a rank may.
pub(super) const LONGEST_HELLO: usize = 256;
pub(super) const LONGEST: usize = 1 << 30;

impl Frame {
    pub fn write_to(&self, output: &mut Vec<u8>) {
        let body = postcard::to_allocvec(self).expect("it is plain data");
        output.extend((body.len() as u32).to_le_bytes());
        output.extend(body);
    }

    /// Takes a frame off `input`, if a whole one is there.
    pub fn read_from(input: &mut &[u8], longest: usize) -> Result<Option<Self>, Junk> {
        let Some((len, rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*len) as usize;
        if len > longest {
            return Err(Junk);
        }
        let Some((body, rest)) = rest.split_at_checked(len) else {
            return Ok(None);
        };
        *input = rest;
        postcard::from_bytes(body).map(Some).map_err(|_| Junk)
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Junk;
