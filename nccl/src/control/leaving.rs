//! Leaving a channel in good order, so that the others need not take it for a death.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::channel::Channel;
use super::node::{NOTICE, Node};
use super::process::Control;
use super::shared::Shared;
use super::wire::{FailureKind, Leaving, Note, UNCOUNTED};

/// How many of its last calls a rank that leaves puts into words.
const LAST_CALLS: usize = 32;

impl Channel {
    /// Tells the other ranks that this one has finished its last call, and why. With no `reason` it
    /// goes on in other code.
    pub(crate) fn leave(&self, reason: Option<&str>, has_failed: bool) {
        if !self.shared.is_spoiled.load(SeqCst) {
            let ranks = [Arc::clone(&self.shared)];
            leave(
                self.control,
                &ranks,
                (FailureKind::Aborted, has_failed),
                reason,
            );
        }
        if has_failed {
            let cause = self.read(|node| Some(node.cause(self.shared.rank, reason?)));
            cause.inspect(|cause| self.shared.order().fail(self.shared.id, cause));
        }
    }
}

/// Confirms what these ranks have finished, tells the others that they leave, and sees it arrive.
fn leave(control: &Control, ranks: &[Arc<Shared>], how: (FailureKind, bool), reason: Option<&str>) {
    let each = |start: &dyn Fn(&mut Node) -> u64, has_ended: &dyn Fn(&Node, u64) -> bool| {
        let numbers = control.change(|all| {
            let start =
                |rank: &Arc<Shared>| Some((rank.id, start(all.nodes.all.get_mut(&rank.id)?)));
            Vec::from_iter(ranks.iter().filter_map(start))
        });
        control.wait(NOTICE, |all| {
            let has_ended = |(id, number): &(u64, u64)| {
                (all.nodes.all.get(id)).is_none_or(|it| has_ended(it, *number))
            };
            numbers.iter().all(has_ended).then_some(())
        });
    };
    // Those who are leaving too need nothing more, and may be gone before they answer.
    let is_last = |node: &Node| {
        let has_left =
            |rank| node.notes.leaving.contains_key(rank) || node.notes.gone.contains_key(rank);
        (node.shared.roster.keys()).all(|rank| *rank == node.shared.rank || has_left(rank))
    };
    each(&Node::start_confirmation, &|node, number| {
        node.shared.confirmed.load(SeqCst) >= number || node.notes.is_spoiled || is_last(node)
    });
    let announce = |node: &mut Node| {
        node.post(Note::Leaving(
            node.shared.rank,
            Box::new(last_words(node, how, reason)),
        ));
        node.start_round(0)
    };
    each(&announce, &|node, number| {
        node.round(0, number).is_some() || is_last(node)
    });
}

fn last_words(
    node: &Node,
    (kind, has_failed): (FailureKind, bool),
    reason: Option<&str>,
) -> Leaving {
    let (shared, mut status) = (&node.shared, node.status());
    if reason.is_none() {
        status.collectives = UNCOUNTED;
    }
    let mut reason = reason.unwrap_or_default().to_owned();
    if let Some((_, first)) = shared.order().failures_beside(shared.id).first() {
        reason += &format!("\n  before that, {first}");
    }
    status.has_finished &= !has_failed;
    // A framework's replays never count as confirmed, but this rank makes no more of them.
    status.is_exposed &= !shared.order().work(shared.id).is_settled();
    let lanes = shared.lanes();
    let calls = lanes.uncompared().take(LAST_CALLS);
    let calls = calls
        .map(|(position, call)| (position, call.to_string()))
        .collect();
    Leaving {
        kind,
        status,
        reason,
        calls,
    }
}

/// For a process that ends without dropping its communicators.
pub(super) fn leave_at_exit(status: i32) {
    let Some(control) = Control::running() else {
        return;
    };
    let ranks = control.read(|all| {
        let is_open = |node: &&Node| {
            !node.notes.is_spoiled && !node.notes.leaving.contains_key(&node.shared.rank)
        };
        let open = all.nodes.all.values().map(|node| &**node).filter(is_open);
        Vec::from_iter(open.map(|node| Arc::clone(&node.shared)))
    });
    let looks = Vec::from_iter(ranks.iter().map(|rank| rank.want_look()));
    let has_looked = || {
        ranks
            .iter()
            .zip(&looks)
            .all(|(rank, &look)| rank.has_looked(look))
    };
    control.wait(NOTICE / 5, |_| has_looked().then_some(()));
    let reason = format!("its process exited with status {status} while other ranks needed it");
    leave(control, &ranks, (FailureKind::Died, false), Some(&reason));
}
