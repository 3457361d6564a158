//! How a reduction is handed to this crate's own kernels.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::call::Plan;
use super::launch_args::{LaunchArgs, Part};
use crate::ffi::cuda::DriverResult;
use crate::ffi::nccl::Status;
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::types::reduction::{Operator, ReduceOp};

#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub row_len: u32,
    pub eps: f32,
}

/// An all-reduce in which this crate adds, takes a norm, or both. Its call's buffers are the input
/// unless that is the output, then the output. With a norm they are `x`, the residual and the weight.
#[derive(Clone, Copy)]
pub(crate) struct OwnSum {
    /// A peer kernel's capacity holds the call.
    pub path: AllReducePath,
    pub bytes: usize,
    /// `Sum` or `Avg`.
    pub op: ReduceOp,
    pub norm: Option<Norm>,
}

/// What a sum is divided by.
pub(crate) fn divisor(op: ReduceOp, ranks: usize) -> usize {
    if op == ReduceOp::Avg { ranks } else { 1 }
}

/// A communicator's own kernels.
pub(crate) trait OwnKernels: Send + Sync + RefUnwindSafe {
    fn paths(&self) -> &AllReducePaths;

    /// Loads what `sum` needs, and adds its needs of the launch to `plan`.
    fn prepare(&self, sum: OwnSum, plan: Plan) -> DriverResult<Plan>;

    /// # Safety
    /// The call was [prepared](Self::prepare). The input and output in `args` hold the sum's bytes,
    /// and so does the residual, in whole rows of the weight's length.
    unsafe fn enqueue(&self, sum: OwnSum, args: &LaunchArgs) -> Result<Status>;

    /// As [`prepare`](Self::prepare), for a [`PartSums`] whose longest part has so many `bytes`.
    fn prepare_parts(&self, bytes: usize, plan: Plan) -> DriverResult<Plan>;

    /// # Safety
    /// As [`PartSums::enqueue`].
    unsafe fn enqueue_parts(
        &self,
        op: ReduceOp,
        parts: &[Part],
        own: u64,
        args: &LaunchArgs,
    ) -> Result<Status>;
}

/// A reproducible reduce or reduce-scatter: each part of the input is added up on one rank.
pub(super) struct PartSums(Arc<dyn OwnKernels>, ReduceOp);

impl PartSums {
    /// `None` if NCCL is to reduce.
    #[inline]
    pub(super) fn new(
        kernels: &Arc<dyn OwnKernels>,
        data_type: DataType,
        op: Operator,
    ) -> Option<Self> {
        let (Operator::Plain(op), paths) = (op, kernels.paths()) else {
            return None;
        };
        (paths.is_reproducible && paths.covers(data_type, op))
            .then(|| Self(Arc::clone(kernels), op))
    }

    /// # Safety
    /// The call was [prepared](OwnKernels::prepare_parts). The parts lie in the input, with at most one for
    /// each rank, and this rank may write as much as its part at `own`.
    pub(super) unsafe fn enqueue(
        &self,
        args: &LaunchArgs,
        parts: impl Iterator<Item = Part>,
        own: u64,
    ) -> Result<Status> {
        // SAFETY: the contract is the same.
        unsafe { (self.0).enqueue_parts(self.1, &Vec::from_iter(parts), own, args) }
    }
}
