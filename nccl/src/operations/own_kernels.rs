//! How a call is handed to this crate's own kernels.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use smallvec::SmallVec;

use super::call::Plan;
use super::launch_args::{LaunchArgs, Part};
use crate::ffi::cuda::{DriverResult, Span};
use crate::ffi::mapping::Mapping;
use crate::ffi::nccl::Status;
use crate::types::buffer::Operand;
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

    /// The path that `choose` gives for the kind of memory of `buffers`, which all ranks have alike.
    fn path_on(
        &self,
        buffers: [&Operand<'_>; 2],
        choose: &dyn Fn(&AllReducePaths) -> AllReducePath,
    ) -> AllReducePath;

    /// Whether they are to be told of windows.
    fn uses_windows(&self) -> bool;

    /// `mapping` has every rank's part of the window. Either all ranks have one, or none.
    fn add_window(&self, own: Span, mapping: Option<Mapping>);

    /// # Safety
    /// The calls on the window have finished, and there will be no others. The context is current.
    unsafe fn remove_window(&self, start: u64);

    /// Loads what `sum` needs, and adds its needs of the launch to `plan`.
    fn prepare(&self, sum: OwnSum, plan: Plan) -> DriverResult<Plan>;

    /// # Safety
    /// The call was [prepared](Self::prepare). The input and output in `args` hold the sum's bytes,
    /// and so does the residual, in whole rows of the weight's length.
    unsafe fn enqueue(&self, sum: OwnSum, args: &LaunchArgs) -> Result<Status>;

    /// As [`prepare`](Self::prepare), for a call with so many `bytes` in its longest part and in its input.
    fn prepare_parts(
        &self,
        path: AllReducePath,
        bytes: (usize, usize),
        plan: Plan,
    ) -> DriverResult<Plan>;

    /// # Safety
    /// As [`OwnParts::enqueue`].
    unsafe fn enqueue_parts(
        &self,
        call: (AllReducePath, Option<ReduceOp>),
        parts: &[Part],
        own: u64,
        args: &LaunchArgs,
    ) -> Result<Status>;
}

/// A call in which each part of the input is added up on one rank, or with no operator an all-gather.
pub(super) struct OwnParts {
    kernels: Arc<dyn OwnKernels>,
    /// It is one-shot or direct only if the parts are equal, and a peer kernel's capacity holds them.
    pub path: AllReducePath,
    op: Option<ReduceOp>,
}

impl OwnParts {
    /// `None` if the path is NCCL's.
    pub(super) fn new(
        kernels: &Arc<dyn OwnKernels>,
        path: AllReducePath,
        op: Option<ReduceOp>,
    ) -> Option<Self> {
        (path != AllReducePath::Nccl).then(|| Self {
            kernels: Arc::clone(kernels),
            path,
            op,
        })
    }

    /// For parts that may differ in length, which only reproducible sums take from NCCL.
    #[inline]
    pub(super) fn uneven(
        kernels: &Arc<dyn OwnKernels>,
        data_type: DataType,
        op: Operator,
    ) -> Option<Self> {
        let paths = kernels.paths();
        let op = op
            .plain()
            .filter(|&op| paths.is_reproducible && paths.covers(data_type, op))?;
        Self::new(
            kernels,
            paths.reduce_scatter_path(data_type, usize::MAX, op),
            Some(op),
        )
    }

    /// # Safety
    /// The call was [prepared](OwnKernels::prepare_parts), and has at most one part for each rank. Those
    /// of a sum make up the input, and this rank may write as much as its part at `own`. Those of an
    /// all-gather lie in the output, and this rank may read so much there.
    pub(super) unsafe fn enqueue(
        &self,
        args: &LaunchArgs,
        parts: impl Iterator<Item = Part>,
        own: u64,
    ) -> Result<Status> {
        let parts = SmallVec::<[Part; 8]>::from_iter(parts);
        // SAFETY: the contract is the same.
        unsafe { (self.kernels).enqueue_parts((self.path, self.op), &parts, own, args) }
    }
}
