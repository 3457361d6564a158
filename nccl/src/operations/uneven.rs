//! Collectives whose parts differ in length. NCCL has none, so each is a group of its calls.

use std::iter::{repeat, zip};

use super::broadcast::Broadcast;
use super::call::{Call, Enqueue, Staging, Transfer};
use super::launch_args::{LaunchArgs, Part};
use super::lower::{Lower, Operation};
use super::own_kernels::OwnParts;
use super::reduce::Reduce;
use super::signature::{Kind, Signature};
use super::validator::{CommInfo, Validator};
use crate::ffi::nccl::Status;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::digest::of_lengths;
use crate::types::error::Result;
use crate::types::reduction::{Operator, Reduction};

/// A buffer's parts, one for each rank.
#[derive(Debug)]
struct Parts {
    counts: Box<[usize]>,
    /// Where each starts, unless they are packed in rank order and fill the buffer. The name is the
    /// argument's.
    displacements: Option<(&'static str, Box<[usize]>)>,
}

impl Parts {
    fn packed(counts: &[usize]) -> Self {
        Self {
            counts: counts.into(),
            displacements: None,
        }
    }

    fn check(
        &self,
        validator: &Validator<'_>,
        list: &'static str,
        buffer: &'static str,
        whole: &Operand<'_>,
    ) -> Result<()> {
        validator.length(list, self.counts.len(), validator.comm.size)?;
        let Some((displacements, starts)) = &self.displacements else {
            let total = self.counts.iter().map(|&count| count as u128).sum();
            return validator.length(buffer, whole.len, validator.fits(total, whole.data_type)?);
        };
        validator.length(displacements, starts.len(), validator.comm.size)?;
        for (rank, (&start, &count)) in starts.iter().zip(&self.counts).enumerate() {
            if count > whole.len.saturating_sub(start) {
                return Err(validator.origin().invalid(format!(
                    "rank {rank}'s part is {count} elements from element {start}, but `{buffer}` \
                     holds {}. Displacements count elements, not bytes",
                    whole.len
                )));
            }
        }
        Ok(())
    }

    fn check_disjoint(&self, validator: &Validator<'_>) -> Result<()> {
        let mut parts = Vec::from_iter(self.ranges());
        parts.sort_by_key(|(_, part)| part.start);
        for ((first, earlier), (second, later)) in parts.iter().zip(parts.iter().skip(1)) {
            if later.start < earlier.end {
                return Err(validator.origin().invalid(format!(
                    "the parts of `dst` for ranks {first} and {second} overlap: {earlier:?} and \
                     {later:?}. Give each its own elements"
                )));
            }
        }
        Ok(())
    }

    /// Each rank that has a part, with that part. Both ends know of an empty one and skip it.
    fn ranges(&self) -> impl Iterator<Item = Part> {
        let ranges = self
            .counts
            .iter()
            .enumerate()
            .scan(0, |end, (rank, count)| {
                let start = self
                    .displacements
                    .as_ref()
                    .map_or(*end, |(_, all)| all[rank]);
                *end = start + count;
                Some((rank, start..*end))
            });
        ranges.filter(|(_, part)| !part.is_empty())
    }
}

/// A call, with what goes to and comes from each peer.
struct Uneven<E>(Vec<Transfer>, E);

impl<E: Enqueue> Enqueue for Uneven<E> {
    fn enqueue(&self, args: &LaunchArgs) -> Result<Status> {
        self.1.enqueue(args)
    }

    fn transfers(&self) -> &[Transfer] {
        &self.0
    }
}

/// `shared` are the counts, if all ranks pass the same.
fn signature(validator: &Validator<'_>, buffer: &Operand<'_>, shared: Option<&Parts>) -> Signature {
    Signature {
        lengths: shared.map_or(0, |parts| of_lengths(parts.counts.iter().copied())),
        data_type: Some(buffer.data_type),
        ..Signature::of(validator.kind)
    }
}

/// An [`AllToAll`](crate::AllToAll) with a length for each part. Collective.
#[derive(Debug)]
#[doc(alias = "alltoallv")]
#[must_use = "an operation does nothing until it is run"]
pub struct AllToAllUneven<'a> {
    src: Operand<'a>,
    dst: Operand<'a>,
    sent: Parts,
    received: Parts,
}

impl<'a> AllToAllUneven<'a> {
    /// Rank `r` gets `send_counts[r]` elements and gives `recv_counts[r]`. Parts are packed in rank
    /// order, so each list must add up to its buffer's length.
    pub fn new<T>(
        src: impl Source<'a, T>,
        dst: impl Target<'a, T>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Self {
        let (sent, received) = (Parts::packed(send_counts), Parts::packed(recv_counts));
        Self {
            src: src.into_input(),
            dst: dst.into_output(),
            sent,
            received,
        }
    }

    /// Starts rank `r`'s part of `src` at element `send[r]`, and its part of `dst` at `recv[r]`.
    ///
    /// The parts may be in any order and need not fill their buffer: the rest of `dst` stays as it
    /// is. Those of `src` may overlap.
    pub fn displacements(mut self, send: &[usize], recv: &[usize]) -> Self {
        self.sent.displacements = Some(("send_displacements", send.into()));
        self.received.displacements = Some(("recv_displacements", recv.into()));
        self
    }
}

impl<'a> Operation<'a> for AllToAllUneven<'a> {}

