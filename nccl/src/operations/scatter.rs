use super::call::{Call, Enqueue, Staging};
use super::launch_args::{LaunchArgs, launch, part_of};
use super::lower::{Lower, Operation};
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::int;
use crate::types::buffer::{Buffer, Operand, Target};
use crate::types::error::Result;
use crate::workarounds::Fault;

/// Gives rank `r` part `r` of the root's buffer. Collective.
///
/// Before NCCL 2.28 it runs as grouped sends and receives.
#[derive(Debug)]
#[doc(alias = "ncclScatter")]
#[must_use = "an operation does nothing until it is run"]
pub struct Scatter<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    root: usize,
    in_place: bool,
}

impl<'a> Scatter<'a> {
    /// The root's `src` must hold one `dst` for each rank. Other ranks' `src` is ignored.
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

    /// `buf` has one equal part for each rank. The root's part `r` replaces rank `r`'s part `r`.
    pub fn in_place<T>(buf: impl Target<'a, T>, root: usize) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
            root,
            in_place: true,
        }
    }
}

impl<'a> Operation<'a> for Scatter<'a> {}

impl<'a> Lower<'a> for Scatter<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            src,
            dst,
            root,
            in_place,
        } = self;
        let validator = comm.validator(Kind::Scatter);
        validator.rank("root", root)?;
        let (count, src) = match in_place {
            true => (validator.part("buf", &dst)?, None),
            false => (
                dst.len,
                validator.on_root(root, "src", src, validator.whole(&dst)?)?,
            ),
        };
        let taken = part_of(if in_place { comm.rank } else { 0 }, count);
        let (goes_wrong, staging) = match in_place {
            true => (
                root != 0 && comm.workarounds.has(Fault::CopyEngineParts),
                Staging::None,
            ),
            false => (
                comm.workarounds.has(Fault::CopyEngineScatter),
                Staging::Parts,
            ),
        };
        let native = comm.library.api().ncclScatter.is_some() && !goes_wrong;
        let enqueue = move |args: &LaunchArgs| {
            let (src, dst) = (args.input(0), args.output(taken.start));
            let is_there = |rank| rank == root && args.input(root * count) == dst;
            let sent =
                (args.parts(count)).filter(|&(peer, _)| args.rank == root && !is_there(peer));
            let received = (!is_there(args.rank)).then(|| (root, taken.clone()));
            // SAFETY: `taken` lies in the output, and the root's input has a part per rank.
            unsafe {
                match native {
                    true => {
                        launch!(args, ?ncclScatter(src, dst, count, args.data_type.raw_for_moving(), int(root)))
                    }
                    false => args.exchange(sent, received),
                }
            }
        };
        let signature = validator.signature(count, dst.data_type, Peers::Root(root));
        Ok(validator
            .call(signature, src, Some(dst), enqueue)?
            .compound(!native)
            .staged(staging))
    }
}
