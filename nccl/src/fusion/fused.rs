//! Fused calls.

use std::panic::Location;

use super::collective::Collective;
use super::{plan, rounds};
use crate::comm::{Comm, group};
use crate::enqueue::check::check_target;
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::operations::AllReduce;
use crate::operations::signature::{Kind, Signature};
use crate::types::buffer::{IntoOutput, Operand, OperandList, Target};
use crate::types::digest::of_lengths;
use crate::types::error::Result;
use crate::types::reduction::{Operator, Reduction};

/// Calls for many separate buffers. Small ones are packed into one by a kernel, and unpacked
/// afterwards; large ones go as they are. The result is that of a [`group`](crate::group) with one
/// call for each buffer, but for the order in which floats are added.
///
/// All ranks give buffers of the same lengths in the same order, each from a thread of its own. The
/// first call that packs loads the kernel, and allocates 16 MiB that the communicator keeps. In
/// checking mode, in a graph and in reproducible sums nothing is packed.
impl Comm {
    /// Replaces each of `bufs` with its combination over the ranks. Collective.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let own = [1.0, 3.0][comm.rank()];
    /// let mut gradients = [comm.stream().clone_htod(&[own; 784])?, comm.stream().clone_htod(&[own; 2])?];
    /// comm.all_reduce_fused(&mut gradients, ReduceOp::Avg)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&gradients[1])?, [2.0, 2.0]);
    /// # comm.synchronize() }).unwrap();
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
        self.fuse(outputs(bufs), Collective::AllReduce(op.into()))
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
        (self.target.state.validator(Kind::BroadcastFused)).rank("root", root)?;
        self.fuse(outputs(bufs), Collective::Broadcast(root))
    }

    #[track_caller]
    fn fuse(&self, mut operands: OperandList<'_>, mut collective: Collective) -> Result<()> {
        let (target, location) = (&self.target, Location::caller());
        let (kind, kind_of_one) = collective.kinds();
        let validator = target.state.validator(kind);
        let is_capturing = check_target(target, kind.name())?;
        let Some(&Operand { data_type, .. }) = operands.first() else {
            return Ok(());
        };
        let (mut total, mut small) = (0, 0);
        for operand in &*operands {
            validator.buffer("bufs", operand, Some(data_type))?;
            total += operand.len as u128;
            small += usize::from(plan::is_small(operand.bytes()));
        }
        let total = validator.fits(total, data_type)?;
        // A graph could outlive the scratch memory. NCCL gets other calls then, so the ranks must agree.
        let packs = small >= plan::FEWEST_PACKED && !is_capturing;
        let lengths = operands.iter().map(|operand| operand.len);
        let signature = Signature {
            lengths: of_lengths(lengths.chain(packs.then_some(usize::MAX))),
            ..collective.signature(validator, total, data_type)?
        };

        if let Collective::AllReduce(Operator::Plain(op)) = collective
            && target.state.is_reproducible
            && target.state.kernels.paths().covers(data_type, op)
        {
            // Our kernels add one buffer at a time.
            return group(|group| {
                (operands.into_iter()).try_for_each(|buf| {
                    group.add_at(self, AllReduce::of_operand(buf, op), location)
                })
            });
        }
        if let Collective::AllReduce(op) = &mut collective {
            *op = AllReduce::operator(&target.state, *op, data_type);
        }
        let operands = &mut *operands;
        if target.state.params.settings.check {
            // A call for each buffer, so that the ranks compare every length.
            let signatures = Vec::from_iter(operands.iter().map(|operand| Signature {
                kind: kind_of_one,
                count: Some(operand.len),
                lengths: 0,
                ..signature
            }));
            let entry = |(operand, signature)| Entry {
                plan: collective.plan(1),
                ..Entry::new(target, signature, operand, &collective, location)
            };
            return enqueue(&mut Vec::from_iter(
                operands.chunks_mut(1).zip(&signatures).map(entry),
            ));
        }
        if packs {
            return rounds::run(self, collective, &signature, operands, location);
        }
        enqueue(&mut [Entry {
            plan: collective.plan(operands.len()),
            ..Entry::new(target, &signature, operands, &collective, location)
        }])
    }
}

fn outputs<'a, T>(bufs: impl IntoIterator<Item = impl Target<'a, T>>) -> OperandList<'a> {
    bufs.into_iter().map(IntoOutput::into_output).collect()
}
