//! The options, the query and the operation of this crate's own kernels.

use super::norm::AllReduceAddRmsNorm;
use crate::comm::{Comm, CommBuilder};
use crate::types::buffer::{Buffer, BufferMut};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};

/// This crate's own kernels. All ranks must be this crate's, and choose alike.
impl CommBuilder {
    /// Whether all-gathers, and sums and reduce-scatters of f32, f16 and bf16, run in this crate's
    /// kernels where that is faster. [`Experts`](crate::Experts) then use those too.
    ///
    /// It needs 2 to 8 ranks on one host, Ampere and NCCL 2.29.2. The ranks test the kernels and time
    /// them as they make the communicator, and otherwise all use NCCL:
    /// [`Comm::all_reduce_paths`] tells. It takes 50 MiB of each GPU.
    ///
    /// The default is `NCCL_RS_LOW_LATENCY`, or else on only with
    /// [`reproducible`](Self::reproducible) or [`force_path`](Self::force_path).
    pub fn low_latency(mut self, low_latency: bool) -> Self {
        self.choices.low_latency = Some(low_latency);
        self
    }

    /// Whether an element's sum has the same bits on every rank and in every run, whatever the
    /// buffer's length, the element's place in it and the path.
    ///
    /// It covers `Sum` and `Avg` of f32, f16 and bf16, at any size and between hosts. An all-reduce, a
    /// reduce-scatter and a reduce give the same bits.
    /// Other sums and products of floats are then errors. The default is `NCCL_RS_REPRODUCIBLE`, or
    /// else off.
    ///
    /// Where this crate's kernels cannot reach the other ranks, it takes a second NCCL communicator. There
    /// is none after [`from_raw`](Self::from_raw), or if `NCCL_COMM_ID` is set along with `split_share` or
    /// before NCCL 2.18. Large sums are then slower, since every rank gathers all terms.
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.choices.reproducible = Some(reproducible);
        self
    }

    /// Takes one of this crate's kernels for every size that it can hold, without timing it. `Direct`
    /// is for windows, and pipelines the rest. `Nccl` and `Ordered` turn [`low_latency`](Self::low_latency) off.
    /// It is meant for tests.
    ///
    /// The default is `NCCL_RS_FORCE_PATH`, or else none.
    pub fn force_path(mut self, path: AllReducePath) -> Self {
        self.choices.forced_path = Some(path);
        self
    }
}

impl Comm {
    /// Which all-reduces, reduce-scatters and all-gathers run in this crate's kernels, or why none does.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap();
    /// Comm::builder().reproducible(true).spawn_threads(|comm| {
    ///     let paths = comm.all_reduce_paths();
    ///     println!("{paths}");
    ///     assert_eq!(paths.path(DataType::Bf16, 1 << 28, ReduceOp::Sum), AllReducePath::Pipelined);
    ///     comm.synchronize()
    /// })
    /// # .unwrap();
    /// ```
    pub fn all_reduce_paths(&self) -> &AllReducePaths {
        self.target.state.kernels.paths()
    }

    /// Adds the sum of every rank's `x` to `residual`, and replaces `x` with the RMSNorm of that:
    /// `residual / sqrt(mean(residual²) + eps) * weight`, in rows as long as `weight`. Collective.
    ///
    /// It takes f32, f16 and bf16, and computes in f32. Where
    /// [`low_latency`](CommBuilder::low_latency) applies it is one kernel, and otherwise an
    /// all-reduce and a norm kernel. Each rank needs the same row length.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let stream = comm.stream();
    /// let (mut x, mut residual) = (stream.clone_htod(&[1.0_f32, -1.0])?, stream.clone_htod(&[2.0, -2.0])?);
    /// let weight = stream.clone_htod(&[1.0, 10.0])?;
    /// comm.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, 0.0)?;
    /// comm.synchronize()?;
    /// assert_eq!(stream.clone_dtoh(&residual)?, [4.0, -4.0]);
    /// assert_eq!(stream.clone_dtoh(&x)?, [1.0, -10.0]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`](crate::Error::Length) unless `residual` is as long as `x`. It is also an
    /// error if `x` is not whole rows or has another type, or if `eps` is negative or not finite.
    #[track_caller]
    pub fn all_reduce_add_rms_norm<T>(
        &self,
        x: &mut impl BufferMut<T>,
        residual: &mut impl BufferMut<T>,
        weight: &impl Buffer<T>,
        eps: f32,
    ) -> Result<()> {
        self.run(AllReduceAddRmsNorm::new(x, residual, weight, eps))
    }
}
