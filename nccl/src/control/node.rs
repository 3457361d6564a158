//! One rank's side of a channel's protocol. It has no sockets: frames come in, and bytes go out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::lanes::VERDICT;
use super::links::Link;
use super::notes::Notes;
use super::query::{Asker, Others, Query};
use super::roster::Tree;
use super::shared::Shared;
use super::wire::{CONNECTIONS, Connecting, FailureKind, Frame, Parcel, Question, Status, Summary};

/// How often the root has all ranks show that they are there. Without it, they wait a little longer.
const TICK: Duration = Duration::from_millis(200);
const OWN_TICK: Duration = Duration::from_millis(300);
/// How long a rank waits for all others to hear of its failure before it cancels.
pub(super) const NOTICE: Duration = Duration::from_millis(500);

/// Finding out whether the work that had finished by some time is right.
struct Confirmation {
    number: u64,
    /// The tickets below this had.
    finished: u64,
    depth: u16,
    round: u64,
}

pub(super) struct Node {
    pub shared: Arc<Shared>,
    pub notes: Notes,
    pub links: BTreeMap<usize, Link>,
    tree: Tree,
    queries: Vec<Query>,
    /// Numbers both rounds and confirmations.
    count: u64,
    /// For each depth, the last round that has ended.
    rounds: BTreeMap<u16, (u64, Summary)>,
    /// How far the work had come when the last confirmation began.
    confirmed_at: (u64, u64),
    confirmations: Vec<Confirmation>,
    /// As deep as one has had to go.
    depth: u16,
    slowest: Option<(u64, usize)>,
    /// What a neighbour that is gone had said of its own, and when it was lost.
    pub inherited: BTreeMap<usize, (Status, Instant)>,
    /// The round that collects the calls of a mismatch.
    pub describing: Option<(u64, Instant)>,
    pub connecting: Option<Connecting>,
    next_tick: Instant,
    /// All neighbours are to be brought up to date.
    is_due: bool,
}

impl Node {
    pub fn new(shared: Arc<Shared>) -> Self {
        let mut node = Self {
            shared,
            notes: Notes::default(),
            links: BTreeMap::new(),
            tree: Tree::default(),
            queries: Vec::new(),
            count: 0,
            rounds: BTreeMap::new(),
            confirmed_at: (0, 0),
            confirmations: Vec::new(),
            depth: 0,
            slowest: None,
            inherited: BTreeMap::new(),
            describing: None,
            connecting: None,
            next_tick: Instant::now() + TICK,
            is_due: true,
        };
        node.build_tree();
        node
    }

    /// What was asked in another tree may have missed a rank, so all rounds start again.
    pub fn build_tree(&mut self) {
        let Shared { roster, rank, .. } = &*self.shared;
        self.is_due = true;
        self.tree = Tree::new(roster, *rank, |rank| self.notes.gone.contains_key(&rank));
        (self.links).retain(|rank, _| self.tree.neighbours.binary_search(rank).is_ok());
        for &rank in &self.tree.neighbours {
            (self.links.entry(rank).or_insert_with(Link::new)).forget_questions();
        }
        for query in std::mem::take(&mut self.queries) {
            if let Asker::Own(..) = query.asker {
                self.add_query(query.asker, query.depth);
            }
        }
    }

    fn add_query(&mut self, asker: Asker, depth: u16) {
        let mut query = Query::new(asker, depth, &self.shared);
        for (&rank, link) in &self.links {
            if !matches!(asker, Asker::Neighbour(asker, _) if asker == rank) {
                query.awaited.insert(rank, (link.next_question(depth), 0));
            }
        }
        self.queries.push(query);
    }

    /// Asks all ranks for their state from now on, and returns the round's number.
    pub fn start_round(&mut self, depth: u16) -> u64 {
        self.count += 1;
        self.add_query(Asker::Own(self.count, false), depth);
        self.count
    }

    /// The outcome of that round or a later one.
    pub fn round(&self, depth: u16, number: u64) -> Option<&Summary> {
        let (ended, summary) = self.rounds.get(&depth)?;
        (*ended >= number).then_some(summary)
    }

    /// Returns its number, which `Shared::confirmed` reaches if all is well.
    pub fn start_confirmation(&mut self) -> u64 {
        let finished = self.shared.order().work(self.shared.id).finished;
        self.confirmed_at = self.shared.order().work(self.shared.id).stage();
        let (depth, round) = (self.depth, self.start_round(self.depth));
        self.confirmations.push(Confirmation {
            number: round,
            finished,
            depth,
            round,
        });
        round
    }

