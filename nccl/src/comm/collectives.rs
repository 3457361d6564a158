//! One line for each operation.

use super::communicator::Comm;
use crate::operations::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, RecvFrom, Reduce, ReduceScatter, Scatter,
    SendRecv, SendTo,
};
use crate::types::buffer::{Buffer, BufferMut};
#[cfg(doc)]
use crate::types::error::Error;
use crate::types::error::Result;
use crate::types::reduction::Reduction;

/// Operations on device buffers. Each is [`run`](Self::run) with the operation of that name, and
/// can return its errors besides those listed. In a collective, all ranks pass the same count,
/// type, operator and root.
impl Comm {
    /// Combines every rank's `src` element by element into every rank's `dst`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    /// comm.all_reduce(&x, &mut y, ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [11, 22]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `dst` is as long as `src`.
    #[doc(alias = "ncclAllReduce")]
    #[track_caller]
    pub fn all_reduce<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run(AllReduce::new(src, dst, op))
    }

    /// Replaces every rank's `buf` with the combination of them all. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [11, 22]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Only those of [`run`](Self::run): `buf` may have any length.
    #[doc(alias = "ncclAllReduce")]
    #[track_caller]
    pub fn all_reduce_in_place<T>(
        &self,
        buf: &mut impl BufferMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run(AllReduce::in_place(buf, op))
    }

    /// Copies `root`'s `buf` over every other rank's. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// comm.broadcast(&mut x, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [1, 2]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`.
    #[doc(alias("ncclBroadcast", "ncclBcast", "broadcast_in_place"))]
    #[track_caller]
    pub fn broadcast<T>(&self, buf: &mut impl BufferMut<T>, root: usize) -> Result<()> {
        self.run(Broadcast::in_place(buf, root))
    }

    /// Copies `root`'s `src` to every rank's `dst`. Other ranks' `src` is ignored. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    /// comm.broadcast_into(Some(&x), &mut y, 1)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [10, 20]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. On the root, [`Error::MissingRootBuffer`], or
    /// [`Error::Length`] unless `src` is as long as `dst`.
    #[doc(alias = "ncclBroadcast")]
    #[track_caller]
    pub fn broadcast_into<T>(
        &self,
        src: Option<&dyn Buffer<T>>,
        dst: &mut impl BufferMut<T>,
        root: usize,
    ) -> Result<()> {
        self.run(Broadcast::new(src, dst, root))
    }

    /// Combines every rank's `src` into `root`'s `dst`. Other ranks' `dst` is ignored. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    /// comm.reduce(&x, Some(&mut y), ReduceOp::Max, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[10, 20], [0, 0]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. On the root, [`Error::MissingRootBuffer`], or
    /// [`Error::Length`] unless `dst` is as long as `src`.
    #[doc(alias = "ncclReduce")]
    #[track_caller]
    pub fn reduce<T>(
        &self,
        src: &impl Buffer<T>,
        dst: Option<&mut dyn BufferMut<T>>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.run(Reduce::new(src, dst, op, root))
    }

    /// Replaces `root`'s `buf` with the combination of every rank's. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// comm.reduce_in_place(&mut x, ReduceOp::Sum, 0)?;
    /// comm.synchronize()?;
    /// if comm.rank() == 0 {
    ///     assert_eq!(comm.stream().clone_dtoh(&x)?, [11, 22]);
    /// }
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`.
    #[doc(alias = "ncclReduce")]
    #[track_caller]
    pub fn reduce_in_place<T>(
        &self,
        buf: &mut impl BufferMut<T>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.run(Reduce::in_place(buf, op, root))
    }

    /// Concatenates every rank's `src` into every rank's `dst`, in rank order. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2 * comm.size())?;
    /// comm.all_gather(&x, &mut y)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [1, 2, 10, 20]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `dst` is [`size`](Self::size) times as long as `src`.
    #[doc(alias = "ncclAllGather")]
    #[track_caller]
    pub fn all_gather<T>(&self, src: &impl Buffer<T>, dst: &mut impl BufferMut<T>) -> Result<()> {
        self.run(AllGather::new(src, dst))
    }

    /// Fills each part `r` of `buf` from rank `r`'s part `r`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2, 0, 0], [0, 0, 10, 20]][comm.rank()])?;
    /// comm.all_gather_in_place(&mut x)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [1, 2, 10, 20]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Indivisible`] unless `buf` has one equal part for each rank.
    #[doc(alias = "ncclAllGather")]
    #[track_caller]
    pub fn all_gather_in_place<T>(&self, buf: &mut impl BufferMut<T>) -> Result<()> {
        self.run(AllGather::in_place(buf))
    }

    /// Combines every rank's `src`, and puts part `r` of the result in rank `r`'s `dst`.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(1)?;
    /// comm.reduce_scatter(&x, &mut y, ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[11], [22]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `src` is [`size`](Self::size) times as long as `dst`.
    #[doc(alias = "ncclReduceScatter")]
    #[track_caller]
    pub fn reduce_scatter<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run(ReduceScatter::new(src, dst, op))
    }

    /// Replaces part `r` of rank `r`'s `buf` with the combination of every rank's part `r`.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// comm.reduce_scatter_in_place(&mut x, ReduceOp::Sum)?;
    /// let own = x.slice(comm.rank()..comm.rank() + 1);
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&own)?, [[11], [22]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Indivisible`] unless `buf` has one equal part for each rank.
    #[doc(alias = "ncclReduceScatter")]
    #[track_caller]
    pub fn reduce_scatter_in_place<T>(
        &self,
        buf: &mut impl BufferMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run(ReduceScatter::in_place(buf, op))
    }

    /// Concatenates every rank's `src` into `root`'s `dst`. Other ranks' `dst` is ignored.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2 * comm.size())?;
    /// comm.gather(&x, Some(&mut y), 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[1, 2, 10, 20], [0, 0, 0, 0]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. On the root, [`Error::MissingRootBuffer`], or
    /// [`Error::Length`] unless `dst` is [`size`](Self::size) times as long as `src`.
    #[doc(alias = "ncclGather")]
    #[track_caller]
    pub fn gather<T>(
        &self,
        src: &impl Buffer<T>,
        dst: Option<&mut dyn BufferMut<T>>,
        root: usize,
    ) -> Result<()> {
        self.run(Gather::new(src, dst, root))
    }

    /// Fills each part `r` of `root`'s `buf` from rank `r`'s part `r`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2, 0, 0], [0, 0, 10, 20]][comm.rank()])?;
    /// comm.gather_in_place(&mut x, 0)?;
    /// comm.synchronize()?;
    /// if comm.rank() == 0 {
    ///     assert_eq!(comm.stream().clone_dtoh(&x)?, [1, 2, 10, 20]);
    /// }
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. [`Error::Indivisible`] unless `buf` has one
    /// equal part for each rank.
    #[doc(alias = "ncclGather")]
    #[track_caller]
    pub fn gather_in_place<T>(&self, buf: &mut impl BufferMut<T>, root: usize) -> Result<()> {
        self.run(Gather::in_place(buf, root))
    }

    /// Puts part `r` of `root`'s `src` in rank `r`'s `dst`. Other ranks' `src` is ignored.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(1)?;
    /// comm.scatter(Some(&x), &mut y, 0)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[1], [2]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. On the root, [`Error::MissingRootBuffer`], or
    /// [`Error::Length`] unless `src` is [`size`](Self::size) times as long as `dst`.
    #[doc(alias = "ncclScatter")]
    #[track_caller]
    pub fn scatter<T>(
        &self,
        src: Option<&dyn Buffer<T>>,
        dst: &mut impl BufferMut<T>,
        root: usize,
    ) -> Result<()> {
        self.run(Scatter::new(src, dst, root))
    }

    /// Fills part `r` of rank `r`'s `buf` from `root`'s part `r`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [0, 0]][comm.rank()])?;
    /// comm.scatter_in_place(&mut x, 0)?;
    /// let own = x.slice(comm.rank()..comm.rank() + 1);
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&own)?, [[1], [2]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `root`. [`Error::Indivisible`] unless `buf` has one
    /// equal part for each rank.
    #[doc(alias = "ncclScatter")]
    #[track_caller]
    pub fn scatter_in_place<T>(&self, buf: &mut impl BufferMut<T>, root: usize) -> Result<()> {
        self.run(Scatter::in_place(buf, root))
    }

    /// Sends part `j` of rank `i`'s `src` to part `i` of rank `j`'s `dst`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    /// comm.all_to_all(&x, &mut y)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[1, 10], [2, 20]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `dst` is as long as `src`. [`Error::Indivisible`] unless they have
    /// one equal part for each rank.
    #[doc(alias = "ncclAlltoAll")]
    #[track_caller]
    pub fn all_to_all<T>(&self, src: &impl Buffer<T>, dst: &mut impl BufferMut<T>) -> Result<()> {
        self.run(AllToAll::new(src, dst))
    }

    /// Swaps part `j` of rank `i`'s `buf` with part `i` of rank `j`'s, through a temporary copy.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// comm.all_to_all_in_place(&mut x)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [[1, 10], [2, 20]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Indivisible`] unless `buf` has one equal part for each rank.
    #[doc(alias = "ncclAlltoAll")]
    #[track_caller]
    pub fn all_to_all_in_place<T>(&self, buf: &mut impl BufferMut<T>) -> Result<()> {
        self.run(AllToAll::in_place(buf))
    }

    /// Sends `src` to `peer`, which must receive the same count and type. Two ranks that both send
    /// first wait for ever: use [`send_recv`](Self::send_recv).
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// match comm.rank() {
    ///     0 => comm.send(&x, 1)?,
    ///     _ => comm.recv(&mut x, 0)?,
    /// }
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [1, 2]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `peer`.
    #[doc(alias = "ncclSend")]
    #[track_caller]
    pub fn send<T>(&self, src: &impl Buffer<T>, peer: usize) -> Result<()> {
        self.run(SendTo::new(src, peer))
    }

    /// Fills `dst` from `peer`, which must send the same count and type.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// if comm.rank() == 0 {
    ///     let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    ///     comm.recv(&mut y, 1)?;
    ///     comm.synchronize()?;
    ///     assert_eq!(comm.stream().clone_dtoh(&y)?, [10, 20]);
    /// } else {
    ///     comm.send(&comm.stream().clone_htod(&[10, 20])?, 0)?;
    /// }
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `peer`.
    #[doc(alias = "ncclRecv")]
    #[track_caller]
    pub fn recv<T>(&self, dst: &mut impl BufferMut<T>, peer: usize) -> Result<()> {
        self.run(RecvFrom::new(dst, peer))
    }

    /// Sends `src` to rank `to` while it fills `dst` from rank `from`, so that a ring cannot
    /// deadlock.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2], [10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(2)?;
    /// let (rank, size) = (comm.rank(), comm.size());
    /// comm.send_recv(&x, &mut y, (rank + 1) % size, (rank + size - 1) % size)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[10, 20], [1, 2]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`] for a bad `to` or `from`.
    #[doc(alias = "sendrecv")]
    #[track_caller]
    pub fn send_recv<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        to: usize,
        from: usize,
    ) -> Result<()> {
        self.run(SendRecv::new(src, dst, to, from))
    }
}
