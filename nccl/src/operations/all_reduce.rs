use std::sync::Arc;

use super::call::{Call, Enqueue};
use super::launch_args::{LaunchArgs, launch};
use super::lower::{Lower, Operation};
use super::own_kernels::OwnSum;
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::Status;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::types::paths::AllReducePath;
use crate::types::reduction::{Operator, ReduceOp, Reduction};
use crate::workarounds::Fault;

/// Combines the ranks' buffers element by element, and gives every rank the result. Collective.
#[derive(Debug)]
#[doc(alias = "ncclAllReduce")]
#[must_use = "an operation does nothing until it is run"]
pub struct AllReduce<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    op: Operator,
    /// For the tests at set-up. It suits the type and the operator, and its capacity holds the call.
    pub(crate) path: Option<AllReducePath>,
}

impl<'a> AllReduce<'a> {
    /// `dst` must be as long as `src`.
    pub fn new<T>(src: impl Source<'a, T>, dst: impl Target<'a, T>, op: impl Reduction<T>) -> Self {
        Self {
            src: Some(src.into_input()),
            dst: dst.into_output(),
            op: op.into(),
            path: None,
        }
    }

    /// The result replaces `buf`.
    pub fn in_place<T>(buf: impl Target<'a, T>, op: impl Reduction<T>) -> Self {
        Self::of_operand(buf.into_output(), op)
    }

    #[inline]
    pub(crate) fn of_operand(buf: Operand<'a>, op: impl Into<Operator>) -> Self {
        Self {
            src: None,
            dst: buf,
            op: op.into(),
            path: None,
        }
    }

    /// # Safety
    /// Both of the buffers in `args` hold `count` elements.
    #[inline]
    pub(crate) unsafe fn enqueue(args: &LaunchArgs, count: usize, op: Operator) -> Result<Status> {
        let (whole, data_type) = ((args.input(0), args.output(0), count), args.data_type.raw());
        // SAFETY: the caller vouches for the buffers.
        args.reduce(whole, op, |src, dst, count, op| unsafe {
            launch!(args, ncclAllReduce(src, dst, count, data_type, op))
        })
    }

    /// The operator to give NCCL for `op`.
    #[inline]
    pub(crate) fn operator(comm: &CommInfo, op: Operator, data_type: DataType) -> Operator {
        match op {
            Operator::Plain(ReduceOp::Avg) if comm.workarounds.has(Fault::NoAverageInWindows) => {
                Operator::average(data_type, comm.size).unwrap_or(op)
            }
            _ => op,
        }
    }
}

impl<'a> Operation<'a> for AllReduce<'a> {}

impl<'a> Lower<'a> for AllReduce<'a> {
    #[inline(always)]
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst, op, path } = self;
        let validator = comm.validator(Kind::AllReduce);
        let count = src.as_ref().unwrap_or(&dst).len;
        validator.length("dst", dst.len, count)?;
        let signature =
            validator.reducing(validator.signature(count, dst.data_type, Peers::All), op)?;
        let own_sum = match op {
            Operator::Plain(op) if comm.has_own_sums => Some(OwnSum {
                path: path.unwrap_or_else(|| {
                    let buffers = [src.as_ref().unwrap_or(&dst), &dst];
                    (comm.kernels).path_on(buffers, &|paths| paths.path(dst.data_type, count, op))
                }),
                bytes: count.wrapping_mul(dst.data_type.size()),
                op,
                norm: None,
            }),
            _ => None,
        }
        .filter(|sum| sum.path != AllReducePath::Nccl);
        let op = own_sum.map_or_else(|| Self::operator(comm, op, dst.data_type), |_| op);
        let own = own_sum.map(|sum| (Arc::clone(&comm.kernels), sum));
        // SAFETY: both buffers hold `count` elements, and a sum of our own is prepared below.
        let enqueue = move |args: &LaunchArgs| unsafe {
            match &own {
                None => Self::enqueue(args, count, op),
                Some((kernels, sum)) => kernels.enqueue(*sum, args),
            }
        };
        let mut call = validator.call(signature, src, Some(dst), enqueue)?;
        call.plan.is_compound = op.is_compound();
        if let Some(sum) = own_sum {
            let prepared = comm.kernels.prepare(sum, call.plan);
            call.plan = prepared.map_err(|error| validator.origin().cuda(error))?;
        }
        Ok(call)
    }
}