    /// Compares new calls in the background, and confirms those that have finished, which then stop
    /// being a reason for doubt.
    pub fn hurry(&mut self) {
        let has_moved = self.confirmed_at != self.shared.order().work(self.shared.id).stage();
        if has_moved && self.confirmations.is_empty() && !self.notes.is_spoiled {
            self.start_confirmation();
        }
    }

    /// At the next step, and so without making this one longer.
    pub fn hurry_soon(&mut self) {
        self.next_tick = self
            .next_tick
            .min(Instant::now() + Duration::from_millis(2));
    }

    /// A connection to or from that neighbour is new, so a question or its answer may be lost.
    pub fn ask_again(&mut self, rank: usize) {
        let Some(link) = self.links.get_mut(&rank) else {
            return;
        };
        self.is_due = true;
        link.forget_questions();
        for query in &mut self.queries {
            let first = link.next_question(query.depth);
            query
                .awaited
                .entry(rank)
                .and_modify(|(number, _)| *number = first);
        }
    }

    pub fn receive(&mut self, from: usize, frame: Frame) {
        let (shared, gone) = (Arc::clone(&self.shared), self.notes.gone.len());
        let is_local_child = self.tree.parent != Some(from) && self.is_local(from);
        let mut link = self.links.get_mut(&from);
        link.iter_mut().for_each(|link| link.hear());
        let mut differing = None;
        match (frame, link) {
            (Frame::Collectives(start, words), _) => {
                differing = shared.lanes().hear_collectives(start, &words)
            }
            (Frame::Parcel(parcel), _) if parcel.to == shared.rank => {
                differing = shared.lanes().hear_parcel(&parcel)
            }
            (Frame::Parcel(parcel), _) => self.pass_on(parcel),
            (Frame::Note(note), _) => self.post(note),
            (Frame::Statuses(statuses), Some(link)) => {
                self.is_due |= std::mem::replace(&mut link.statuses, statuses) != link.statuses
                    && is_local_child
            }
            (Frame::Ping(silent), Some(link)) => {
                link.silent = silent;
                if self.tree.parent == Some(from) {
                    self.next_tick = Instant::now();
                }
            }
            // Otherwise the neighbour has yet to hear of a rank that is gone, and then asks again.
            (Frame::Ask(question), Some(_)) if question.gone == gone => {
                self.add_query(Asker::Neighbour(from, question), question.depth)
            }
            (Frame::Answer(question, summary), Some(link)) if question.gone == gone => {
                link.answered(question);
                self.take_answer(from, question, summary);
            }
            _ => {}
        }
        differing
            .into_iter()
            .for_each(|position| self.mismatch(position));
    }

    fn pass_on(&mut self, parcel: Parcel) {
        let next = self.tree.towards(&self.shared.roster, parcel.to);
        if let Some(link) = next.and_then(|rank| self.links.get_mut(&rank)) {
            link.carry(parcel);
        }
    }

    fn take_answer(&mut self, from: usize, question: Question, mut summary: Summary) {
        let is_remote = !self.is_local(from);
        let own_trips = summary.trips.saturating_add(is_remote.into());
        for query in (self.queries.iter_mut()).filter(|query| query.depth == question.depth) {
            let Some((first, trips)) = query.awaited.get_mut(&from) else {
                continue;
            };
            summary.trips = trips.saturating_add(own_trips);
            if *first <= question.number {
                query.awaited.remove(&from);
                query.summary.merge(&summary);
            } else if self.tree.parent != Some(from) {
                *trips = summary.trips;
            }
        }
    }

    fn is_local(&self, rank: usize) -> bool {
        let network = |rank| self.shared.roster.get(&rank).map(|member| member.network);
        network(rank) == network(self.shared.rank)
    }

    pub fn status(&self) -> Status {
        let collectives = self.shared.lanes().collectives();
        let mut order = self.shared.order();
        let is_exposed = order.earlier(self.shared.id).next().is_some();
        let work = order.work(self.shared.id);
        let has_finished = work.has_finished() && !work.is_captured;
        Status {
            collectives,
            is_exposed,
            has_finished,
        }
    }

