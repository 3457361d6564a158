//! One line for each operation whose parts differ in length.

use super::communicator::Comm;
use crate::operations::{AllGatherUneven, AllToAllUneven, ReduceScatterUneven};
use crate::types::buffer::{Buffer, BufferMut};
#[cfg(doc)]
use crate::types::error::Error;
use crate::types::error::Result;
use crate::types::reduction::Reduction;

/// Collectives whose parts differ in length. Each is [`run`](Self::run) with the operation of that
/// name, and can return its errors besides those listed.
impl Comm {
    /// Sends `send_counts[r]` elements to each rank `r` and receives `recv_counts[r]`, packed in
    /// rank order. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2, 3], [10, 20, 30]][comm.rank()])?;
    /// let sent = [[1, 2], [2, 1]][comm.rank()];
    /// let received = [[1, 2], [2, 1]][comm.rank()];
    /// let mut y = comm.stream().alloc_zeros::<i32>(3)?;
    /// comm.all_to_all_uneven(&x, &mut y, &sent, &received)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[1, 10, 20], [2, 3, 30]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless each list has a count for every rank and adds up to its buffer's
    /// length.
    #[doc(alias = "alltoallv")]
    #[track_caller]
    pub fn all_to_all_uneven<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<()> {
        self.run(AllToAllUneven::new(src, dst, send_counts, recv_counts))
    }

    /// As [`all_to_all_uneven`](Self::all_to_all_uneven), with each part at its displacement, in
    /// elements. The rest of `dst` stays as it is. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// // Each rank's part has room for two elements, and holds one.
    /// let x = comm.stream().clone_htod(&[[1, 0, 2, 0], [10, 0, 20, 0]][comm.rank()])?;
    /// let mut y = comm.stream().clone_htod(&[-1; 4])?;
    /// let (counts, starts) = ([1, 1], [0, 2]);
    /// comm.all_to_all_uneven_at(&x, &mut y, &counts, &starts, &counts, &starts)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [[1, -1, 10, -1], [2, -1, 20, -1]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless each list has an entry for every rank. [`Error::InvalidInput`] if a
    /// part leaves its buffer, or two of `dst` overlap.
    #[doc(alias("alltoallv", "displacements"))]
    #[track_caller]
    pub fn all_to_all_uneven_at<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        send_counts: &[usize],
        send_displacements: &[usize],
        recv_counts: &[usize],
        recv_displacements: &[usize],
    ) -> Result<()> {
        let packed = AllToAllUneven::new(src, dst, send_counts, recv_counts);
        self.run(packed.displacements(send_displacements, recv_displacements))
    }

    /// Concatenates into every rank's `dst` the `counts[r]` elements of each rank `r`'s `src`.
    /// Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[vec![1], vec![10, 20]][comm.rank()])?;
    /// let mut y = comm.stream().alloc_zeros::<i32>(3)?;
    /// comm.all_gather_uneven(&x, &mut y, &[1, 2])?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [1, 10, 20]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `src` holds this rank's count and `dst` the sum of all.
    #[doc(alias = "allgatherv")]
    #[track_caller]
    pub fn all_gather_uneven<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        counts: &[usize],
    ) -> Result<()> {
        self.run(AllGatherUneven::new(src, dst, counts))
    }

    /// Fills each part `r` of `buf`, of `counts[r]` elements, from rank `r`'s part `r`. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().clone_htod(&[[1, 0, 0], [0, 10, 20]][comm.rank()])?;
    /// comm.all_gather_uneven_in_place(&mut x, &[1, 2])?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x)?, [1, 10, 20]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `buf` holds the sum of `counts`.
    #[doc(alias = "allgatherv")]
    #[track_caller]
    pub fn all_gather_uneven_in_place<T>(
        &self,
        buf: &mut impl BufferMut<T>,
        counts: &[usize],
    ) -> Result<()> {
        self.run(AllGatherUneven::in_place(buf, counts))
    }

    /// Combines every rank's `src`, and gives each rank `r` the next `counts[r]` elements of the
    /// result. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let x = comm.stream().clone_htod(&[[1, 2, 3], [10, 20, 30]][comm.rank()])?;
    /// let counts = [1, 2];
    /// let mut y = comm.stream().alloc_zeros::<i32>(counts[comm.rank()])?;
    /// comm.reduce_scatter_uneven(&x, &mut y, &counts, ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&y)?, [vec![11], vec![22, 33]][comm.rank()]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`] unless `dst` holds this rank's count and `src` the sum of all.
    #[doc(alias = "reducescatterv")]
    #[track_caller]
    pub fn reduce_scatter_uneven<T>(
        &self,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
        counts: &[usize],
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.run(ReduceScatterUneven::new(src, dst, counts, op))
    }
}
