//! A rank's edges in the tree, and what has been said on each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::lanes::Lanes;
use super::notes::Notes;
use super::wire::{Frame, Parcel, Question, Status};

/// A neighbour that has said nothing for so long is named as silent.
const SILENCE: Duration = Duration::from_secs(1);

/// The numbers of the last that was asked, and of the last that needs no answer any more.
#[derive(Clone, Copy, Default)]
struct Questions {
    sent: u64,
    done: u64,
}

pub(super) struct Link {
    /// What is to be sent, while there is a connection.
    pub output: Option<Vec<u8>>,
    /// How many notes and collectives have been sent.
    notes: usize,
    collectives: u64,
    own_statuses: Vec<(usize, Status)>,
    /// The latest of each lane, to go with the next frame.
    parcels: BTreeMap<(usize, usize, bool), Parcel>,
    questions: BTreeMap<u16, Questions>,
    pub statuses: Vec<(usize, Status)>,
    heard: Option<Instant>,
    /// When its last silence ended, and how long that was. This process may have been the one that was stopped.
    gap: (Instant, Duration),
    /// Those beyond the neighbour.
    pub silent: Vec<usize>,
}

impl Link {
    pub fn new() -> Self {
        Self {
            output: None,
            notes: 0,
            collectives: 0,
            own_statuses: Vec::new(),
            parcels: BTreeMap::new(),
            questions: BTreeMap::new(),
            statuses: Vec::new(),
            heard: None,
            gap: (Instant::now(), Duration::ZERO),
            silent: Vec::new(),
        }
    }

    /// There is a new connection, so all that went on the old one may be lost.
    pub fn open(&mut self) {
        self.output = Some(Vec::new());
        (self.notes, self.collectives, self.own_statuses) = (0, 0, Vec::new());
    }

    pub fn status_of(&self, rank: usize) -> Option<Status> {
        let known = self.statuses.iter().find(|(other, _)| *other == rank);
        known.map(|&(_, status)| status)
    }

    pub fn is_new(&self) -> bool {
        self.heard.is_none()
    }

    pub fn hear(&mut self) {
        let now = Instant::now();
        let gap = self.heard.replace(now).map(|last| now - last);
        if let Some(gap) = gap.filter(|&gap| gap > self.gap.1 || now > self.gap.0 + SILENCE) {
            self.gap = (now, gap);
        }
    }

    /// What was waiting to be read after a long gap says nothing of the time since.
    pub fn was_heard_within(&self, limit: Duration) -> bool {
        let is_stale = self.gap.1 > limit && self.gap.0.elapsed() < limit;
        self.heard.is_some_and(|heard| heard.elapsed() < limit) && !is_stale
    }

    pub fn forget_questions(&mut self) {
        (self.questions.values_mut()).for_each(|questions| questions.done = questions.sent);
    }

    pub fn repeat_collectives_from(&mut self, index: u64) {
        self.collectives = self.collectives.min(index);
    }

    pub fn carry(&mut self, parcel: Parcel) {
        (self.parcels).insert((parcel.from, parcel.to, parcel.are_sends), parcel);
    }

    pub fn send(&mut self, frame: &Frame) {
        if let Some(output) = &mut self.output {
            frame.write_to(output);
        }
    }

    pub fn lacks(&self, notes: &Notes) -> bool {
        self.notes < notes.count()
    }

    /// Sends all that the neighbour has not been told. This comes before each question and answer.
    pub fn update(&mut self, lanes: &mut Lanes, notes: &Notes, statuses: &[(usize, Status)]) {
        if self.output.is_none() {
            return;
        }
        let (start, words) = lanes.share_collectives(self.collectives);
        if !words.is_empty() {
            self.collectives = start + words.len() as u64;
            self.send(&Frame::Collectives(start, words));
        }
        for parcel in std::mem::take(&mut self.parcels).into_values() {
            self.send(&Frame::Parcel(parcel));
        }
        if self.own_statuses != statuses {
            self.own_statuses = statuses.to_vec();
            self.send(&Frame::Statuses(statuses.to_vec()));
        }
        for note in notes.since(std::mem::replace(&mut self.notes, notes.count())) {
            self.send(&Frame::Note(note.clone()));
        }
    }

    /// The number of the first question that will be asked from now on.
    pub fn next_question(&self, depth: u16) -> u64 {
        self.questions.get(&depth).map_or(0, |it| it.sent) + 1
    }

    pub fn is_answering(&self, depth: u16) -> bool {
        (self.questions.get(&depth)).is_some_and(|it| it.done < it.sent)
    }

    pub fn ask(&mut self, depth: u16, gone: usize) {
        let number = self.next_question(depth);
        self.questions.entry(depth).or_default().sent = number;
        self.send(&Frame::Ask(Question {
            number,
            gone,
            depth,
        }));
    }

    pub fn answered(&mut self, question: Question) {
        if let Some(questions) = self.questions.get_mut(&question.depth) {
            questions.done = question.number.clamp(questions.done, questions.sent);
        }
    }

    /// The ranks that do not answer, from the neighbour `rank` on.
    pub fn silent_ranks(&self, rank: usize) -> Vec<usize> {
        match self.heard.unwrap_or(self.gap.0).elapsed() > SILENCE {
            true => vec![rank],
            false => self.silent.clone(),
        }
    }
}