    fn statuses(&self) -> Vec<(usize, Status)> {
        let is_own = |rank| self.tree.parent != Some(rank) && self.is_local(rank);
        let children = self.links.iter().filter(|&(&rank, _)| is_own(rank));
        let children =
            children.map(|(&rank, link)| (rank, link.status_of(rank).unwrap_or_default()));
        children
            .chain([(self.shared.rank, self.status())])
            .collect()
    }

    /// The ranks that do not answer, apart from those beyond a `neighbour`.
    pub fn silent_ranks(&self, neighbour: Option<usize>) -> Vec<usize> {
        let others = self
            .links
            .iter()
            .filter(|&(&rank, _)| Some(rank) != neighbour);
        others
            .flat_map(|(&rank, link)| link.silent_ranks(rank))
            .collect()
    }

    /// When it has something to do, even if no frame comes.
    pub fn next_step(&self) -> Instant {
        let is_held =
            self.queries.iter().any(|query| !query.has_own_part) || self.describing.is_some();
        match is_held {
            true => self.next_tick.min(Instant::now() + VERDICT / 5),
            false => self.next_tick,
        }
    }

    /// Does what can be done now. Returns whether another call could do more, here or for `others`.
    pub fn advance(&mut self, others: &mut impl Others) -> bool {
        let before = (self.count, self.notes.count());
        if Instant::now() >= self.next_tick {
            self.tick();
        }
        self.check_gone();
        let mut queries = std::mem::take(&mut self.queries);
        for query in queries.iter_mut().filter(|query| !query.has_own_part) {
            self.add_own_part(query, others);
        }
        let is_done = |query: &mut Query| {
            let can_answer = match query.asker {
                Asker::Neighbour(rank, _) => {
                    self.links.get(&rank).is_none_or(|it| it.output.is_some())
                }
                Asker::Own(..) => true,
            };
            query.has_own_part && query.awaited.is_empty() && can_answer
        };
        let done = Vec::from_iter(queries.extract_if(.., is_done));
        self.queries.append(&mut queries);
        let has_ended_round = self.finish(done);
        has_ended_round || before != (self.count, self.notes.count())
    }

    fn tick(&mut self) {
        self.next_tick = Instant::now() + self.tree.parent.map_or(TICK, |_| OWN_TICK);
        let are_any_silent = !self.silent_ranks(None).is_empty();
        for rank in self.tree.neighbours.clone() {
            let silent = are_any_silent.then(|| self.silent_ranks(Some(rank)));
            let link = self.links.get_mut(&rank).expect("each neighbour has one");
            link.send(&Frame::Ping(silent.unwrap_or_default()));
        }
        self.shared.board.as_ref().inspect(|board| board.tidy());
        self.hurry();
    }

    fn add_own_part(&mut self, query: &mut Query, others: &mut impl Others) {
        let shared = Arc::clone(&self.shared);
        let is_about_connections = query.depth == CONNECTIONS;
        if !self.notes.is_spoiled && !is_about_connections {
            if query.waits_for_launch(&shared) {
                return;
            }
            match query.follow_back(&shared, others) {
                Ok(false) => return,
                Ok(true) => {}
                Err(cause) => {
                    self.fail(FailureKind::Followed, shared.rank, cause);
                    self.spoil_unannounced();
                }
            }
        }
        let mut at_risk = Vec::new();
        if self.notes.failure.is_some() && !self.notes.is_spoiled {
            at_risk.extend(shared.order().at_risk(shared.id).map(|work| work.id));
        }
        let lanes = shared.lanes();
        // An end that asks gets the other's word with the answers.
        let has_third = shared.roster.len() > 2 && matches!(query.asker, Asker::Neighbour(..));
        query.summary.merge(&Summary {
            slowest: Some((lanes.collectives(), shared.rank)),
            is_launching: lanes.first_launch.is_some(),
            connecting: (self.connecting.iter().filter(|_| is_about_connections))
                .map(|own| (shared.rank, own.clone()))
                .collect(),
            needs_another: has_third && !is_about_connections && lanes.has_uncompared_receives(),
            is_busy: !at_risk.is_empty(),
            asked: [shared.name as u64].into(),
            ..Summary::default()
        });
        drop(lanes);
        at_risk.into_iter().for_each(|id| others.hurry(id));
        query.has_own_part = true;
    }

