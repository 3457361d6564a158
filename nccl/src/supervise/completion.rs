//! A wait as a value.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use super::supervisor;
use super::wait::Wait;
use crate::os::mutex::lock;
use crate::types::error::Result;

/// The end of the work that a communicator had been given when this value was made.
///
/// Poll it, [`wait`](Self::wait) for it, or `.await` it on any runtime. It borrows nothing, and
/// dropping or forgetting it does no harm. `Ok` means that the data is right; an error is one of
/// [`Comm::synchronize`](crate::Comm::synchronize)'s.
///
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// # let mut step = std::pin::pin!(async {
/// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
/// comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
/// comm.completion()?.await?;
/// assert_eq!(comm.stream().clone_dtoh(&x)?, [11, 22]);
/// # Ok::<(), Error>(()) });
/// # let mut context = std::task::Context::from_waker(std::task::Waker::noop());
/// # while step.as_mut().poll(&mut context)?.is_pending() { std::thread::yield_now() }
/// # comm.synchronize() }).unwrap();
/// ```
#[must_use = "only a wait tells whether the work succeeded"]
pub struct Completion {
    wait: Wait,
    /// Once it has been awaited, its key among its communicator's futures.
    key: Option<(u64, usize)>,
}

impl Completion {
    pub(crate) fn new(wait: Wait) -> Self {
        Self { wait, key: None }
    }

    /// Tells whether the work has finished and is known to be right, without waiting for either.
    ///
    /// Between hosts, the first poll after the kernels have finished only starts to ask the other ranks.
    ///
    /// # Errors
    /// As [`wait`](Self::wait), but the abort goes on in the background.
    pub fn is_complete(&self) -> Result<bool> {
        (self.wait.poll()).map_err(|failure| failure.abort(Duration::ZERO))
    }

    /// Blocks until the work has finished.
    ///
    /// # Errors
    /// Those of [`Comm::synchronize`](crate::Comm::synchronize).
    pub fn wait(&self) -> Result<()> {
        self.wait.block()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        static NUMBERS: AtomicUsize = AtomicUsize::new(0);
        if self.is_complete()? {
            return Poll::Ready(Ok(()));
        }
        supervisor::start()?;
        let Self { wait, key } = &mut *self;
        let key = key.get_or_insert_with(|| (wait.marker, NUMBERS.fetch_add(1, Ordering::Relaxed)));
        let waker = context.waker().clone();
        let earlier = lock(&wait.state.awaited).insert(*key, (waker, wait.confirmation()));
        if let (None, Some(requests)) = (earlier, wait.state.poll_requests.get()) {
            drop(requests.try_send(None));
        }
        Poll::Pending
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(key) = self.key.filter(|_| self.wait.state.process.is_current()) {
            // Dropping a waker can drop other futures, so the lock goes first.
            let _waker = lock(&self.wait.state.awaited).remove(&key);
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("rank", &self.wait.state.rank)
            .finish_non_exhaustive()
    }
}
