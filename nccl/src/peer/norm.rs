//! The all-reduce that is fused with a residual and an RMSNorm.

use std::sync::Arc;

use super::local::LONGEST_ROW;
use crate::operations::call::{Call, Enqueue};
use crate::operations::launch_args::LaunchArgs;
use crate::operations::lower::{Lower, Operation};
use crate::operations::own_kernels::{Norm, OwnSum};
use crate::operations::signature::{Kind, Peers, Signature};
use crate::operations::validator::CommInfo;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::types::reduction::ReduceOp;

/// Adds the sum of the ranks' `x` to `residual`, and writes that one's RMSNorm to `x`. Collective.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct AllReduceAddRmsNorm<'a> {
    x: Operand<'a>,
    residual: Operand<'a>,
    weight: Operand<'a>,
    eps: f32,
    /// For the tests at set-up. Its capacity holds the call.
    pub(crate) path: Option<AllReducePath>,
}

impl<'a> AllReduceAddRmsNorm<'a> {
    /// `residual` must be as long as `x`, which is whole rows as long as `weight`.
    pub fn new<T>(
        x: impl Target<'a, T>,
        residual: impl Target<'a, T>,
        weight: impl Source<'a, T>,
        eps: f32,
    ) -> Self {
        Self {
            x: x.into_output(),
            residual: residual.into_output(),
            weight: weight.into_input(),
            eps,
            path: None,
        }
    }

    fn problem(&self) -> Option<String> {
        let (len, row_len, eps, data_type) =
            (self.x.len, self.weight.len, self.eps, self.x.data_type);
        Some(if data_type.kernel_index().is_none() {
            format!("`x` holds {data_type}, but a norm takes f32, f16 or bf16")
        } else if !(1..=LONGEST_ROW).contains(&row_len) {
            format!("`weight` holds {row_len} elements, but a row has 1 to {LONGEST_ROW}")
        } else if !len.is_multiple_of(row_len) {
            format!(
                "`x` holds {len} elements, which is not whole rows as long as `weight`, {row_len}"
            )
        } else if !(eps.is_finite() && eps >= 0.0) {
            format!("`eps` is {eps}, but must be finite and not negative, such as 1e-5")
        } else {
            return None;
        })
    }
}

impl<'a> Operation<'a> for AllReduceAddRmsNorm<'a> {}

impl<'a> Lower<'a> for AllReduceAddRmsNorm<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let validator = comm.validator(Kind::AllReduceAddRmsNorm);
        if let Some(problem) = self.problem() {
            return Err(validator.origin().invalid(problem));
        }
        let (count, data_type, row_len) = (self.x.len, self.x.data_type, self.weight.len);
        validator.length("residual", self.residual.len, count)?;
        let operands = [self.x, self.residual, self.weight];
        for (name, operand) in ["x", "residual", "weight"].into_iter().zip(&operands) {
            validator.buffer(name, operand, Some(data_type))?;
        }
        let path = || {
            let choose =
                |paths: &AllReducePaths| paths.path_with_norm(data_type, count / row_len, row_len);
            comm.kernels.path_on([&operands[0]; 2], &choose)
        };
        let (row_len, eps) = (row_len as u32, self.eps);
        let sum = OwnSum {
            path: self.path.unwrap_or_else(path),
            bytes: operands[0].bytes(),
            op: ReduceOp::Sum,
            norm: Some(Norm { row_len, eps }),
        };
        let signature = Signature {
            row_len,
            ..validator.signature(count, data_type, Peers::All)
        };
        let kernels = Arc::clone(&comm.kernels);
        // SAFETY: the lengths have been checked, and the call is prepared below.
        let enqueue = move |args: &LaunchArgs| unsafe {
            kernels.enqueue(sum, &args.at(args.input, args.input))
        };
        let mut call = validator.call(signature, None, None, enqueue)?;
        call.operands.extend(operands);
        let prepared = comm.kernels.prepare(sum, call.plan);
        call.plan = prepared.map_err(|error| validator.origin().cuda(error))?;
        Ok(call)
    }
}
