//! Comparing the ranks' histories, to name the one that held the others up.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Call, History};
use super::messages::{self, Wait};
use super::newest::Newest;
use super::rank_names::named;
use super::report::Check;

/// A list names at most this many different calls.
const MOST_LINES: usize = 8;

type Ranks = BTreeMap<usize, History>;

/// One check for each communicator.
pub fn compare(histories: Vec<History>) -> Vec<Check> {
    let mut communicators = BTreeMap::<_, Vec<_>>::new();
    for history in histories {
        let key = (history.communicator.clone(), history.size);
        communicators.entry(key).or_default().push(history);
    }
    let check = |((name, size), histories): ((String, usize), Vec<History>)| {
        let newest = Newest::of(histories, |history| history.rank, History::moment);
        examine(&name, size, &newest.ranks).details(newest.note)
    };
    communicators.into_iter().map(check).collect()
}

fn examine(name: &str, size: usize, ranks: &Ranks) -> Check {
    let label = ranks.values().find_map(|history| history.name.as_ref());
    let label = label.map_or(String::new(), |label| format!(" ({label:?})"));
    let summary = format!(
        "{name}{label}, with histories from {} of {size} ranks",
        ranks.len()
    );
    let reasons = ranks.values().map(|history| {
        let headline = history.reason.lines().next().unwrap_or_default();
        (history.rank, headline.to_owned())
    });
    // A folder may also hold the files of an earlier job.
    let saved = ranks.values().filter_map(|history| history.time.as_ref());
    let check = Check::new("communicator", summary)
        .details(saved.max().map(|time| format!("last saved at {time}")))
        .details(grouped(reasons))
        .data("communicator", name)
        .data("size", size);
    if name.starts_with("foreign") {
        let message = "other code made this communicator, so its ranks' files cannot be matched up";
        return check.warning(message, "compare their `calls` by eye");
    }
    // Once the ranks differ, whatever else is stuck follows from that.
    let mut check = diverged(check, ranks);
    if !check.has_problem() {
        check = silent(unanswered(behind(check, ranks), ranks), size, ranks);
    }
    let stuck = grouped(
        ranks
            .values()
            .filter_map(|history| Some((history.rank, history.stuck_call()?.to_string()))),
    );
    if check.has_problem() || stuck.is_empty() {
        return check;
    }
    check.problem(
        format!("the ranks agree, but these calls had not finished:\n{}", stuck.join("\n")),
        "suspect the network, a GPU, or slow work ahead on a stream. Run nccl-doctor under the job's launcher",
    )
}

/// The first collective on which the ranks differ in `aspect`, with each rank's call.
fn first_difference(
    ranks: &Ranks,
    is_same: fn(&Call, &Call) -> bool,
) -> Option<(usize, Vec<(usize, &Call)>)> {
    let mut collectives = BTreeMap::<_, Vec<_>>::new();
    for history in ranks.values() {
        for (number, call) in history
            .calls
            .iter()
            .filter_map(|call| Some((call.collective?, call)))
        {
            collectives
                .entry(number)
                .or_default()
                .push((history.rank, call));
        }
    }
    collectives
        .into_iter()
        .find(|(_, calls)| calls.iter().any(|(_, call)| !is_same(call, calls[0].1)))
}

fn who_called_what(calls: &[(usize, &Call)]) -> String {
    grouped(calls.iter().map(|(rank, call)| (*rank, call.to_string()))).join("\n")
}

fn diverged(check: Check, ranks: &Ranks) -> Check {
    let Some((number, calls)) = first_difference(ranks, |a, b| a.signature == b.signature) else {
        return check;
    };
    let mut votes = BTreeMap::<_, usize>::new();
    for (_, call) in &calls {
        *votes.entry(&call.signature).or_default() += 1;
    }
    // With no majority nobody can be cleared.
    let is_odd = |call: &Call| 2 * votes[&call.signature] <= calls.len();
    let odd = Vec::from_iter(
        calls
            .iter()
            .filter(|(_, call)| is_odd(call))
            .map(|(rank, _)| *rank),
    );
    let message = format!(
        "{} diverged at collective {number}:\n{}",
        named(&odd),
        who_called_what(&calls)
    );
    let fix = "make every rank issue the same collectives in one order. NCCL_RS_CHECK=1 stops at the first that differs";
    blame(check.problem(message, fix), "diverged", odd, ranks)
}

