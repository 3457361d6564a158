//! The ring of recent calls.

use std::collections::VecDeque;
use std::fmt;
use std::panic::Location;
use std::sync::{Mutex, Once};

use crate::control::Need;
use crate::operations::signature::{Peers, Signature};
use crate::os::clock::Timestamp;
use crate::os::mutex::lock;

/// Twice what the driver lets a host run ahead, so that the stuck call is still in the ring.
const CAPACITY: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct Record {
    /// Counts this rank's calls from 1.
    pub sequence: u64,
    /// Counts only collectives, which all ranks count alike.
    pub collectives: u64,
    /// The `sequence` of the first call of its group, which for a lone call is its own.
    pub group: u64,
    pub time: Timestamp,
    pub signature: Signature,
    pub location: &'static Location<'static>,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "#{} {} at {}",
            self.sequence, self.signature, self.location
        )
    }
}

/// For each peer, the sends to it and the receives from it. `None` once one was in a graph.
pub(crate) type Messages = Option<Vec<[u64; 2]>>;

struct Ring {
    /// The oldest comes first.
    records: VecDeque<Record>,
    calls: u64,
    collectives: u64,
    messages: Messages,
}

impl Ring {
    #[inline(always)]
    fn count(&mut self, signature: &Signature, calls: i64) {
        let add = |count: &mut u64| *count = count.wrapping_add_signed(calls);
        add(&mut self.calls);
        if signature.is_collective() {
            add(&mut self.collectives);
        } else if let Some(messages) = &mut self.messages {
            (signature.sends().into_iter()).for_each(|(peer, _)| add(&mut messages[peer][0]));
            (signature.receives().into_iter()).for_each(|(peer, _)| add(&mut messages[peer][1]));
        }
    }
}

pub(crate) struct History {
    ring: Mutex<Ring>,
    /// Writing the file for the first failure.
    pub saved: Once,
    /// Keeps a file that says less from replacing that one.
    pub saving: Mutex<()>,
}

/// Calls are added and removed only while the handle is locked.
impl History {
    pub(super) fn new(ranks: usize) -> Self {
        let ring = Ring {
            records: VecDeque::with_capacity(CAPACITY),
            calls: 0,
            collectives: 0,
            messages: Some(vec![[0; 2]; ranks]),
        };
        Self {
            ring: Mutex::new(ring),
            saved: Once::new(),
            saving: Mutex::default(),
        }
    }

    /// Returns the call's sequence number. It may be in one group with the call before it.
    #[inline(always)]
    pub(crate) fn push(
        &self,
        signature: &Signature,
        location: &'static Location<'static>,
        joins_group: bool,
    ) -> u64 {
        let ring = &mut *lock(&self.ring);
        ring.count(signature, 1);
        let previous = joins_group.then(|| ring.records.back()).flatten();
        let group = previous.map_or(ring.calls, |previous| previous.group);
        if ring.records.len() == CAPACITY {
            ring.records.pop_front();
        }
        ring.records.push_back(Record {
            sequence: ring.calls,
            collectives: ring.collectives,
            group,
            time: Timestamp::recent(),
            signature: *signature,
            location,
        });
        ring.calls
    }

    /// Removes the newest call, which was refused. The other ranks will not count it.
    pub(crate) fn pop(&self, signature: &Signature) {
        let ring = &mut *lock(&self.ring);
        ring.count(signature, -1);
        ring.records.pop_back();
    }

    /// A message is in a graph, whose replays are not counted.
    pub(crate) fn stop_counting_messages(&self) {
        lock(&self.ring).messages = None;
    }

    /// What the calls from that `sequence` on need of `peer`.
    pub(crate) fn need_of(&self, peer: usize, sequence: u64) -> Need {
        let ring = lock(&self.ring);
        let later = (ring.records.iter().rev()).take_while(|call| call.sequence >= sequence);
        let needs = later.map(|call| match call.signature.peers {
            Peers::All | Peers::Root(_) | Peers::Unknown => Need::Counted,
            Peers::To(other) | Peers::From(other) if other == peer => Need::Counted,
            Peers::Exchange { to, from, .. } if to == peer || from == peer => Need::Counted,
            Peers::OneSided(other) if other == peer => Need::Uncounted,
            _ => Need::Nothing,
        });
        needs.max().unwrap_or(Need::Nothing)
    }

    /// The recent calls, and the messages up to the last of them.
    pub(crate) fn snapshot(&self) -> (Vec<Record>, Messages) {
        let ring = lock(&self.ring);
        (
            ring.records.iter().copied().collect(),
            ring.messages.clone(),
        )
    }
}
