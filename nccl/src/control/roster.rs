//! Who is on a channel, and the tree that joins them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::os::host;
use crate::types::digest::Digest;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gpu {
    /// Its PCI domain, bus and device.
    pub address: [i32; 3],
    pub numa_node: Option<String>,
}

/// What a rank says of itself when it joins.
#[derive(Clone, Debug, Default)]
pub(crate) struct Own {
    pub uuid: [u8; 16],
    pub gpu: Gpu,
    pub world_rank: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    /// As NCCL tells hosts apart.
    pub host: u64,
    /// The host and its network namespace, within which a local socket can be reached.
    pub network: u64,
    /// The name of its process's local socket.
    pub process: u128,
    pub address: Option<SocketAddr>,
    pub world_rank: usize,
    pub gpu: Gpu,
}

impl Member {
    pub fn new(own: &Own, rank: usize, process: u128) -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let machine = Digest::of(host::name().as_bytes()).bytes(&boot);
        let named = std::env::var_os("NCCL_HOSTID");
        let host = named.map_or(machine, |name| Digest::of(name.as_encoded_bytes()));
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        Self {
            host: host.short(),
            network: host.bytes(&boot).number(namespace as usize).short(),
            process,
            address: None,
            world_rank: own.world_rank.unwrap_or(rank),
            gpu: own.gpu.clone(),
        }
    }
}

/// By rank. Those of another binding are missing.
pub(super) type Roster = BTreeMap<usize, Member>;

/// One rank's view of the tree. The lowest rank of each host joins the others there, and the lowest
/// of all joins the hosts. So an edge goes only when one of its ranks does.
#[derive(Debug, Default)]
pub(super) struct Tree {
    pub parent: Option<usize>,
    /// In order.
    pub neighbours: Vec<usize>,
    leaders: BTreeMap<u64, usize>,
}

impl Tree {
    pub fn new(roster: &Roster, own: usize, is_gone: impl Fn(usize) -> bool) -> Self {
        let present = || (roster.iter()).filter(|&(&rank, _)| rank == own || !is_gone(rank));
        let leaders = BTreeMap::from_iter(present().rev().map(|(&rank, it)| (it.network, rank)));
        let root = leaders.values().copied().min();
        let parent_of = |rank: usize| match leaders[&roster[&rank].network] {
            leader if leader != rank => Some(leader),
            _ => root.filter(|&root| root != rank),
        };
        let (parent, ranks) = (parent_of(own), present().map(|(&rank, _)| rank));
        let is_neighbour = |&rank: &usize| Some(rank) == parent || parent_of(rank) == Some(own);
        Self {
            parent,
            neighbours: ranks.filter(is_neighbour).collect(),
            leaders,
        }
    }

    /// The neighbour beyond which `rank` lies.
    pub fn towards(&self, roster: &Roster, rank: usize) -> Option<usize> {
        let leader = *self.leaders.get(&roster.get(&rank)?.network)?;
        let is_neighbour = |rank: &usize| self.neighbours.binary_search(rank).is_ok();
        let on_the_way = [rank, leader].into_iter().find(is_neighbour);
        on_the_way.or(self.parent)
    }
}
