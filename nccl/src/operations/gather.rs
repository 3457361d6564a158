use super::call::{Call, Enqueue, Staging};
use super::launch_args::{LaunchArgs, launch, part_of};
use super::lower::{Lower, Operation};
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::int;
use crate::types::buffer::{BufferMut, Operand, Source, Target};
use crate::types::error::Result;
use crate::workarounds::Fault;

/// Gives the root all the ranks' buffers, one after another in rank order. Collective.
///
/// Before NCCL 2.28 it runs as grouped sends and receives.
#[derive(Debug)]
#[doc(alias = "ncclGather")]
#[must_use = "an operation does nothing until it is run"]
pub struct Gather<'a> {
    /// The input, and in place the output too.
    own: Operand<'a>,
    dst: Option<Operand<'a>>,
    root: usize,
    in_place: bool,
}

impl<'a> Gather<'a> {
    /// The root's `dst` must hold one `src` for each rank. Other ranks' `dst` is ignored.
    pub fn new<T>(
        src: impl Source<'a, T>,
        dst: Option<&'a mut (dyn BufferMut<T> + '_)>,
        root: usize,
    ) -> Self {
        Self {
            own: src.into_input(),
            dst: dst.map(|dst| dst.output()),
            root,
            in_place: false,
        }
    }

    /// `buf` has one equal part for each rank. Rank `r` gives part `r`, and the root gets them all.
    pub fn in_place<T>(buf: impl Target<'a, T>, root: usize) -> Self {
        Self {
            own: buf.into_output(),
            dst: None,
            root,
            in_place: true,
        }
    }
}

impl<'a> Operation<'a> for Gather<'a> {}

impl<'a> Lower<'a> for Gather<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            own,
            dst,
            root,
            in_place,
        } = self;
        let validator = comm.validator(Kind::Gather);
        validator.rank("root", root)?;
        let data_type = own.data_type;
        let (count, src, dst) = if in_place {
            (validator.part("buf", &own)?, None, Some(own))
        } else {
            let dst = validator.on_root(root, "dst", dst, validator.whole(&own)?)?;
            (own.len, Some(own), dst)
        };
        let given = part_of(if in_place { comm.rank } else { 0 }, count);
        let native = comm.library.api().ncclGather.is_some()
            && (in_place || !comm.workarounds.has(Fault::CopyEngineParts));
        let staging = if in_place {
            Staging::None
        } else {
            Staging::Parts
        };
        let enqueue = move |args: &LaunchArgs| {
            let (src, dst) = (args.input(given.start), args.output(0));
            let is_there = |rank| rank == root && src == args.output(root * count);
            let sent = (!is_there(args.rank)).then(|| (root, given.clone()));
            let received =
                (args.parts(count)).filter(|&(peer, _)| args.rank == root && !is_there(peer));
            // SAFETY: `given` lies in the input, and the root's output has a part per rank.
            unsafe {
                match native {
                    true => {
                        launch!(args, ?ncclGather(src, dst, count, data_type.raw_for_moving(), int(root)))
                    }
                    false => args.exchange(sent, received),
                }
            }
        };
        let signature = validator.signature(count, data_type, Peers::Root(root));
        Ok(validator
            .call(signature, src, dst, enqueue)?
            .compound(!native)
            .staged(staging))
    }
}
