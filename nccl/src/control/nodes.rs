//! All ranks of this process, which answer for each other's communicators.

use std::collections::BTreeMap;

use super::node::Node;
use super::query::Others;
use super::shared::Shared;
use super::wire::Summary;

#[derive(Default)]
pub(super) struct Nodes {
    /// By their ids.
    pub all: BTreeMap<u64, Box<Node>>,
    has_new_work: bool,
}

impl Nodes {
    pub fn advance(&mut self) {
        let ids = Vec::from_iter(self.all.keys().copied());
        self.has_new_work = true;
        while std::mem::take(&mut self.has_new_work) {
            for id in &ids {
                let mut node = self.all.remove(id).expect("none is removed meanwhile");
                self.has_new_work |= node.advance(self);
                self.all.insert(*id, node);
            }
        }
    }
}

impl Others for Nodes {
    fn shared(&self, id: u64) -> Option<&Shared> {
        self.all.get(&id).map(|node| &*node.shared)
    }

    fn start_round(&mut self, id: u64, depth: u16) -> Option<u64> {
        self.has_new_work = true;
        self.all.get_mut(&id).map(|node| node.start_round(depth))
    }

    fn round(&self, id: u64, depth: u16, number: u64) -> Option<&Summary> {
        self.all.get(&id)?.round(depth, number)
    }

    fn is_describing(&self, id: u64) -> bool {
        (self.all.get(&id)).is_some_and(|node| node.describing.is_some())
    }

    fn hurry(&mut self, id: u64) {
        if let Some(node) = self.all.get_mut(&id) {
            node.shared.want_look();
            node.hurry_soon();
        }
    }
}
