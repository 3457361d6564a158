use super::call::{Call, Enqueue, Staging};
use super::launch_args::{LaunchArgs, Part, launch};
use super::lower::{Lower, Operation};
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::{Status, int};
use crate::types::buffer::{Buffer, Operand, Target};
use crate::types::error::Result;

/// Copies the root's buffer to every rank. Collective.
#[derive(Debug)]
#[doc(alias("ncclBroadcast", "ncclBcast"))]
#[must_use = "an operation does nothing until it is run"]
pub struct Broadcast<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    root: usize,
    in_place: bool,
}

impl<'a> Broadcast<'a> {
    /// The root's `src` must be as long as `dst`. Other ranks' `src` is ignored.
    pub fn new<T>(
        src: Option<&'a (dyn Buffer<T> + '_)>,
        dst: impl Target<'a, T>,
        root: usize,
    ) -> Self {
        Self {
            src: src.map(|src| src.input()),
            dst: dst.into_output(),
            root,
            in_place: false,
        }
    }

    /// The root's `buf` replaces the others'.
    pub fn in_place<T>(buf: impl Target<'a, T>, root: usize) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
            root,
            in_place: true,
        }
    }

    /// Broadcasts each of the output's `parts` from its rank, which has it at its `own` address.
    ///
    /// # Safety
    /// The parts lie in the output, and this rank may read as much as its part at `own`.
    pub(super) unsafe fn enqueue_parts(
        args: &LaunchArgs,
        parts: impl Iterator<Item = Part>,
        own: u64,
    ) -> Result<Status> {
        for (root, part) in parts {
            let dst = args.output(part.start) as u64;
            let src = if root == args.rank { own } else { dst };
            // SAFETY: the caller vouches for both.
            unsafe { Self::enqueue(&args.at(src, dst), part.len(), root) }?;
        }
        Ok(Status::Done)
    }

    /// # Safety
    /// Both of the buffers in `args` hold `count` elements, and `root` is a rank.
    pub(crate) unsafe fn enqueue(args: &LaunchArgs, count: usize, root: usize) -> Result<Status> {
        let (src, dst, data_type) = (
            args.input(0),
            args.output(0),
            args.data_type.raw_for_moving(),
        );
        // SAFETY: the caller vouches for the buffers.
        unsafe { launch!(args, ncclBroadcast(src, dst, count, data_type, int(root))) }
    }
}

impl<'a> Operation<'a> for Broadcast<'a> {}

impl<'a> Lower<'a> for Broadcast<'a> {
    #[inline(always)]
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            src,
            dst,
            root,
            in_place,
        } = self;
        let validator = comm.validator(Kind::Broadcast);
        validator.rank("root", root)?;
        let count = dst.len;
        let src = if in_place {
            None
        } else {
            validator.on_root(root, "src", src, count)?
        };
        let signature = validator.signature(count, dst.data_type, Peers::Root(root));
        let staging = if src.is_some() {
            Staging::Broadcast(0)
        } else {
            Staging::None
        };
        // SAFETY: both buffers hold `count` elements, and the root was checked.
        let enqueue = move |args: &LaunchArgs| unsafe { Self::enqueue(args, count, root) };
        Ok((validator.call(signature, src, Some(dst), enqueue)?).staged(staging))
    }
}