fn behind(check: Check, ranks: &Ranks) -> Check {
    // Hosts run ahead of their GPUs, so only a collective that some rank waits in shows who is late.
    let awaited = ranks
        .values()
        .flat_map(|history| {
            history
                .stuck_calls()
                .iter()
                .filter_map(|call| call.collective)
        })
        .max();
    let is_any_stuck = ranks
        .values()
        .any(|history| history.first_unfinished.is_some());
    let furthest = ranks
        .values()
        .filter_map(History::collectives)
        .max()
        .filter(|_| !is_any_stuck);
    let is_late = |history: &&History| {
        history
            .collectives()
            .is_some_and(|made| Some(made) < awaited.or(furthest))
    };
    let late = Vec::from_iter(ranks.values().filter(is_late));
    let Some(made) = late
        .iter()
        .filter_map(|history| history.collectives())
        .min()
    else {
        return check;
    };
    let makers = Vec::from_iter(ranks.values().filter_map(|history| {
        let call = history
            .calls
            .iter()
            .find(|call| call.collective == Some(made + 1))?;
        Some((history.rank, call))
    }));
    let numbers = Vec::from_iter(late.iter().map(|history| history.rank));
    let last_call = |history: &&History| match history.calls.last() {
        Some(call) => (history.rank, format!("last called {call}")),
        None => (history.rank, "made no call".to_owned()),
    };
    let mut message = format!(
        "{} fell behind:\n{}\ncollective {} waits for that:\n{}",
        named(&numbers),
        grouped(late.iter().map(last_call)).join("\n"),
        made + 1,
        who_called_what(&makers),
    );
    if let Some((number, calls)) =
        first_difference(ranks, |a, b| (&a.file, a.line) == (&b.file, b.line))
    {
        let calls = who_called_what(&calls);
        message += &format!(
            "\ncollective {number} is the first to come from different lines, so a call may have been skipped there:\n{calls}"
        );
    }
    let fix = "find what it does after its last call: an early return, a branch that skips a call, or slow work";
    blame(check.problem(message, fix), "behind", numbers, ranks)
}

/// Messages whose peer has not made the matching call.
fn unanswered(check: Check, ranks: &Ranks) -> Check {
    let mut waits = messages::waits(ranks);
    // A peer that itself waits for another only passes the delay on, unless all do.
    let waiting = BTreeSet::from_iter(waits.iter().map(|(rank, ..)| *rank));
    if waits.iter().any(|(.., peer)| !waiting.contains(&peer.rank)) {
        waits.retain(|(.., peer)| !waiting.contains(&peer.rank));
    }
    if waits.is_empty() {
        return check;
    }
    let line = |&(rank, call, peer): &Wait<'_>| {
        let doing = match (peer.stuck_call(), peer.calls.last()) {
            (Some(other), _) => format!("waits in {other}"),
            (None, Some(other)) => format!("last called {other}"),
            (None, None) => "made no call".into(),
        };
        format!(
            "rank {rank} waits in {call}, but rank {} {doing}",
            peer.rank
        )
    };
    let lines = Vec::from_iter(waits.iter().take(MOST_LINES).map(line));
    let peers = BTreeSet::from_iter(waits.iter().map(|(.., peer)| peer.rank));
    let fix = "give each send its receive. If both ranks send first, or both receive first, use `send_recv` or one `nccl::group`";
    blame(
        check.problem(lines.join("\n"), fix),
        "unanswering",
        Vec::from_iter(peers),
        ranks,
    )
}

/// Lists the `culprits` under `key`, and says where they ran.
fn blame(check: Check, key: &str, culprits: Vec<usize>, ranks: &Ranks) -> Check {
    let places = culprits.iter().filter_map(|rank| ranks[rank].place());
    check.details(places.take(MOST_LINES)).data(key, culprits)
}

fn silent(check: Check, size: usize, ranks: &Ranks) -> Check {
    let missing = Vec::from_iter((0..size).filter(|rank| !ranks.contains_key(rank)));
    if missing.is_empty() {
        return check;
    }
    let waiting = ranks
        .values()
        .filter_map(|history| Some((history.rank, format!("stuck in {}", history.stuck_call()?))));
    let mut lines = vec![format!(
        "{} wrote no history, as happens to a rank that dies or never makes the call",
        named(&missing)
    )];
    lines.extend(grouped(waiting));
    let fix = "look at that rank's own output, and collect the files from every host";
    check.problem(lines.join("\n"), fix).data("silent", missing)
}

/// One line for each different text, with the ranks that have it.
fn grouped(texts: impl Iterator<Item = (usize, String)>) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (rank, text) in texts {
        groups.entry(text).or_default().push(rank);
    }
    let mut groups = Vec::from_iter(groups);
    // The exceptions are the news.
    groups.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    let more = groups.len().saturating_sub(MOST_LINES);
    let lines = groups
        .iter()
        .take(MOST_LINES)
        .map(|(text, ranks)| format!("  {}: {text}", named(ranks)));
    lines
        .chain((more > 0).then(|| format!("  and {more} more")))
        .collect()
}
