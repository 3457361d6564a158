//! What every case starts from: a communicator, its streams, and ways to use the device that
//! cannot deadlock when threads share one GPU.

use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nccl::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use nccl::{Comm, CommBuilder, Element, ReduceOp, UniqueId, Version};
use nccl_harness::{Layout, Mode, Options, Rank, Result, Suite};

/// Fills what no call may write.
pub const UNTOUCHED: i32 = -7_777_777;

/// Registers `body` under its own path, such as `groups::a_panic_launches_nothing`.
pub fn case(
    suite: &mut Suite,
    body: impl Fn(&Rig) -> Result + Send + Sync + 'static,
) -> &mut Options {
    named_case(suite, name_of(&body), body)
}

pub fn named_case(
    suite: &mut Suite,
    name: impl Into<String>,
    body: impl Fn(&Rig) -> Result + Send + Sync + 'static,
) -> &mut Options {
    let run = move |rank: &mut Rank| {
        let node = rank.cached(|rank| Node::new(rank))?;
        body(&Rig { peers: rank, node })
    };
    suite.case(name, run).timeout(2 * deadline())
}

/// Registers a case that needs no communicator to start from.
pub fn bare_case(
    suite: &mut Suite,
    body: impl Fn(&Rank) -> Result + Send + Sync + 'static,
) -> &mut Options {
    let name = name_of(&body);
    suite
        .case(name, move |rank| body(rank))
        .timeout(2 * deadline())
}

/// A filter for cases that are slow on a GPU, or that threads sharing one cannot run. The emulator
/// runs them on every layout.
pub fn on_a_gpu_only(layouts: &'static str) -> impl Fn(&Layout) -> bool {
    move |layout| {
        !nccl_emulator::has_gpu() || layouts.split(',').any(|name| name == layout.to_string())
    }
}

pub fn has_peers(layout: &Layout) -> bool {
    layout.ranks > 1
}

pub fn name_of<F>(function: &F) -> &'static str {
    let path = std::any::type_name_of_val(function);
    path.split_once("::").map_or(path, |(_crate, name)| name)
}

fn deadline() -> Duration {
    let seconds = std::env::var("NCCL_RS_TIMEOUT").ok();
    Duration::from_secs(seconds.and_then(|text| text.parse().ok()).unwrap_or(15))
}

pub fn builder() -> CommBuilder {
    Comm::builder().timeout(deadline())
}

pub fn loaded_is_at_least(minor: u32, patch: u32) -> bool {
    nccl::version().expect("NCCL is loaded") >= Version::new(2, minor, patch)
}

/// An id that rank 0 made.
pub fn shared_id(peers: &Rank) -> Result<UniqueId> {
    let own = match peers.rank() {
        0 => UniqueId::new()?.to_string(),
        _ => String::new(),
    };
    Ok(String::from_utf8(peers.broadcast(own.into()))?.parse()?)
}

/// The part of a rig that lasts as long as its world.
pub struct Node {
    pub comm: Comm,
    pub id: UniqueId,
    pub stream: Arc<CudaStream>,
    /// A second stream, unless the GPU has no hardware queue to spare for it.
    pub side: Arc<CudaStream>,
}

impl Node {
    fn new(peers: &Rank) -> Result<Self> {
        let context = CudaContext::new(peers.device())?;
        let stream = context.new_stream()?;
        // Streams beyond 32 share queues, and NCCL makes two for each rank.
        let is_crowded = peers.mode() == Mode::Threads && peers.shares_gpu() && peers.size() > 4;
        let side = match is_crowded {
            true => stream.clone(),
            false => context.new_stream()?,
        };
        let id = shared_id(peers)?;
        let comm = builder().init(stream.clone(), &id, peers.rank(), peers.size())?;

        connect(peers, &comm)?;
        Ok(Self {
            comm,
            id,
            stream,
            side,
        })
    }
}

/// Connects every pair of ranks. A first message to a peer allocates, which must not happen while
/// other ranks' kernels wait.
pub fn connect(peers: &Rank, comm: &Comm) -> Result {
    let src = comm.stream().alloc_zeros::<u8>(comm.size())?;
    let mut dst = comm.stream().alloc_zeros::<u8>(comm.size())?;
    comm.synchronize()?;
    peers.barrier();
    comm.all_to_all(&src, &mut dst)?;
    comm.synchronize()?;
    peers.barrier();
    Ok(())
}

