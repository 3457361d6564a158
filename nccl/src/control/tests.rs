//! The protocol with no sockets: frames are delivered in a random order, or damaged on the way.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use proptest::prelude::*;
use proptest::sample::Index;

use super::call::Call;
use super::gpu::{Order, Unfinished};
use super::lanes::LaneId;
use super::node::Node;
use super::nodes::Nodes;
use super::roster::{Member, Own};
use super::shared::{Shared, new_id};
use super::wire::{FailureKind, Frame, Junk, LONGEST, LONGEST_HELLO};
use crate::net::signing::Key;
use crate::net::tests::seeded;
use crate::operations::signature::{Kind, Signature};

/// A process for each rank, with a node on each of its communicators.
struct Job {
    processes: BTreeMap<usize, Nodes>,
    /// By the communicator and the rank.
    ids: BTreeMap<(usize, usize), u64>,
}

impl Job {
    /// Rank `r` is on `hosts[r]`. A communicator's ranks keep their numbers.
    fn new(hosts: &[u64], communicators: &[Vec<usize>]) -> Self {
        let (mut processes, mut ids) = (BTreeMap::<_, Nodes>::new(), BTreeMap::new());
        let own = Member::new(&Own::default(), 0, 0);
        let member = |&rank: &usize| {
            (
                rank,
                Member {
                    network: hosts[rank],
                    world_rank: rank,
                    ..own.clone()
                },
            )
        };
        let orders = Vec::from_iter(
            hosts
                .iter()
                .map(|_| Order::of(u128::from(new_id()).to_le_bytes())),
        );
        for (number, ranks) in communicators.iter().enumerate() {
            for &rank in ranks {
                let (key, roster) = (
                    Key::new(number as u128, &[]),
                    ranks.iter().map(member).collect(),
                );
                let (job, order) = ((0, number.to_string()), Arc::clone(&orders[rank]));
                let shared = Shared::new(key, job, (rank, hosts.len()), roster, None, order);
                ids.insert((number, rank), shared.id);
                let nodes = &mut processes.entry(rank).or_default().all;
                nodes.insert(shared.id, Box::new(Node::new(Arc::new(shared))));
            }
        }
        Self { processes, ids }
    }

    fn node(&mut self, communicator: usize, rank: usize) -> &mut Node {
        let nodes = self.processes.get_mut(&rank).unwrap();
        nodes.all.get_mut(&self.ids[&(communicator, rank)]).unwrap()
    }

    /// A call that finishes at once.
    fn call(&mut self, (communicator, rank): (usize, usize), lane: LaneId, count: usize) {
        let signature = Signature {
            count: Some(count),
            ..Signature::of(Kind::AllReduce)
        };
        let (call, node) = (
            Call::new(&signature, Location::caller(), None),
            self.node(communicator, rank),
        );
        let shared = Arc::clone(&node.shared);
        shared.order().launch(shared.id, true, false);
        let (index, agrees) = shared.lanes().push(lane, call.word(), &call).unwrap();
        if !agrees {
            node.mismatch(lane.position(rank, index));
        }
        let before = shared.order().before_look(shared.id);
        shared
            .order()
            .looked(shared.id, before, Unfinished::default());
    }

    /// Empties one link that has anything to send, through `damage`. Returns whether there was one.
    fn deliver(&mut self, choice: Index, damage: impl FnOnce(&mut Vec<u8>)) -> bool {
        let mut full = Vec::new();
        for (communicator, from) in Vec::from_iter(self.ids.keys().copied()) {
            for to in Vec::from_iter(self.node(communicator, from).links.keys().copied()) {
                let is_there = self.ids.contains_key(&(communicator, to));
                let node = self.node(communicator, from);
                match node.links.get_mut(&to) {
                    Some(_) if !is_there => node.find_gone(to),
                    Some(link) if link.output.is_none() => link.open(),
                    _ => continue,
                }
                return true;
            }
            self.processes.get_mut(&from).unwrap().advance();
        }
        for (communicator, from) in Vec::from_iter(self.ids.keys().copied()) {
            let links = self.node(communicator, from).links.iter();
            let links =
                links.filter(|(_, link)| link.output.as_ref().is_some_and(|it| !it.is_empty()));
            full.extend(links.map(|(&to, _)| (communicator, from, to)));
        }
        if full.is_empty() {
            return false;
        }
        let &(communicator, from, to) = choice.get(&full);
        let link = self.node(communicator, from).links.get_mut(&to).unwrap();
        let mut bytes = link.output.replace(Vec::new()).unwrap();
        damage(&mut bytes);
        let mut rest = &bytes[..];
        while let Ok(Some(frame)) = Frame::read_from(&mut rest, LONGEST) {
            self.node(communicator, to).receive(from, frame);
        }
        true
    }

    /// Whether a wait says `Ok`. Otherwise it has a failure.
    fn wait(&mut self, (communicator, rank): (usize, usize), order: &[Index]) -> bool {
        let number = self.node(communicator, rank).start_confirmation();
        for &choice in order.iter().cycle() {
            let is_moving = self.deliver(choice, |_| {});
            let node = self.node(communicator, rank);
            if node.shared.confirming.load(SeqCst) >= number || node.notes.is_spoiled {
                return !node.notes.is_spoiled;
            }
            assert!(is_moving, "the wait hangs");
        }
        unreachable!("there is an order")
    }
}

fn order() -> impl Strategy<Value = Vec<Index>> {
    prop::collection::vec(any::<Index>(), 7..20)
}

