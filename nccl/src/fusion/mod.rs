//! One call for many buffers: by packing them, or by allocating them together.
#![allow(unsafe_code)]

mod bucket;
mod plan;
mod rounds;

use std::panic::Location;

pub use bucket::Bucket;

use crate::submission::ordering::Few;
use crate::values::buffer::{IntoOutput, Operand, Target};
use crate::values::error::Result;
use crate::values::reduction::Reduction;
use crate::values::signature::{Party, Signature};
use crate::{AllReduce, Broadcast, Comm, Group, Operation};
use rounds::Fusion;

/// Calls for many separate buffers. Small ones are packed into one by a kernel, and unpacked
/// afterwards; large ones go as they are. The result is that of a [`group`](crate::group) with one
/// call for each buffer, but for the order in which floats are added.
///
/// All ranks give buffers of the same lengths in the same order, each from a thread of its own. The
/// first call that packs loads the kernel, and allocates 16 MiB that the communicator keeps. In
/// checking mode and in a graph nothing is packed.
impl Comm {
    /// Replaces each of `bufs` with its combination over the ranks. Collective.
    ///
    /// ```no_run
    /// # fn example(comm: &nccl::Comm, gradients: &mut Vec<nccl::cudarc::driver::CudaSlice<f32>>) -> nccl::Result<()> {
    /// comm.all_reduce_fused(gradients.iter_mut(), nccl::ReduceOp::Avg)
    /// # }
    /// ```
    ///
    /// # Errors
    /// As [`run`](Self::run). If one buffer is bad, nothing is launched.
    #[track_caller]
    pub fn all_reduce_fused<'a, T>(
        &self,
        bufs: impl IntoIterator<Item = impl Target<'a, T>>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        const NAME: &str = "all_reduce_fused";
        let mut buffers = Few::new();
        gather(&mut buffers, bufs);
        let Some(signature) = self.check_fused(NAME, &buffers, Party::All)? else {
            return self.one_by_one(&mut buffers, |part| AllReduce::in_place(part, op));
        };
        let op = op.into();
        let fusion = Fusion {
            comm: self,
            signature: self.lane.shared.rules().of(NAME).reducing(signature, op)?,
            packs: true,
            unpacks: true,
            compound: op.is_compound(),
            location: Location::caller(),
        };
        // SAFETY: a fusion gives a site whose buffer holds `count` elements.
        fusion.run(
            &mut buffers,
            #[inline(always)]
            |at, count| unsafe { AllReduce::enqueue(at, count, op) },
        )
    }

    /// Replaces each of `bufs` with `root`'s. Collective.
    ///
    /// # Errors
    /// As [`all_reduce_fused`](Self::all_reduce_fused), or if `root` is no rank.
    #[track_caller]
    pub fn broadcast_fused<'a, T>(
        &self,
        bufs: impl IntoIterator<Item = impl Target<'a, T>>,
        root: usize,
    ) -> Result<()> {
        const NAME: &str = "broadcast_fused";
        self.lane.shared.rules().of(NAME).rank("root", root)?;
        let mut buffers = Few::new();
        gather(&mut buffers, bufs);
        let Some(signature) = self.check_fused(NAME, &buffers, Party::Root(root))? else {
            return self.one_by_one(&mut buffers, |part| Broadcast::in_place::<T>(part, root));
        };
        let fusion = Fusion {
            comm: self,
            signature,
            packs: self.rank() == root,
            unpacks: self.rank() != root,
            compound: false,
            location: Location::caller(),
        };
        // SAFETY: a fusion gives a site whose buffer holds `count` elements, and the root was checked.
        fusion.run(
            &mut buffers,
            #[inline(always)]
            |at, count| unsafe { Broadcast::enqueue(at, count, root) },
        )
    }

    /// The signature of one call for all the buffers, or `None` if they are to be a plain group.
    #[inline(always)]
    fn check_fused(
        &self,
        name: &'static str,
        buffers: &[Operand<'_>],
        party: Party,
    ) -> Result<Option<Signature>> {
        let (rules, mut total) = (self.lane.shared.rules().of(name), 0);
        let capturing = self.lane.admit(name)?;
        let Some(&Operand { data_type, .. }) = buffers.first() else {
            return Ok(None);
        };
        for buffer in buffers {
            rules.usable("bufs", buffer, Some(data_type))?;
            total += buffer.len as u128;
        }
        let signature = rules.signature(rules.fits(total, data_type)?, data_type, party);
        // A graph could outlive the scratch memory, and checking mode should see each length.
        Ok((!capturing && !self.lane.shared.settings.check).then_some(signature))
    }

    #[cold]
    #[track_caller]
    fn one_by_one<'a, O: Operation<'a>>(
        &self,
        buffers: &mut Few<Operand<'a>>,
        operation: impl Fn(Part<'a>) -> O,
    ) -> Result<()> {
        let mut group = Group::new();
        for buffer in buffers.drain(..) {
            group.add(self, operation(Part(buffer)))?;
        }
        group.submit()
    }
}

/// A plain loop, because `extend` is not inlined.
#[inline(always)]
fn gather<'a, T>(
    buffers: &mut Few<Operand<'a>>,
    bufs: impl IntoIterator<Item = impl Target<'a, T>>,
) {
    let bufs = bufs.into_iter();
    buffers.reserve(bufs.size_hint().0);
    for buffer in bufs {
        buffers.push(buffer.into_output());
    }
}

/// An output whose type has been checked.
struct Part<'a>(Operand<'a>);

impl<'a, T> Target<'a, T> for Part<'a> {}
impl<'a, T> IntoOutput<'a, T> for Part<'a> {
    fn into_output(self) -> Operand<'a> {
        self.0
    }
}
