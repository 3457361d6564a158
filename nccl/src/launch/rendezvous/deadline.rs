//! Waiting that ends.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long past its deadline a rank waits to hear who was missing.
pub(super) const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    limit: Option<Duration>,
}

impl Deadline {
    pub fn after(limit: Option<Duration>) -> Self {
        Self {
            start: Instant::now(),
            limit,
        }
    }

    /// This deadline or `limit` from now, whichever is sooner.
    pub fn within(self, limit: Duration) -> Self {
        Self::after(Some(self.left().map_or(limit, |left| left.min(limit))))
    }

    pub fn extended(self, by: Duration) -> Self {
        Self {
            limit: self.limit.map(|limit| limit.saturating_add(by)),
            ..self
        }
    }

    pub fn elapsed(self) -> Duration {
        self.start.elapsed()
    }

    pub fn left(self) -> Option<Duration> {
        self.limit.map(|limit| limit.saturating_sub(self.elapsed()))
    }

    pub fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// The time left as sockets take it, for whom zero is not a timeout.
    pub fn for_socket(self) -> io::Result<Option<Duration>> {
        match self.left() {
            Some(Duration::ZERO) => Err(io::ErrorKind::TimedOut.into()),
            left => Ok(left),
        }
    }

    /// Runs a call that has no timeout of its own on a thread, which is left behind at the deadline.
    pub fn run<T: Send + 'static>(
        self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new()
            .name("nccl-rendezvous".into())
            .spawn(move || drop(sender.send(call())))?;
        receiver
            .recv_timeout(self.left().unwrap_or(Duration::MAX))
            .map_err(|_| io::ErrorKind::TimedOut)?
    }
}

/// Sleeps between polls, in proportion to the time waited so far: short waits stay short, and
/// long ones do not burden a file server.
pub(crate) struct Pause {
    start: Instant,
    shortest: Duration,
    /// A sleep is the time waited so far, divided by this.
    divisor: u32,
}

impl Pause {
    const LONGEST: Duration = Duration::from_millis(100);

    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            shortest: Duration::from_millis(1),
            divisor: 16,
        }
    }

    /// For trying a port. Each refusal is work for the very host that has yet to open it.
    pub fn doubling() -> Self {
        Self {
            start: Instant::now(),
            shortest: Duration::from_millis(10),
            divisor: 1,
        }
    }

    /// Returns false, at once, if the deadline has passed.
    pub fn sleep(&self, deadline: Deadline) -> bool {
        if deadline.has_passed() {
            return false;
        }
        let pause = (self.start.elapsed() / self.divisor).clamp(self.shortest, Self::LONGEST);
        std::thread::sleep(pause.min(deadline.left().unwrap_or(Duration::MAX)));
        true
    }
}
