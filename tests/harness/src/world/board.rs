//! What the parent has heard from a world's ranks. It also answers their all-gathers.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::Outcome;
use crate::wire;

pub struct Seat {
    pub socket: Arc<UnixStream>,
    pub gone: bool,
    pub stopped: bool,
    /// How the current case ended, and how many ranks had finished before.
    pub result: Option<(Outcome, usize)>,
    pub notes: Vec<String>,
    share: Option<Vec<u8>>,
}

impl Seat {
    pub fn is_done(&self) -> bool {
        self.gone || self.result.is_some()
    }

    fn is_living(&self) -> bool {
        !self.is_done() && !self.stopped
    }
}

pub struct Board {
    seats: Mutex<Vec<Seat>>,
    changed: Condvar,
}

impl Board {
    /// Listens to each rank's socket, on a thread that ends when the rank does.
    pub fn listen(sockets: Vec<UnixStream>) -> Arc<Self> {
        let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
        let seat = |socket| Seat {
            socket,
            gone: false,
            stopped: false,
            result: None,
            notes: Vec::new(),
            share: None,
        };
        let board = Arc::new(Self {
            seats: Mutex::new(sockets.iter().cloned().map(seat).collect()),
            changed: Condvar::new(),
        });
        for (rank, socket) in sockets.into_iter().enumerate() {
            let board = board.clone();
            std::thread::spawn(move || {
                while let Ok((kind, bytes)) = wire::receive(&socket) {
                    board.update(|seats| hear(seats, rank, kind, bytes));
                }
                board.update(|seats| seats[rank].gone = true);
            });
        }
        board
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut [Seat]) -> T) -> T {
        let mut seats = self.seats.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut seats);
        if seats
            .iter()
            .all(|seat| seat.share.is_some() || !seat.is_living())
        {
            answer_all_gather(&mut seats);
        }
        self.changed.notify_all();
        result
    }

    /// Says whether `ready` came true in time.
    pub fn wait(&self, timeout: Duration, ready: impl Fn(&[Seat]) -> bool) -> bool {
        let seats = self.seats.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self
            .changed
            .wait_timeout_while(seats, timeout, |seats| !ready(seats));
        ready(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

fn hear(seats: &mut [Seat], rank: usize, kind: u8, bytes: Vec<u8>) {
    let finished = seats.iter().filter(|seat| seat.is_done()).count();
    let (seat, text) = (&mut seats[rank], || {
        String::from_utf8_lossy(&bytes).into_owned()
    });
    match kind {
        wire::SHARE => seat.share = Some(bytes),
        wire::NOTE => seat.notes.push(text()),
        wire::PASSED => seat.result = Some((Outcome::Passed, finished)),
        wire::SKIPPED => seat.result = Some((Outcome::Skipped(text()), finished)),
        _ => seat.result = Some((Outcome::Failed(text()), finished)),
    }
}

fn answer_all_gather(seats: &mut [Seat]) {
    let shares: Vec<_> = seats.iter_mut().map(|seat| seat.share.take()).collect();
    for (seat, _) in seats
        .iter()
        .zip(&shares)
        .filter(|(_, share)| share.is_some())
    {
        for share in &shares {
            // If the rank has just died, its listener will say so.
            let _ = wire::send(
                &seat.socket,
                wire::SHARE,
                share.as_deref().unwrap_or_default(),
            );
        }
    }
}
