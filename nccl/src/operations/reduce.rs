use super::call::{Call, Enqueue};
use super::launch_args::{LaunchArgs, Part, launch};
use super::lower::{Lower, Operation};
use super::own_kernels::OwnParts;
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::{Status, int};
use crate::types::buffer::{BufferMut, Operand, Source, Target};
use crate::types::error::Result;
use crate::types::reduction::{Operator, Reduction};

/// Combines the ranks' buffers element by element, and gives the root the result. Collective.
#[derive(Debug)]
#[doc(alias = "ncclReduce")]
#[must_use = "an operation does nothing until it is run"]
pub struct Reduce<'a> {
    /// The input, and in place the output too.
    own: Operand<'a>,
    dst: Option<Operand<'a>>,
    op: Operator,
    root: usize,
    in_place: bool,
}

impl<'a> Reduce<'a> {
    /// The root's `dst` must be as long as `src`. Other ranks' `dst` is ignored.
    pub fn new<T>(
        src: impl Source<'a, T>,
        dst: Option<&'a mut (dyn BufferMut<T> + '_)>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Self {
        Self {
            own: src.into_input(),
            dst: dst.map(|dst| dst.output()),
            op: op.into(),
            root,
            in_place: false,
        }
    }

    /// The result replaces the root's `buf`. The others' stay as they are.
    pub fn in_place<T>(buf: impl Target<'a, T>, op: impl Reduction<T>, root: usize) -> Self {
        Self {
            own: buf.into_output(),
            dst: None,
            op: op.into(),
            root,
            in_place: true,
        }
    }

    /// Reduces each of the input's `parts` to its rank, whose result goes to its `own` address.
    ///
    /// # Safety
    /// The parts lie in the input, and this rank may write as much as its part at `own`.
    pub(super) unsafe fn enqueue_parts(
        args: &LaunchArgs,
        parts: impl Iterator<Item = Part>,
        own: u64,
        op: Operator,
    ) -> Result<Status> {
        for (root, part) in parts {
            let src = args.input(part.start) as u64;
            let dst = if root == args.rank { own } else { src };
            // SAFETY: the caller vouches for both, and only the root writes.
            unsafe { Self::enqueue(&args.at(src, dst), part.len(), op, root) }?;
        }
        Ok(Status::Done)
    }

    /// # Safety
    /// Both of the buffers in `args` hold `count` elements, and `root` is a rank. Only it writes.
    unsafe fn enqueue(
        args: &LaunchArgs,
        count: usize,
        op: Operator,
        root: usize,
    ) -> Result<Status> {
        let (whole, data_type) = ((args.input(0), args.output(0), count), args.data_type.raw());
        // SAFETY: the caller vouches for the buffers.
        args.reduce(whole, op, |src, dst, count, op| unsafe {
            launch!(args, ncclReduce(src, dst, count, data_type, op, int(root)))
        })
    }
}

impl<'a> Operation<'a> for Reduce<'a> {}

impl<'a> Lower<'a> for Reduce<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            own,
            dst,
            op,
            root,
            in_place,
        } = self;
        let validator = comm.validator(Kind::Reduce);
        validator.rank("root", root)?;
        let (count, data_type) = (own.len, own.data_type);
        let signature = validator.reducing(
            validator.signature(count, own.data_type, Peers::Root(root)),
            op,
        )?;
        let (src, dst) = match in_place {
            true => (None, Some(own)),
            false => (Some(own), validator.on_root(root, "dst", dst, count)?),
        };
        let sums = OwnParts::uneven(&comm.kernels, data_type, op);
        let longest = sums.as_ref().map(|sums| (sums.path, count));
        // SAFETY: both buffers hold `count` elements, and the root has an output of its own.
        let enqueue = move |args: &LaunchArgs| unsafe {
            match &sums {
                Some(sums) => sums.enqueue(args, [(root, 0..count)].into_iter(), args.output),
                None => Self::enqueue(args, count, op, root),
            }
        };
        let call = validator.call(signature, src, dst, enqueue)?;
        validator.with_own_parts(call.compound(op.is_compound()), longest)
    }
}
