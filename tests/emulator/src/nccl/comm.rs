//! A communicator's state, and the rule that one thread uses it at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use super::config::Config;
use super::inbox::{Expected, Inbox, tag};
use super::network::{self, Message, Payload};
use super::reduce::{DataType, Scalar};
use super::registration::Registration;
use super::rendezvous::Member;
use super::status::{Status, refuse};
use super::{Result, algorithms, call, exit, hardware, require, to_bytes, to_words};
use crate::boundary::{Handle, Handles, Ptr, lock, this_thread, violation, wait_until};
use crate::cuda::heap::{self, Origin};
use crate::cuda::memory::PEERS_MAY_WAIT;
use crate::cuda::order::Clock;

/// The device memory that a communicator holds, so that leaking one shows.
pub const OWN_BYTES: usize = 64 << 10;

pub static COMMS: Handles<Comm> = Handles::new("communicator");

pub struct Comm {
    pub device: i32,
    pub config: Config,
    pub inbox: Arc<Inbox>,
    own_memory: u64,
    members: OnceLock<(usize, Vec<Member>)>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    /// The thread that is in a call or has the communicator in its open group, and how often.
    user: (usize, usize),
    /// How the latest call stands, or ended.
    pub status: Status,
    /// Set by a kernel that waits for a peer whose process is gone.
    pub lost_peer: bool,
    /// The latest nonblocking job, shared with the other communicators of its group.
    pub worker: Arc<Mutex<Option<JoinHandle<()>>>>,
    /// Lives for as long as the latest nonblocking launch is in its thread's group.
    pub job: Arc<Mutex<Option<Arc<()>>>>,
    pub failed_child: Option<Arc<Comm>>,
    /// While a grow runs, the communicator on which it may be waiting.
    pub parent: Option<Arc<Comm>>,
    pub finalized: bool,
    pub revoked: bool,
    pub suspended: bool,
    pub released: bool,
    /// Kernels take a ticket as they enter a stream, and run in that order.
    pub tickets: u64,
    pub kernels_finished: u64,
    /// The end of the latest kernel, which the next one comes after on any stream.
    pub clock: Clock,
    /// Kernels that a live graph holds.
    pub captured: usize,
    pub was_captured: bool,
    pub has_messaged: bool,
    /// The connections made so far, as (peer, tag).
    pub connected: BTreeSet<(usize, u64)>,
    /// The next launch or split fails to connect, and returns this long after it has cancelled the kernels.
    pub failing_connection: Option<Duration>,
    /// How many operations of each kind have run with each peer.
    sequences: BTreeMap<(&'static str, usize), u64>,
    pub operators: Vec<Option<(DataType, Scalar)>>,
    pub registrations: BTreeMap<Handle, Registration>,
    /// The offsets to which windows are bound.
    pub multicast: Vec<(Handle, Range<u64>)>,
    /// How many launches have been made on the copy engines, captured or not.
    pub copy_launches: u64,
    /// The number of the last direct one that ran, from 1.
    pub copy_flag: u64,
}

/// The calling thread's claim on a communicator.
pub struct Claim(pub Arc<Comm>);

impl Claim {
    pub fn new(comm: Arc<Comm>) -> Self {
        let mut state = comm.state();
        let (thread, depth) = state.user;
        if depth > 0 && thread != this_thread() {
            violation!("two threads are using one communicator at once");
        }
        state.user = (this_thread(), depth + 1);
        drop(state);
        Self(comm)
    }

    /// Claims a communicator in any state.
    pub fn any(handle: Handle) -> Result<Self> {
        require(handle != 0, "comm argument is NULL")?;
        Ok(Self::new(COMMS.get(handle)))
    }

    /// Claims a communicator that is neither busy nor failed.
    pub fn ready(handle: Handle) -> Result<Self> {
        let claim = Self::any(handle)?;
        claim.check_ready()?;
        claim.complete_job();
        Ok(claim)
    }
}

impl std::ops::Deref for Claim {
    type Target = Arc<Comm>;