/// One rank's view of a case. All ranks must call its methods alike, since most wait for the others.
pub struct Rig<'r> {
    pub peers: &'r Rank,
    node: Rc<Node>,
}

impl std::ops::Deref for Rig<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Rig<'_> {
    pub fn rank(&self) -> usize {
        self.peers.rank()
    }

    pub fn size(&self) -> usize {
        self.peers.size()
    }

    /// Runs `work`, which may wait for the whole device, while no kernel can be waiting for a peer.
    pub fn quietly<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.peers.barrier();
        let value = work()?;
        self.peers.barrier();
        Ok(value)
    }

    /// Another communicator of the same ranks, on the same stream.
    pub fn join(&self, builder: CommBuilder) -> Result<Comm> {
        let id = shared_id(self.peers)?;
        let comm = builder.init(self.stream.clone(), &id, self.rank(), self.size())?;
        connect(self.peers, &comm)?;
        Ok(comm)
    }

    pub fn close(&self, comm: Comm) -> Result {
        self.quietly(|| Ok(comm.close()?))
    }

    /// The next rank in a ring, and the one before.
    pub fn neighbours(&self) -> (usize, usize) {
        let (rank, size) = (self.rank(), self.size());
        ((rank + 1) % size, (rank + size - 1) % size)
    }

    pub fn upload<T: Element>(&self, values: &[T]) -> Result<CudaSlice<T>> {
        self.quietly(|| {
            let buffer = self.stream.clone_htod(values)?;
            self.stream.synchronize()?;
            Ok(buffer)
        })
    }

    /// This rank's `len` terms of [`sums`](Self::sums).
    pub fn terms(&self, len: usize) -> Result<CudaSlice<i32>> {
        self.upload(&terms_of(self.rank(), len))
    }

    pub fn sums(&self, len: usize) -> Vec<i32> {
        let sum = |index| (0..self.size()).map(|rank| term(rank, index)).sum();
        (0..len).map(sum).collect()
    }

    pub fn untouched(&self, len: usize) -> Result<CudaSlice<i32>> {
        self.upload(&vec![UNTOUCHED; len])
    }

    /// Waits for the rig's communicator, then compares.
    #[track_caller]
    pub fn assert_holds<T>(&self, buffer: &CudaSlice<T>, expected: &[T]) -> Result
    where
        T: Element + PartialEq + Debug,
    {
        self.comm.synchronize()?;
        let actual = self.quietly(|| Ok(self.stream.clone_dtoh(buffer)?))?;
        assert_same(&actual, expected);
        Ok(())
    }

    #[track_caller]
    pub fn assert_untouched(&self, buffer: &CudaSlice<i32>) -> Result {
        self.assert_holds(buffer, &vec![UNTOUCHED; buffer.len()])
    }

    /// `comm`, which has the rig's ranks, still sums. It would not if one rank had launched a stray call.
    #[track_caller]
    pub fn assert_usable(&self, comm: &Comm) -> Result {
        comm.status()?;
        let mut buffer = self.terms(33)?;
        comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
        comm.synchronize()?;
        self.assert_holds(&buffer, &self.sums(33))
    }
}

fn term(rank: usize, index: usize) -> i32 {
    (1000 * (rank + 1) + index % 997) as i32
}

pub fn terms_of(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| term(rank, index)).collect()
}

#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(actual: &[T], expected: &[T]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if let Some(index) = (0..actual.len()).find(|&index| actual[index] != expected[index]) {
        panic!(
            "element {index} of {} is {:?}, not {:?}",
            actual.len(),
            actual[index],
            expected[index]
        );
    }
}

/// The call failed, with `text` in its message.
#[track_caller]
pub fn assert_fails<T>(outcome: nccl::Result<T>, text: impl AsRef<str>) -> nccl::Error {
    let text = text.as_ref();
    let Err(error) = outcome else {
        panic!("the call succeeded, but should fail with: {text}");
    };
    assert!(
        error.to_string().contains(text),
        "the error is: {error}\nbut should say: {text}"
    );
    error
}