fn hosts() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(0..3_u64, 3..7)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn a_wait_fails_exactly_if_calls_differ(
        hosts in hosts(),
        made in prop::collection::vec(0..4_usize, 7),
        (odd, at, waiter) in any::<(Index, Index, Index)>(),
        order in order(),
    ) {
        let ranks = Vec::from_iter(0..hosts.len());
        let mut job = Job::new(&hosts, std::slice::from_ref(&ranks));
        let (odd, at) = (*odd.get(&ranks), at.index(4));
        for &rank in &ranks {
            for (index, &choice) in order[..made[rank]].iter().enumerate() {
                job.call((0, rank), LaneId::Collectives, usize::from((rank, index) == (odd, at)));
                job.deliver(choice, |_| {});
            }
        }
        let differs = made[odd] > at && ranks.iter().any(|&rank| rank != odd && made[rank] > at);
        prop_assert_eq!(job.wait((0, *waiter.get(&ranks)), &order), !differs);
    }

    #[test]
    fn messages_are_compared_around_a_rank_that_dies(
        hosts in hosts(),
        (first, differs, steps) in (any::<Index>(), any::<bool>(), 0..40_usize),
        order in order(),
    ) {
        let mut ranks = Vec::from_iter(0..hosts.len());
        let mut job = Job::new(&hosts, std::slice::from_ref(&ranks));
        ranks.rotate_left(first.index(hosts.len()));
        let (dead, from, to) = (ranks[0], ranks[1], ranks[2]);
        prop_assert!(job.wait((0, dead), &order));
        job.call((0, from), LaneId::To(to), 1);
        job.call((0, to), LaneId::From(from), 1 + usize::from(differs));
        job.node(0, to).start_round(0);
        order.iter().cycle().take(steps).for_each(|&choice| _ = job.deliver(choice, |_| {}));
        job.ids.remove(&(0, dead));
        let is_ok = job.wait((0, to), &order);
        let failure = job.node(0, to).notes.failure.as_ref().map(|failure| failure.kind);
        // On a slow machine, the rank may have been out of touch for too long to trust the dead one.
        let was_slow = failure == Some(FailureKind::Died);
        prop_assert!(is_ok != differs || was_slow && !is_ok, "{failure:?}");
    }

    #[test]
    fn a_third_rank_hears_of_a_message_that_differs(hosts in hosts(), first: Index, order in order()) {
        let mut ranks = Vec::from_iter(0..hosts.len());
        let mut job = Job::new(&hosts, std::slice::from_ref(&ranks));
        ranks.rotate_left(first.index(hosts.len()));
        let (third, from, to) = (ranks[0], ranks[1], ranks[2]);
        job.call((0, from), LaneId::To(to), 1);
        job.call((0, to), LaneId::From(from), 2);
        prop_assert!(!job.wait((0, third), &order));
    }

    /// Each rank has a communicator with the next, and a ring closes. Nobody is told of the cancel.
    #[test]
    fn a_wait_follows_the_data_back_through_any_number_of_communicators(
        hosts in hosts(),
        (has_cancel, is_ring) in any::<(bool, bool)>(),
        order in order(),
    ) {
        let ranks = hosts.len();
        let pairs = Vec::from_iter((0..ranks - usize::from(!is_ring)).map(|it| vec![it, (it + 1) % ranks]));
        let mut job = Job::new(&hosts, &pairs);
        for _ in 0..2 {
            for (number, pair) in pairs.iter().enumerate() {
                pair.iter().for_each(|&rank| job.call((number, rank), LaneId::Collectives, 1));
            }
        }
        if has_cancel {
            let node = job.node(0, 0);
            node.fail(FailureKind::Aborted, 0, node.cause(0, "a test"));
            node.spoil_unannounced();
        }
        let last = (ranks - 2, ranks - 1);
        prop_assert_eq!(job.wait(last, &order), !has_cancel);
        let cause = job.node(last.0, last.1).notes.failure.as_ref().map(|it| it.cause.to_string());
        prop_assert_eq!(cause.as_deref(), has_cancel.then_some("communicator 0 failed on world rank 0: a test"));
    }

    #[test]
    fn damaged_frames_cause_no_panic(
        hosts in hosts(),
        damage in prop::collection::vec(any::<(Index, Index, u8)>(), 60),
    ) {
        let ranks = Vec::from_iter(0..hosts.len());
        let mut job = Job::new(&hosts, std::slice::from_ref(&ranks));
        let mut delivered = 0;
        for (step, (choice, at, byte)) in damage.into_iter().enumerate() {
            let (rank, next) = (step % ranks.len(), (step + 1) % ranks.len());
            let lane = [LaneId::Collectives, LaneId::To(next), LaneId::From(next)][usize::from(byte % 3)];
            let node = job.node(0, rank);
            let call = Call::new(&Signature::of(Kind::Send), Location::caller(), None);
            node.shared.lanes().push(lane, call.word(), &call);
            node.start_confirmation();
            job.deliver(choice, |bytes| {
                *at.get_mut(bytes) = byte >> (byte % 8);
                delivered += 1;
            });
        }
        prop_assert!(delivered > 0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, ..seeded() })]

    #[test]
    fn any_bytes_are_junk_or_a_frame_that_reads_back(kind in 0..18_u8, body: Vec<u8>, shift in 0..8) {
        let body = Vec::from_iter([kind].into_iter().chain(body.iter().map(|byte| byte >> shift)));
        let bytes = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
        prop_assert_eq!(Frame::read_from(&mut &bytes[..bytes.len() - 1], LONGEST_HELLO), Ok(None));
        prop_assert_eq!(Frame::read_from(&mut &bytes[..], body.len() - 1), Err(Junk));
        if let Ok(frame) = Frame::read_from(&mut &bytes[..], LONGEST_HELLO) {
            let (frame, mut again) = (frame.expect("all of it is there"), Vec::new());
            frame.write_to(&mut again);
            prop_assert_eq!(Frame::read_from(&mut &again[..], LONGEST), Ok(Some(frame)));
        }
    }
}
