//! Connecting ahead of the first calls.

use std::panic::Location;

use super::communicator::Comm;
use crate::host;
use crate::operations::signature::Kind;
use crate::os::helper;
use crate::types::error::Result;

impl Comm {
    /// Makes the connections that first calls would make, under the deadline. Collective.
    ///
    /// NCCL connects inside the first call of each kind, which then blocks its thread until every
    /// peer has made that call, where no abort reaches it. This runs each collective at small and
    /// large sizes, so that later calls return at once. Where `NCCL_ALGO` rules out the ring, or names only
    /// single collectives, it connects only all-reduce and messages.
    ///
    /// A first message waits for its peer before it enters NCCL, so an abort and the deadline reach it even
    /// without this. So does a first gather, scatter or all-to-all of up to 17 ranks.
    ///
    /// With up to 16 ranks it also connects every pair, for messages, gathers, scatters and
    /// all-to-alls, and once more for [ordered](crate::AllReducePath::Ordered) sums. That takes much GPU memory: 3.3 GB on
    /// each of 8 H100s, by one report. Each rank needs a thread of its own: for one thread, see [`connect`].
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize), or if the GPU has no room for up to 32 MiB.
    #[track_caller]
    pub fn connect(&self) -> Result<()> {
        self.connect_with(&[])
    }

    /// As [`connect`](Self::connect), and with any number of ranks also connects messages to and
    /// from `peers`. It is enough that one rank of a pair lists the other. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(3).unwrap(); spawn_threads(|comm| {
    /// let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3); // a ring of three
    /// comm.connect_with(&[next])?;
    /// let x = comm.stream().clone_htod(&[comm.rank() as u32])?;
    /// let mut y = comm.stream().alloc_zeros::<u32>(1)?;
    /// comm.send_recv(&x, &mut y, next, previous)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [previous as u32]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As [`connect`](Self::connect), or [`Error::RankOutOfRange`](crate::Error::RankOutOfRange).
    #[track_caller]
    pub fn connect_with(&self, peers: &[usize]) -> Result<()> {
        let peers = self.checked_peers(peers.to_vec())?;
        host::connect::connect(&self.target, Some(peers), Location::caller())
    }

    /// A spawned thread must never block where the abort after another's error cannot reach it. First
    /// messages wait for their peers outside NCCL, so they need no connection yet.
    #[track_caller]
    pub(crate) fn connected_if_spawned(self) -> Result<Self> {
        if self.scope().is_some_and(|scope| scope.has_threads) {
            host::connect::connect(&self.target, None, Location::caller())?;
        }
        Ok(self)
    }

    fn checked_peers(&self, peers: Vec<usize>) -> Result<Vec<usize>> {
        let validator = self.target.state.validator(Kind::Connect);
        (peers.iter()).try_for_each(|&peer| validator.rank("peers", peer))?;
        Ok(peers)
    }
}

/// [`Comm::connect`] for several ranks, from one thread.
///
/// ```
/// # nccl_emulator::install(2).unwrap();
/// let comms = nccl::Comm::all_devices()?;
/// nccl::connect(&comms)?;
/// assert!(comms.iter().all(|comm| comm.status().is_ok()));
/// # Ok::<(), nccl::Error>(())
/// ```
///
/// # Errors
/// The first of [`Comm::connect`]'s.
#[track_caller]
pub fn connect(comms: &[Comm]) -> Result<()> {
    connect_with(comms, |_| [])
}

/// [`Comm::connect_with`] for several ranks, from one thread. `peers` lists each one's.
///
/// # Errors
/// The first of [`Comm::connect_with`]'s.
#[track_caller]
pub fn connect_with<P: IntoIterator<Item = usize>>(
    comms: &[Comm],
    mut peers: impl FnMut(&Comm) -> P,
) -> Result<()> {
    let (location, mut jobs) = (Location::caller(), Vec::new());
    for comm in comms {
        let peers = comm.checked_peers(Vec::from_iter(peers(comm)))?;
        let comm = comm.clone();
        jobs.push(move || host::connect::connect(&comm.target, Some(peers), location));
    }
    // Each job keeps its own deadline.
    helper::run_all(|| false, jobs).map(drop)
}