    /// Sends the answers and the questions that are due. Returns whether a round has ended.
    fn finish(&mut self, done: Vec<Query>) -> bool {
        let (mut answers, mut has_ended_round) = (Vec::new(), false);
        for Query {
            asker,
            depth,
            summary,
            ..
        } in done
        {
            match asker {
                Asker::Neighbour(rank, question) => {
                    answers.push((rank, Frame::Answer(question, summary)))
                }
                Asker::Own(number, false) if summary.needs_another => {
                    self.add_query(Asker::Own(number, true), depth);
                    has_ended_round = true;
                }
                Asker::Own(number, _) if self.round(depth, number).is_none() => {
                    self.slowest = summary.slowest;
                    self.rounds.insert(depth, (number, summary));
                    has_ended_round = true;
                }
                Asker::Own(..) => {}
            }
        }
        let is_described = |&mut (round, since): &mut (u64, Instant)| {
            self.rounds.get(&0).is_some_and(|it| it.0 >= round) || since.elapsed() > NOTICE
        };
        if self.describing.take_if(is_described).is_some() {
            self.publish_failure();
        }
        let confirmed = self.confirm();
        self.send(answers);
        if let Some((count, _)) = self
            .slowest
            .filter(|_| has_ended_round && !self.notes.is_spoiled)
        {
            self.shared.lanes().forget_collectives(count);
        }
        confirmed.inspect(|&number| _ = self.shared.confirming.fetch_max(number, SeqCst));
        has_ended_round
    }

    /// Returns the last confirmation that has ended well now.
    fn confirm(&mut self) -> Option<u64> {
        let mut last = None;
        for mut confirmation in std::mem::take(&mut self.confirmations) {
            match self.round(confirmation.depth, confirmation.round) {
                _ if self.notes.is_spoiled => continue,
                None => {}
                Some(summary) if summary.needed.is_subset(&summary.asked) => {
                    log::trace!(target: "nccl::control", "round trips between hosts: {}", summary.trips);
                    (self.shared.order()).confirm(self.shared.id, confirmation.finished);
                    (last, self.is_due) = (last.max(Some(confirmation.number)), true);
                    continue;
                }
                Some(_) => {
                    self.depth = self.depth.max(confirmation.depth.saturating_add(1));
                    (confirmation.depth, confirmation.round) =
                        (self.depth, self.start_round(self.depth));
                }
            }
            self.confirmations.push(confirmation);
        }
        last
    }

    fn send(&mut self, answers: Vec<(usize, Frame)>) {
        // A question to a child is a question to all below it, so those who wait share the next.
        let mut questions = BTreeSet::new();
        for query in &self.queries {
            for (&rank, &(first, _)) in &query.awaited {
                let link = &self.links[&rank];
                let may_ask = self.tree.parent == Some(rank) || !link.is_answering(query.depth);
                if may_ask && link.output.is_some() && first >= link.next_question(query.depth) {
                    questions.insert((rank, query.depth));
                }
            }
        }
        let is_due = std::mem::take(&mut self.is_due);
        let is_behind = |link: &Link| link.output.is_some() && (is_due || link.lacks(&self.notes));
        let behind = self.links.iter().filter(|(_, link)| is_behind(link));
        let mut ranks = BTreeSet::from_iter(behind.map(|(&rank, _)| rank));
        ranks.extend(
            questions
                .iter()
                .map(|it| it.0)
                .chain(answers.iter().map(|it| it.0)),
        );
        if ranks.is_empty() {
            return;
        }
        let (shared, statuses, gone) =
            (Arc::clone(&self.shared), self.statuses(), &self.notes.gone);
        let mut lanes = shared.lanes();
        let parcels = lanes.parcels(|rank| !gone.contains_key(&rank));
        parcels.into_iter().for_each(|parcel| self.pass_on(parcel));
        if let Some(index) = lanes.take_changed() {
            (self.links.values_mut()).for_each(|link| link.repeat_collectives_from(index));
        }
        for (_, link) in (self.links.iter_mut()).filter(|(rank, _)| ranks.contains(rank)) {
            link.update(&mut lanes, &self.notes, &statuses);
        }
        drop(lanes);
        for (rank, depth) in questions {
            (self.links.entry(rank)).and_modify(|link| link.ask(depth, self.notes.gone.len()));
        }
        for (rank, answer) in answers {
            self.links.entry(rank).and_modify(|link| link.send(&answer));
        }
    }
}
