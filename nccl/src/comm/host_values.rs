//! Collectives and messages of host values, for set-up code.

use super::communicator::Comm;
use crate::host::exchange::Exchange;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::state::host_scratch::HostCall;
use crate::types::element::{DataType, Element};
use crate::types::error::Result;
use crate::types::reduction::{Operator, ReduceOp};

/// Collectives and messages of host values. Each blocks as [`synchronize`](Self::synchronize) does, so each
/// rank needs a thread of its own.
impl Comm {
    /// Returns `root`'s `bytes`, of any length, on every rank. The others' are ignored. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let own = if comm.rank() == 0 { "layers = 32" } else { "" };
    /// assert_eq!(comm.broadcast_bytes(own.as_bytes(), 0)?, b"layers = 32");
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`](crate::Error::RankOutOfRange) for a bad `root`, and those of
    /// [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        let signature = Signature {
            peers: Peers::Root(root),
            ..Signature::of(Kind::BroadcastBytes)
        };
        (self.target.state.validator(signature.kind)).rank("root", root)?;
        self.begin(signature)?.broadcast(bytes, root)
    }

    /// Returns every rank's `bytes`, which may differ in length, in rank order. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let host_name = ["node9", "node10"][comm.rank()];
    /// let host_names = comm.all_gather_bytes(host_name.as_bytes())?;
    /// assert_eq!(host_names, ["node9".as_bytes(), b"node10"]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        (self.begin(Signature::of(Kind::AllGatherBytes))?).all_gather(bytes)
    }

    /// Returns the combination of every rank's `value`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let loss = [0.5, 1.5][comm.rank()];
    /// assert_eq!(comm.all_reduce_scalar(loss, ReduceOp::Avg)?, 1.0);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`run`](Self::run) and [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn all_reduce_scalar<T: Element>(&self, value: T, op: ReduceOp) -> Result<T> {
        let mut values = [value];
        self.all_reduce_host(Kind::AllReduceScalar, &mut values, op)?;
        Ok(values[0])
    }

    /// As [`all_reduce_scalar`](Self::all_reduce_scalar), for an array or a `Vec` of them at the
    /// cost of one. All ranks pass as many. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let [samples, tokens] = comm.all_reduce_scalars([8, 1024], ReduceOp::Sum)?;
    /// assert_eq!((samples, tokens), (16, 2048));
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`run`](Self::run) and [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn all_reduce_scalars<T: Element, V: AsMut<[T]>>(
        &self,
        mut values: V,
        op: ReduceOp,
    ) -> Result<V> {
        self.all_reduce_host(Kind::AllReduceScalars, values.as_mut(), op)?;
        Ok(values)
    }

    #[track_caller]
    fn all_reduce_host<T: Element>(
        &self,
        kind: Kind,
        values: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let validator = self.target.state.validator(kind);
        let signature = validator.signature(values.len(), T::DATA_TYPE, Peers::All);
        (self.begin(validator.reducing(signature, Operator::Plain(op))?)?).all_reduce(values, op)
    }

    /// Sends `bytes`, of any length, to `peer`, which calls [`recv_bytes`](Self::recv_bytes). It
    /// can wait for that call, so two ranks must not both send first.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// match comm.rank() {
    ///     0 => comm.send_bytes(b"shape: 8 x 4096", 1)?,
    ///     _ => assert_eq!(comm.recv_bytes(0)?, b"shape: 8 x 4096"),
    /// }
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If `peer` is this rank or none, and those of [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn send_bytes(&self, bytes: &[u8], peer: usize) -> Result<()> {
        let mut exchange = self.begin_message(Kind::SendBytes, Peers::To, peer)?;
        exchange.pass(HostCall::Send(peer), bytes).map(drop)
    }

    /// Returns what `peer` gives to [`send_bytes`](Self::send_bytes).
    ///
    /// # Errors
    /// As [`send_bytes`](Self::send_bytes).
    #[track_caller]
    pub fn recv_bytes(&self, peer: usize) -> Result<Vec<u8>> {
        (self.begin_message(Kind::RecvBytes, Peers::From, peer)?).pass(HostCall::Recv(peer), &[])
    }

    #[track_caller]
    fn begin_message(
        &self,
        kind: Kind,
        direction: fn(usize) -> Peers,
        peer: usize,
    ) -> Result<Exchange<'_>> {
        let validator = self.target.state.validator(kind);
        validator.rank("peer", peer)?;
        if peer == self.rank() {
            let problem = "`peer` is this rank, which would wait for itself. Name another";
            return Err(validator.origin().invalid(problem));
        }
        self.begin(Signature {
            data_type: Some(DataType::U8),
            peers: direction(peer),
            ..Signature::of(kind)
        })
    }

    /// Blocks the host until every rank has called it and its earlier work has finished. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// use std::sync::atomic::{AtomicUsize, Ordering};
    ///
    /// static ARRIVED: AtomicUsize = AtomicUsize::new(0); // these ranks are threads
    /// ARRIVED.fetch_add(1, Ordering::SeqCst);
    /// comm.barrier()?;
    /// assert_eq!(ARRIVED.load(Ordering::SeqCst), comm.size());
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.begin(Signature::of(Kind::Barrier))?.barrier()
    }
}
