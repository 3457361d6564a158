//! How an all-reduce is handed to this crate's own kernels.

use std::panic::RefUnwindSafe;

use super::call::Plan;
use super::launch_args::LaunchArgs;
use crate::ffi::cuda::DriverResult;
use crate::ffi::nccl::Status;
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::types::reduction::ReduceOp;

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

impl OwnSum {
    pub(crate) fn divisor(self, ranks: usize) -> usize {
        if self.op == ReduceOp::Avg { ranks } else { 1 }
    }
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
}