    fn deref(&self) -> &Arc<Comm> {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.state().user.1 -= 1;
    }
}

impl State {
    pub fn next_in_sequence(&mut self, kind: &'static str, peer: usize) -> u64 {
        let count = self.sequences.entry((kind, peer)).or_default();
        *count += 1;
        *count
    }
}

impl Comm {
    pub fn new(device: i32, config: Config) -> Result<Arc<Self>> {
        exit::register_handler();
        // The first init settles it.
        algorithms::has_relaxed_ordering();
        if config.blocking {
            hardware::check_stack();
        }
        Ok(Arc::new(Self {
            device,
            config,
            own_memory: heap::allocate(device, OWN_BYTES, Origin::Nccl)?,
            inbox: Inbox::open(device),
            members: OnceLock::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    pub fn release(&self) {
        self.state().released = true;
        self.inbox.close();
        heap::free(self.own_memory, Origin::Nccl);
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    pub fn wait_until(&self, ready: impl FnMut(&mut State) -> bool) {
        drop(wait_until(&self.state, &self.changed, ready));
    }

    /// A wait by the host for every kernel so far.
    pub fn wait_for_kernels(&self) {
        let is_idle = |state: &mut State| state.kernels_finished == state.tickets;
        let state = wait_until(&self.state, &self.changed, is_idle);
        state.clock.mark_awaited();
    }

    pub fn join_worker(&self) {
        let shared = self.state().worker.clone();
        let mut worker = lock(&shared);
        if let Some(worker) = worker.take() {
            let _ = worker.join();
        }
    }

    pub fn complete_job(&self) {
        *lock(&self.state().job) = None;
    }

    /// Only the network tells of a death. On one host the kernels just go on waiting.
    pub fn has_dead_network_peer(&self) -> bool {
        let host = self.members()[self.rank()].host();
        self.members()
            .iter()
            .any(|member| member.host() != host && network::is_dead(member.process))
    }

    fn async_error(&self) -> Status {
        let state = self.state();
        if state.lost_peer && self.has_dead_network_peer() {
            Status::remote_error()
        } else {
            state.status
        }
    }

    pub fn check_ready(&self) -> Result {
        let status = self.async_error();
        match status {
            Status::SUCCESS => require(
                self.members.get().is_some(),
                "the communicator is not initialized yet",
            ),
            Status::IN_PROGRESS => refuse(
                Status::INVALID_ARGUMENT,
                "the communicator is still busy with an earlier call",
            ),
            failure => Err(failure),
        }
    }

    pub fn set_members(&self, rank: usize, members: Vec<Member>) {
        let _ = self.members.set((rank, members));
        PEERS_MAY_WAIT.set(!self.is_alone_in_process());
    }

    pub fn rank(&self) -> usize {
        self.members.get().unwrap().0
    }

    pub fn members(&self) -> &[Member] {
        &self.members.get().unwrap().1
    }

    /// Names the communicator on all ranks, and counts those in this process. `None` until it forms.
    pub fn local_ranks(&self) -> Option<(u64, usize)> {
        let (rank, members) = self.members.get()?;
        let is_local = |member: &&Member| member.process == members[*rank].process;
        Some((members[0].inbox, members.iter().filter(is_local).count()))
    }

    pub fn is_alone_in_process(&self) -> bool {
        self.local_ranks().is_some_and(|(_, count)| count == 1)
    }

    pub fn is_one_host(&self) -> bool {
        (self.members().iter()).all(|member| member.host() == self.members()[0].host())
    }

    pub fn size(&self) -> usize {
        self.members().len()
    }

    pub fn peer(&self, rank: i32) -> Result<usize> {
        let complaint = format!("rank {rank} is outside 0..{}", self.size());
        require((0..self.size() as i32).contains(&rank), &complaint).map(|()| rank as usize)
    }

    pub fn put(&self, peer: usize, tag: u64, store_at: u64, payload: Payload) {
        let Member {
            process,
            inbox: target,
            ..
        } = self.members()[peer];
        self.inbox.send(
            process,
            Message {
                target,
                source: self.rank(),
                tag,
                store_at,
                payload,
            },
        );
    }

    pub fn send(&self, peer: usize, tag: u64, payload: Payload) {
        self.put(peer, tag, 0, payload);
    }

    pub fn expect(&self, peer: usize, tag: u64) -> Expected {
        Expected {
            process: self.members()[peer].process,
            source: peer,
            tag,
        }
    }

    /// Swaps a few words among `ranks`, on the host.
    pub fn exchange(&self, ranks: &[usize], tag: u64, words: &[u64]) -> Result<Vec<Vec<u64>>> {
        let payload = Payload::new(to_bytes(words));
        ranks
            .iter()
            .for_each(|&peer| self.send(peer, tag, payload.clone()));
        let expected: Vec<_> = ranks.iter().map(|&peer| self.expect(peer, tag)).collect();
        Ok(self
            .inbox
            .receive(&expected)?
            .iter()
            .map(|bytes| to_words(bytes))
            .collect())
    }

    pub fn all_gather(&self, purpose: &str, words: &[u64]) -> Result<Vec<Vec<u64>>> {
        self.exchange(&Vec::from_iter(0..self.size()), tag(purpose, &[]), words)
    }
}

pub extern "C" fn ncclCommGetAsyncError(comm: Handle, out: Ptr<Status>) -> Status {
    call("ncclCommGetAsyncError", || {
        let comm = Claim::any(comm)?;
        let status = comm.async_error();
        if status == Status::SUCCESS {
            comm.join_worker();
        }
        out.set(status);
        Ok(())
    })
}

pub extern "C" fn ncclCommCount(comm: Handle, out: Ptr<i32>) -> Status {
    call("ncclCommCount", || {
        Claim::ready(comm).map(|comm| out.set(comm.size() as i32))
    })
}

pub extern "C" fn ncclCommUserRank(comm: Handle, out: Ptr<i32>) -> Status {
    call("ncclCommUserRank", || {
        Claim::ready(comm).map(|comm| out.set(comm.rank() as i32))
    })
}

pub extern "C" fn ncclCommCuDevice(comm: Handle, out: Ptr<i32>) -> Status {
    call("ncclCommCuDevice", || {
        Claim::ready(comm).map(|comm| out.set(comm.device))
    })
}
