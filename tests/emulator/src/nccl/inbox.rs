//! Where a rank's messages wait for it.
//!
//! A message carries a tag, a hash of all that both sides must agree on. When they disagree,
//! each waits for a tag that the other never uses, which is how calls of different sizes hang.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::network::{self, Message, Payload, Process};
use super::piece::Piece;
use super::status::{Status, refuse};
use super::{Result, hash, to_bytes, to_words};
use crate::boundary::{lock, wait_until};
use crate::cuda::heap::Span;
use crate::cuda::marks;

/// The tag of a message whose payload is the tag of a collective that garbage has reached.
pub const GARBAGE: u64 = u64::from_le_bytes(*b"garbage!");

pub fn tag(purpose: &str, details: &[u64]) -> u64 {
    hash(purpose.bytes().chain(to_bytes(details)))
}

/// A message to wait for.
#[derive(Clone, Copy)]
pub struct Expected {
    pub process: Process,
    pub source: usize,
    pub tag: u64,
}

pub struct Inbox {
    pub id: u64,
    device: i32,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    by_tag: HashMap<(usize, u64), VecDeque<Payload>>,
    /// A wait for one of these tags gets an empty payload if nothing better has arrived.
    overtaken: HashSet<u64>,
    /// Messages still on their way out. A wait covers them, so that a process may exit after it.
    unsent: BTreeMap<Process, usize>,
    interrupted: bool,
}

static INBOXES: Mutex<BTreeMap<u64, Arc<Inbox>>> = Mutex::new(BTreeMap::new());

pub fn deliver(message: Message) {
    let Some(inbox) = lock(&INBOXES).get(&message.target).cloned() else {
        return;
    };
    let Message {
        source,
        tag,
        store_at,
        mut payload,
        ..
    } = message;
    if tag == GARBAGE {
        return inbox.update(|state| state.overtaken.extend(to_words(&payload)));
    }
    if store_at != 0 {
        marks::track(|| {
            let data = Piece::unpack(&payload).expect("a put sends a piece").data;
            Span::new("ncclPutSignal", inbox.device, store_at, data.len()).write(data);
        });
        payload = Payload::default();
    }
    inbox.update(|state| {
        state
            .by_tag
            .entry((source, tag))
            .or_default()
            .push_back(payload)
    });
}

pub fn wake_all() {
    lock(&INBOXES)
        .values()
        .for_each(|inbox| inbox.update(|_| ()));
}

struct Receipt(Arc<Inbox>, Process);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0
            .update(|state| *state.unsent.entry(self.1).or_default() -= 1);
    }
}

impl Inbox {
    pub fn open(device: i32) -> Arc<Self> {
        let inbox = Arc::new(Self {
            id: network::random(),
            device,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        lock(&INBOXES).insert(inbox.id, inbox.clone());
        inbox
    }

    pub fn close(&self) {
        lock(&INBOXES).remove(&self.id);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// While set, every wait gives up.
    pub fn set_interrupted(&self, interrupted: bool) {
        self.update(|state| state.interrupted = interrupted);
    }

    pub fn is_interrupted(&self) -> bool {
        lock(&self.state).interrupted
    }

    pub fn send(self: &Arc<Self>, to: Process, message: Message) {
        *lock(&self.state).unsent.entry(to).or_default() += 1;
        network::send(to, message, Receipt(self.clone(), to));
    }

    pub fn take_if_there(&self, expected: &Expected) -> Option<Payload> {
        lock(&self.state).take(expected)
    }

    /// All of `expected`, or the sources that are missing after `limit`. No interrupt ends it.
    pub fn receive_within(
        &self,
        expected: &[Expected],
        limit: Duration,
    ) -> std::result::Result<Vec<Payload>, Vec<usize>> {
        let missing = |state: &State| {
            let is_missing =
                |from: &&Expected| !state.by_tag.contains_key(&(from.source, from.tag));
            Vec::from_iter(expected.iter().filter(is_missing).map(|from| from.source))
        };
        let is_waiting = |state: &mut State| {
            !missing(state).is_empty() || state.unsent.values().any(|&count| count > 0)
        };
        let wait = (self.changed).wait_timeout_while(lock(&self.state), limit, is_waiting);
        let (mut state, wait) = wait.unwrap();
        match wait.timed_out() {
            true => Err(missing(&state)),
            false => Ok(Vec::from_iter(
                expected.iter().filter_map(|from| state.take(from)),
            )),
        }
    }

    /// Waits for all of `expected`. Fails when interrupted, or when a sender's process is gone.
    pub fn receive(&self, expected: &[Expected]) -> Result<Vec<Payload>> {
        let mut received = vec![None; expected.len()];
        self.fill(&mut received, expected, network::is_dead)?;
        Ok(received.into_iter().flatten().collect())
    }

    /// The same for a kernel, which goes on waiting once it has told `lost_peer` of a death.
    pub fn receive_in_kernel(
        &self,
        expected: &[Expected],
        lost_peer: impl FnOnce(),
    ) -> Result<Vec<Payload>> {
        let mut received = vec![None; expected.len()];
        match self.fill(&mut received, expected, network::is_dead) {
            Err(status) if status == Status::remote_error() => {
                lost_peer();
                self.fill(&mut received, expected, |_| false)?;
            }
            outcome => outcome?,
        }
        Ok(received.into_iter().flatten().collect())
    }

    fn fill(
        &self,
        received: &mut [Option<Payload>],
        expected: &[Expected],
        is_dead: fn(Process) -> bool,
    ) -> Result {
        let mut outcome = Ok(());
        drop(wait_until(&self.state, &self.changed, |state| {
            if state.interrupted {
                outcome = Err(Status::INTERNAL_ERROR);
                return true;
            }
            let mut complete = true;
            for (slot, from) in received.iter_mut().zip(expected) {
                if slot.is_none() {
                    let garbage = state.overtaken.contains(&from.tag).then(Payload::default);
                    *slot = state.take(from).or(garbage);
                }
                if slot.is_none() && is_dead(from.process) {
                    let message =
                        format!("the process of rank {} closed its connection", from.source);
                    outcome = refuse(Status::remote_error(), &message);
                    return true;
                }
                complete &= slot.is_some()
                    && state
                        .unsent
                        .get(&from.process)
                        .is_none_or(|&count| count == 0);
            }
            complete
        }));
        outcome
    }
}

impl State {
    fn take(&mut self, from: &Expected) -> Option<Payload> {
        let key = (from.source, from.tag);
        let queue = self.by_tag.get_mut(&key)?;
        let payload = queue.pop_front();
        if queue.is_empty() {
            self.by_tag.remove(&key);
        }
        payload
    }
}
