//! The part of a rank's channel that launches and waits use without the process's lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};

use super::board::Board;
use super::gpu::Order;
use super::lanes::Lanes;
use super::roster::Roster;
use super::wire::Failure;
use crate::net::signing::Key;
use crate::os::mutex::lock;

pub(super) struct Shared {
    /// Among this process's.
    pub id: u64,
    pub key: Key,
    /// Follows from the key, and is no secret.
    pub name: u128,
    /// The name of the channel that the job began with.
    pub job: u128,
    /// What errors call the communicator.
    pub title: String,
    pub rank: usize,
    pub size: usize,
    pub roster: Roster,
    pub lanes: Mutex<Lanes>,
    pub board: Option<Arc<Board>>,
    pub order: Arc<Mutex<Order>>,
    /// Once the program is to know. A mismatch has its calls as the reason.
    pub failure: Mutex<Option<Failure>>,
    /// Of that, or of a confirmation.
    pub has_news: Condvar,
    pub has_failure: AtomicBool,
    pub is_spoiled: AtomicBool,
    pub has_departures: AtomicBool,
    pub wants_history: AtomicBool,
    /// The last confirmation that has ended well, and the last that waits may know of.
    pub confirming: AtomicU64,
    pub confirmed: AtomicU64,
    /// How many looks at the GPU's progress have been asked for, and made.
    pub looks_wanted: AtomicU64,
    pub looks_made: AtomicU64,
    /// Has the communicator's progress thread look soon.
    pub ask_for_look: OnceLock<Box<dyn Fn() + Send + Sync + std::panic::RefUnwindSafe>>,
}

/// A number that this process has not had before.
pub(super) fn new_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

impl Shared {
    /// `roster` has `rank`.
    pub fn new(
        key: Key,
        (job, title): (u128, String),
        (rank, size): (usize, usize),
        roster: Roster,
        board: Option<Arc<Board>>,
        order: Arc<Mutex<Order>>,
    ) -> Self {
        let id = new_id();
        lock(&order).add(id, (job, roster[&rank].world_rank), board.clone());
        Self {
            id,
            name: key.name(),
            key,
            job,
            title,
            rank,
            size,
            lanes: Mutex::new(Lanes::new(rank, roster.len())),
            roster,
            board,
            order,
            failure: Mutex::default(),
            has_news: Condvar::new(),
            has_failure: false.into(),
            is_spoiled: false.into(),
            has_departures: false.into(),
            wants_history: false.into(),
            confirming: 0.into(),
            confirmed: 0.into(),
            looks_wanted: 0.into(),
            looks_made: 0.into(),
            ask_for_look: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub fn order(&self) -> MutexGuard<'_, Order> {
        lock(&self.order)
    }

    #[inline(always)]
    pub fn lanes(&self) -> MutexGuard<'_, Lanes> {
        lock(&self.lanes)
    }

    pub fn publish_confirmed(&self) {
        let number = self.confirming.load(Ordering::SeqCst);
        if self.confirmed.swap(number, Ordering::SeqCst) < number {
            // The lock keeps a wait from missing it.
            let _failure = lock(&self.failure);
            self.has_news.notify_all();
        }
    }

    /// Returns the number of a look that begins after this call.
    pub fn want_look(&self) -> u64 {
        let number = self.looks_wanted.fetch_add(1, Ordering::SeqCst) + 1;
        self.ask_for_look.get().inspect(|ask| ask());
        number
    }

    pub fn has_looked(&self, number: u64) -> bool {
        self.looks_made.load(Ordering::SeqCst) >= number
    }
}
