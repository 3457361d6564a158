//! One call for many buffers: by packing them, or by allocating them together.
#![allow(unsafe_code)]

mod bucket;
mod plan;

use std::panic::Location;

pub use bucket::Bucket;

use crate::ffi::packer::{Direction, Packer};
use crate::submission::lock;
use crate::submission::ordering::holding;
use crate::values::buffer::{IntoOutput, Memory, Operand, Target};
use crate::values::error::Result;
use crate::values::reduction::Reduction;
use crate::{AllReduce, Broadcast, Comm, Group, Operation};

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
        let fusion = Fusion {
            comm: self,
            name: "all_reduce_fused",
            packs: true,
            unpacks: true,
            location: Location::caller(),
        };
        fusion.run(bufs, |part| AllReduce::in_place(part, op))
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
        let fusion = Fusion {
            comm: self,
            name: "broadcast_fused",
            packs: self.rank() == root,
            unpacks: self.rank() != root,
            location: Location::caller(),
        };
        self.lane
            .shared
            .rules()
            .of(fusion.name)
            .rank("root", root)?;
        fusion.run(bufs, |part| Broadcast::in_place::<T>(part, root))
    }
}

struct Fusion<'c> {
    comm: &'c Comm,
    name: &'static str,
    packs: bool,
    unpacks: bool,
    location: &'static Location<'static>,
}

/// A buffer that goes direct, or the scratch memory.
struct Part<'a>(Operand<'a>);

impl<'a, T> Target<'a, T> for Part<'a> {}
impl<'a, T> IntoOutput<'a, T> for Part<'a> {
    fn into_output(self) -> Operand<'a> {
        self.0
    }
}

impl Fusion<'_> {
    fn run<'a, T, O: Operation<'a>>(
        &self,
        bufs: impl IntoIterator<Item = impl Target<'a, T>>,
        operation: impl Fn(Part<'a>) -> O,
    ) -> Result<()> {
        let (comm, lane) = (self.comm, &self.comm.lane);
        let rules = lane.shared.rules().of(self.name);
        // The iterator is the user's code, so it ends before the context is bound.
        let mut small: Vec<_> = bufs.into_iter().map(IntoOutput::into_output).collect();
        let data_type = small.first().map(|first| first.data_type);
        small
            .iter()
            .try_for_each(|buffer| rules.usable("bufs", buffer, data_type))?;
        // A graph could outlive the scratch memory, and checking mode should see each length.
        let may_pack = !lane.admit(self.name)? && !lane.shared.settings.check;

        let is_direct = |buffer: &mut Operand<'_>| {
            !(may_pack && buffer.len > 0 && plan::is_small(buffer.bytes()))
        };
        let mut direct: Vec<_> = small.extract_if(.., is_direct).collect();
        let sizes: Vec<_> = small.iter().map(Operand::bytes).collect();
        let rounds = plan::rounds(&sizes);
        direct.extend(small.drain(rounds.last().map_or(0, |round| round.buffers.end)..));
        let mut group = Group::new();
        for buffer in direct {
            group.add_at(comm, operation(Part(buffer)), self.location)?;
        }
        let Some(data_type) = data_type.filter(|_| !rounds.is_empty()) else {
            return group.submit();
        };

        let (stream, failed) = (lane.visible(), |error| rules.origin().cuda(error));
        let mut packer = lock(&comm.owner.packer);
        let packer = match &mut *packer {
            Some(packer) => packer,
            empty => empty.insert(Packer::new(&lane.shared.context, stream).map_err(failed)?),
        };
        holding(lane, self.name, &mut small, |addresses| {
            packer.acquire(stream).map_err(failed)?;
            let launched = rounds.iter().try_for_each(|round| {
                let (addresses, sizes) = (
                    &addresses[round.buffers.clone()],
                    &sizes[round.buffers.clone()],
                );
                let copy = |direction| {
                    // SAFETY: the buffers are held, the scratch memory is acquired, and a round fits it.
                    unsafe { packer.copy(direction, addresses, sizes, stream) }.map_err(failed)
                };
                let packed = Part(Operand {
                    memory: Memory::Raw(packer.scratch()),
                    len: round.bytes / data_type.size(),
                    data_type,
                });
                // The first round takes the direct buffers along.
                let mut group = std::mem::replace(&mut group, Group::new());
                group.add_at(comm, operation(packed), self.location)?;
                if self.packs {
                    copy(Direction::Pack)?;
                }
                group.submit()?;
                if self.unpacks {
                    // The peers have the result, so this rank cannot just try again.
                    copy(Direction::Unpack).map_err(|error| lane.shared.kill(error))?;
                }
                Ok(())
            });
            let released = packer
                .release(stream)
                .and_then(|()| lane.extend_last_call());
            launched.and(released.map_err(failed))
        })
    }
}
