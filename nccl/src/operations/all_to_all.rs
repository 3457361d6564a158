use super::call::{Call, Enqueue, Staging};
use super::launch_args::{LaunchArgs, launch};
use super::lower::{Lower, Operation};
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::error::Result;

/// Sends part `j` of rank `i`'s buffer to part `i` of rank `j`'s. Collective.
///
/// Before NCCL 2.28 it runs as grouped sends and receives.
#[derive(Debug)]
#[doc(alias = "ncclAlltoAll")]
#[must_use = "an operation does nothing until it is run"]
pub struct AllToAll<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
}

impl<'a> AllToAll<'a> {
    /// `src` has one equal part for each rank, and `dst` must be as long.
    pub fn new<T>(src: impl Source<'a, T>, dst: impl Target<'a, T>) -> Self {
        Self {
            src: Some(src.into_input()),
            dst: dst.into_output(),
        }
    }

    /// The parts received replace those sent. NCCL cannot do this in place, so it costs a
    /// temporary copy of `buf`.
    pub fn in_place<T>(buf: impl Target<'a, T>) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
        }
    }
}

impl<'a> Operation<'a> for AllToAll<'a> {}

impl<'a> Lower<'a> for AllToAll<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst } = self;
        let validator = comm.validator(Kind::AllToAll);
        let count = match &src {
            Some(src) => validator
                .length("dst", dst.len, src.len)
                .and_then(|()| validator.part("src", src))?,
            None => validator.part("buf", &dst)?,
        };
        let (native, dst_type) = (comm.library.api().ncclAlltoAll.is_some(), dst.data_type);
        let enqueue = move |args: &LaunchArgs| {
            let (src, dst, data_type) = (args.input(0), args.output(0), dst_type.raw_for_moving());
            // SAFETY: the buffers are distinct, and each has a part per rank.
            unsafe {
                match native {
                    true => launch!(args, ?ncclAlltoAll(src, dst, count, data_type)),
                    false => args.exchange(args.parts(count), args.parts(count)),
                }
            }
        };
        let signature = validator.signature(count, dst.data_type, Peers::All);
        let staging = match src.is_none() && count > 0 {
            true => Staging::AllToAllInPlace,
            false => Staging::AllToAll { has_gaps: false },
        };
        let call = validator.call(signature, src, Some(dst), enqueue)?;
        Ok(call.compound(!native).staged(staging))
    }
}