impl<'a> Lower<'a> for AllToAllUneven<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            src,
            dst,
            sent,
            received,
        } = self;
        let validator = comm.validator(Kind::AllToAllUneven);
        sent.check(&validator, "send_counts", "src", &src)?;
        received.check(&validator, "recv_counts", "dst", &dst)?;
        let has_gaps = received.displacements.is_some();
        if has_gaps {
            received.check_disjoint(&validator)?;
        }
        let (to_self, from_self) = (sent.counts[comm.rank], received.counts[comm.rank]);
        if to_self != from_self {
            return Err(validator.origin().invalid(format!(
                "this rank's own entry is {to_self} in `send_counts` but {from_self} in \
                 `recv_counts`. They must be equal"
            )));
        }
        let signature = signature(&validator, &src, None);
        let transfers = zip(sent.counts.clone(), received.counts.clone()).collect();
        let enqueue = move |args: &LaunchArgs| {
            // SAFETY: the parts lie in the input and apart in the output, with one of each per rank.
            unsafe { args.exchange(sent.ranges(), received.ranges()) }
        };
        let call = validator.call(signature, Some(src), Some(dst), Uneven(transfers, enqueue))?;
        Ok(call.compound(true).staged(Staging::AllToAll { has_gaps }))
    }
}

/// An [`AllGather`](crate::AllGather) with a length for each part. Collective.
#[derive(Debug)]
#[doc(alias = "allgatherv")]
#[must_use = "an operation does nothing until it is run"]
pub struct AllGatherUneven<'a> {
    src: Option<Operand<'a>>,
    dst: Operand<'a>,
    parts: Parts,
}

impl<'a> AllGatherUneven<'a> {
    /// Rank `r`'s `src` holds `counts[r]` elements, and `dst` their sum. All pass the same `counts`.
    pub fn new<T>(src: impl Source<'a, T>, dst: impl Target<'a, T>, counts: &[usize]) -> Self {
        Self {
            src: Some(src.into_input()),
            dst: dst.into_output(),
            parts: Parts::packed(counts),
        }
    }

    /// `buf` holds the sum of `counts`. Rank `r` gives part `r` and gets the others.
    pub fn in_place<T>(buf: impl Target<'a, T>, counts: &[usize]) -> Self {
        Self {
            src: None,
            dst: buf.into_output(),
            parts: Parts::packed(counts),
        }
    }
}

impl<'a> Operation<'a> for AllGatherUneven<'a> {}

impl<'a> Lower<'a> for AllGatherUneven<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst, parts } = self;
        let validator = comm.validator(Kind::AllGatherUneven);
        let name = if src.is_some() { "dst" } else { "buf" };
        parts.check(&validator, "counts", name, &dst)?;
        if let Some(src) = &src {
            validator.length("src", src.len, parts.counts[comm.rank])?;
        }
        let signature = signature(&validator, src.as_ref().unwrap_or(&dst), Some(&parts));
        let has_input = src.is_some();
        let offset = parts.counts[..comm.rank]
            .iter()
            .sum::<usize>()
            .saturating_mul(dst.data_type.size());
        let transfers = zip(repeat(parts.counts[comm.rank]), parts.counts.clone()).collect();
        let enqueue = move |args: &LaunchArgs| {
            let own = if has_input {
                args.input
            } else {
                args.output + offset as u64
            };
            // SAFETY: the parts lie in the output, and an input is as long as this rank's.
            unsafe { Broadcast::enqueue_parts(args, parts.ranges(), own) }
        };
        let call = validator.call(signature, src, Some(dst), Uneven(transfers, enqueue))?;
        Ok(call.compound(true).staged(Staging::Broadcast(offset)))
    }
}

/// A [`ReduceScatter`](crate::ReduceScatter) with a length for each part. Collective.
#[derive(Debug)]
#[doc(alias = "reducescatterv")]
#[must_use = "an operation does nothing until it is run"]
pub struct ReduceScatterUneven<'a> {
    src: Operand<'a>,
    dst: Operand<'a>,
    parts: Parts,
    op: Operator,
}

impl<'a> ReduceScatterUneven<'a> {
    /// Rank `r`'s `dst` holds `counts[r]` elements, and `src` their sum. All pass the same `counts`.
    pub fn new<T>(
        src: impl Source<'a, T>,
        dst: impl Target<'a, T>,
        counts: &[usize],
        op: impl Reduction<T>,
    ) -> Self {
        Self {
            src: src.into_input(),
            dst: dst.into_output(),
            parts: Parts::packed(counts),
            op: op.into(),
        }
    }
}

impl<'a> Operation<'a> for ReduceScatterUneven<'a> {}

impl<'a> Lower<'a> for ReduceScatterUneven<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self {
            src,
            dst,
            parts,
            op,
        } = self;
        let validator = comm.validator(Kind::ReduceScatterUneven);
        parts.check(&validator, "counts", "src", &src)?;
        validator.length("dst", dst.len, parts.counts[comm.rank])?;
        let signature = validator.reducing(signature(&validator, &src, Some(&parts)), op)?;
        let transfers = zip(parts.counts.clone(), repeat(parts.counts[comm.rank])).collect();
        let sums = OwnParts::uneven(&comm.kernels, src.data_type, op);
        let longest = (sums.as_ref().map(|sums| sums.path)).zip(parts.counts.iter().copied().max());
        // SAFETY: the parts lie in the input, and the output is as long as this rank's.
        let enqueue = move |args: &LaunchArgs| unsafe {
            match &sums {
                Some(sums) => sums.enqueue(args, parts.ranges(), args.output),
                None => Reduce::enqueue_parts(args, parts.ranges(), args.output, op),
            }
        };
        let call = validator.call(signature, Some(src), Some(dst), Uneven(transfers, enqueue))?;
        validator.with_own_parts(call.compound(true), longest)
    }
}
