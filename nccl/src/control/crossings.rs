//! How many collectives have used each connection for messages of their own.
//!
//! NCCL pairs the messages between two ranks by their order, whoever sent them. So both ends of a
//! program's message must come after equally many such collectives, or each gets the other's data.

use std::collections::BTreeMap;

use crate::operations::signature::{Kind, Peers, Signature};

/// The connections that a collective uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Used {
    All,
    To(usize),
    From(usize),
}

#[derive(Default)]
pub(super) struct Crossings {
    counts: BTreeMap<Used, u32>,
    /// The last launch that added any, and what it added.
    launch: (u64, Vec<Used>),
}

impl Crossings {
    pub fn add(&mut self, launch: u64, collective: &Signature) {
        let used = match (collective.kind, collective.peers) {
            (Kind::Gather, Peers::Root(root)) => Used::To(root),
            (Kind::Scatter, Peers::Root(root)) => Used::From(root),
            _ => Used::All,
        };
        if std::mem::replace(&mut self.launch.0, launch) != launch {
            self.launch.1.clear();
        }
        self.launch.1.push(used);
        self.change(used, 1);
    }

    /// NCCL has refused the launch.
    pub fn take_back(&mut self, launch: u64) {
        while let Some(used) = self.launch.1.pop_if(|_| self.launch.0 == launch) {
            self.change(used, -1);
        }
    }

    fn change(&mut self, used: Used, by: i32) {
        let count = self.counts.entry(used).or_default();
        *count = count.wrapping_add_signed(by);
    }

    pub fn between(&self, (from, to): (usize, usize)) -> u32 {
        let counts = [Used::All, Used::From(from), Used::To(to)].map(|used| self.counts.get(&used));
        counts
            .into_iter()
            .flatten()
            .fold(0, |sum, count| sum.wrapping_add(*count))
    }
}
