use nccl_sys::{NCCL_COLLCONFIG_INITIALIZER, ncclCollConfig_t};

use super::call::{Call, Enqueue};
use super::launch_args::{LaunchArgs, launch};
use super::lower::{Lower, Operation};
use super::own_kernels::OwnParts;
use super::reduce::Reduce;
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::call;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::types::reduction::{Operator, Reduction};
use crate::workarounds::Fault;

const WITHOUT_PAT: &ncclCollConfig_t = &ncclCollConfig_t {
    algSelection: c"^PAT".as_ptr(),
    ..NCCL_COLLCONFIG_INITIALIZER
};

/// Combines the ranks' buffers element by element, and gives rank `r` part `r` of the result.
/// Collective.
#[derive(Debug)]
#[doc(alias = "ncclReduceScatter")]
#[must_use = "an operation does nothing until it is run"]
pub struct ReduceScatter<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    op: Operator,
    /// For setting up and connecting. It suits the call, and its capacity holds it.
    pub(crate) path: Option<AllReducePath>,
}

impl<'a> ReduceScatter<'a> {
    /// `src` must hold one `dst` for each rank.
    pub fn new<T>(src: impl Source<'a, T>, dst: impl Target<'a, T>, op: impl Reduction<T>) -> Self {
        Self {
            src: Some(src.into_input()),
            dst: dst.into_output(),
            op: op.into(),
            path: None,
        }
    }

    /// `buf` has one equal part for each rank. Rank `r`'s result replaces its part `r`.
    pub fn in_place<T>(buf: impl Target<'a, T>, op: impl Reduction<T>) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
            op: op.into(),
            path: None,
        }
    }
}

impl<'a> Operation<'a> for ReduceScatter<'a> {}

impl<'a> Lower<'a> for ReduceScatter<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst, op, path } = self;
        let validator = comm.validator(Kind::ReduceScatter);
        let (count, start) = match &src {
            Some(src) => {
                validator.length("src", src.len, validator.whole(&dst)?)?;
                (dst.len, 0)
            }
            None => validator
                .part("buf", &dst)
                .map(|count| (count, comm.rank * count))?,
        };
        let signature =
            validator.reducing(validator.signature(count, dst.data_type, Peers::All), op)?;
        let avoids_pat = op.scales() && comm.workarounds.has(Fault::PatDoesNotScale);
        let avoids_nvls = comm.workarounds.has(Fault::NvlsOrder);
        let sums = op.plain().filter(|_| comm.has_own_sums).and_then(|op| {
            let whole = src.as_ref().unwrap_or(&dst);
            let choose =
                |paths: &AllReducePaths| paths.reduce_scatter_path(dst.data_type, whole.len, op);
            let path = path.unwrap_or_else(|| comm.kernels.path_on([whole; 2], &choose));
            OwnParts::new(&comm.kernels, path, Some(op))
        });
        let longest = sums.as_ref().map(|sums| (sums.path, count));
        let enqueue = move |args: &LaunchArgs| {
            let (whole, data_type) = (
                (args.input(0), args.output(start), count),
                args.data_type.raw(),
            );
            // SAFETY: the output holds `count` elements from `start`, the input as many per rank.
            unsafe {
                if let Some(sums) = &sums {
                    return sums.enqueue(args, args.parts(count), args.output(start) as u64);
                }
                if avoids_nvls {
                    return Reduce::enqueue_parts(
                        args,
                        args.parts(count),
                        args.output(start) as u64,
                        op,
                    );
                }
                args.reduce(whole, op, |src, dst, count, op| {
                    if !avoids_pat {
                        return launch!(args, ncclReduceScatter(src, dst, count, data_type, op));
                    }
                    call!(args.caller, ?ncclReduceScatterConfig(src, dst, count, data_type, op, args.comm, args.stream, WITHOUT_PAT))
                })
            }
        };
        let call = validator.call(signature, src, Some(dst), enqueue)?;
        validator.with_own_parts(call.compound(op.is_compound() || avoids_nvls), longest)
    }
}
