use super::broadcast::Broadcast;
use super::call::{Call, Enqueue, Staging};
use super::launch_args::{LaunchArgs, launch};
use super::lower::{Lower, Operation};
use super::own_kernels::OwnParts;
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::ffi::nccl::Status;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::workarounds::Fault;

/// Gives every rank all the ranks' buffers, one after another in rank order. Collective.
#[derive(Debug)]
#[doc(alias = "ncclAllGather")]
#[must_use = "an operation does nothing until it is run"]
pub struct AllGather<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    /// For setting up and connecting. It suits the call, and its capacity holds it.
    pub(crate) path: Option<AllReducePath>,
}

impl<'a> AllGather<'a> {
    /// `dst` must hold one `src` for each rank.
    pub fn new<T>(src: impl Source<'a, T>, dst: impl Target<'a, T>) -> Self {
        Self {
            src: Some(src.into_input()),
            dst: dst.into_output(),
            path: None,
        }
    }

    /// `buf` has one equal part for each rank. Rank `r` gives part `r` and gets the others.
    pub fn in_place<T>(buf: impl Target<'a, T>) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
            path: None,
        }
    }

    /// # Safety
    /// The input in `args` holds `count` elements from `start`, and the output as many for each rank.
    /// With [`Fault::NvlsOrder`] a group is open.
    pub(crate) unsafe fn enqueue(args: &LaunchArgs, start: usize, count: usize) -> Result<Status> {
        let (src, dst, data_type) = (
            args.input(start),
            args.output(0),
            args.data_type.raw_for_moving(),
        );
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            if args.workarounds.has(Fault::NvlsOrder) {
                return Broadcast::enqueue_parts(args, args.parts(count), src as u64);
            }
            launch!(args, ncclAllGather(src, dst, count, data_type))
        }
    }
}

impl<'a> Operation<'a> for AllGather<'a> {}

impl<'a> Lower<'a> for AllGather<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst, path } = self;
        let validator = comm.validator(Kind::AllGather);
        if let Some(src) = &src {
            validator.length("dst", dst.len, validator.whole(src)?)?;
        }
        let count = validator.part("buf", &dst)?;
        let start = if src.is_some() { 0 } else { comm.rank * count };
        let signature = validator.signature(count, dst.data_type, Peers::All);
        let avoids_nvls = comm.workarounds.has(Fault::NvlsOrder);
        let staging = match avoids_nvls {
            true => Staging::Broadcast((comm.rank * count).wrapping_mul(dst.data_type.size())),
            false => Staging::None,
        };
        let choose = |paths: &AllReducePaths| paths.all_gather_path(dst.data_type, dst.len);
        let path = path.or_else(|| {
            comm.has_own_sums
                .then(|| comm.kernels.path_on([&dst; 2], &choose))
        });
        let own = path.and_then(|path| OwnParts::new(&comm.kernels, path, None));
        let longest = own.as_ref().map(|own| (own.path, count));
        // SAFETY: the input holds `count` elements from `start`, the output as many per rank.
        let enqueue = move |args: &LaunchArgs| unsafe {
            match &own {
                None => Self::enqueue(args, start, count),
                Some(own) => own.enqueue(args, args.parts(count), args.input(start) as u64),
            }
        };
        let call = validator.call(signature, src, Some(dst), enqueue)?;
        validator.with_own_parts(call.compound(avoids_nvls).staged(staging), longest)
    }
}
