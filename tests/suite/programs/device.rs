//! A step's guarded buffers on the device, and its call both as a method and as a value.

use std::sync::Arc;

use nccl::cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use nccl::{
    AllGather, AllGatherUneven, AllReduce, AllToAll, AllToAllUneven, Barrier, Broadcast, Buffer,
    BufferMut, Comm, DataType, Gather, Group, PreMulSum, RecvFrom, Reduce, ReduceScatter,
    ReduceScatterUneven, Reduction, Scatter, SendRecv, SendTo,
};
use nccl_harness::Result;

use super::numbers::Bits;
use super::reference::{Contents, Reference};
use super::step::{Form, Operator};

const TRAILING_GUARD: usize = 32;

/// A step whose buffers are on the device.
pub trait Loaded {
    fn views(&mut self) -> Box<dyn Call + '_>;
    /// Compares both buffers, guards included.
    fn check(&self) -> Result;
}

pub trait Call {
    fn make(&mut self, comm: &Comm) -> nccl::Result<()>;
    fn add_to<'g>(&'g mut self, group: &mut Group<'g>, comm: &Comm) -> nccl::Result<()>;
}

pub fn load(
    reference: Reference,
    rank: usize,
    stream: &Arc<CudaStream>,
) -> Result<Box<dyn Loaded>> {
    let load = match reference.step.data_type {
        DataType::I8 => load_as::<i8>,
        DataType::U8 => load_as::<u8>,
        DataType::I32 => load_as::<i32>,
        DataType::U32 => load_as::<u32>,
        DataType::I64 => load_as::<i64>,
        DataType::U64 => load_as::<u64>,
        DataType::F16 => load_as::<half::f16>,
        DataType::Bf16 => load_as::<half::bf16>,
        DataType::F32 => load_as::<f32>,
        DataType::F64 => load_as::<f64>,
        DataType::F8E4M3 => load_as::<float8::F8E4M3>,
        DataType::F8E5M2 => load_as::<float8::F8E5M2>,
        other => unreachable!("no step is of type {other}"),
    };
    load(reference, rank, stream)
}

fn load_as<T: Bits>(
    reference: Reference,
    rank: usize,
    stream: &Arc<CudaStream>,
) -> Result<Box<dyn Loaded>> {
    let Contents {
        input,
        output_before,
        output_after,
    } = reference.contents(rank);
    let guarded = |offset, before: &[u64], after: &[u64]| -> Result<Guarded<T>> {
        let guards = reference.filler(rank, offset + TRAILING_GUARD);
        let wrap = |inner| [&guards[..offset], inner, &guards[offset..]].concat();
        let values: Vec<T> = wrap(before).into_iter().map(T::from_pattern).collect();
        Ok(Guarded {
            memory: stream.clone_htod(&values)?,
            view: offset..offset + before.len(),
            expected: wrap(after),
        })
    };
    let [src_offset, dst_offset] = reference.step.offsets;
    Ok(Box::new(Buffers {
        reference,
        src: guarded(src_offset, &input, &input)?,
        dst: guarded(dst_offset, &output_before, &output_after)?,
    }))
}

struct Guarded<T> {
    memory: CudaSlice<T>,
    view: std::ops::Range<usize>,
    expected: Vec<u64>,
}

struct Buffers<T> {
    reference: Reference,
    src: Guarded<T>,
    dst: Guarded<T>,
}

impl<T: Bits> Loaded for Buffers<T> {
    fn views(&mut self) -> Box<dyn Call + '_> {
        Box::new(Views {
            reference: self.reference,
            src: self.src.memory.slice(self.src.view.clone()),
            dst: self.dst.memory.slice_mut(self.dst.view.clone()),
        })
    }

    fn check(&self) -> Result {
        for (
            name,
            Guarded {
                memory,
                view,
                expected,
            },
        ) in [("input", &self.src), ("output", &self.dst)]
        {
            let actual = memory.stream().clone_dtoh(memory)?;
            let mut wrong = (0..actual.len()).filter(|&index| {
                !self
                    .reference
                    .accepts(actual[index].pattern(), expected[index])
            });
            if let Some(index) = wrong.next() {
                return Err(format!(
                    "element {index} of the {name}'s allocation, whose view is {view:?}, is {:#x} \
                     and not {:#x}; {} more are wrong",
                    actual[index].pattern(),
                    expected[index],
                    wrong.count()
                )
                .into());
            }
        }
        Ok(())
    }
}

struct Views<'v, T> {
    reference: Reference,
    src: CudaView<'v, T>,
    dst: CudaViewMut<'v, T>,
}

impl<T: Bits> Call for Views<'_, T> {
    fn make(&mut self, comm: &Comm) -> nccl::Result<()> {
        match self.reference.step.operator {
            Operator::Plain(op) => self.make_with(comm, op),
            Operator::PreMulSum => self.make_with(comm, self.pre_mul_sum(comm)),
        }
    }

    fn add_to<'g>(&'g mut self, group: &mut Group<'g>, comm: &Comm) -> nccl::Result<()> {
        match self.reference.step.operator {
            Operator::Plain(op) => self.add_with(group, comm, op),
            Operator::PreMulSum => self.add_with(group, comm, self.pre_mul_sum(comm)),
        }
    }
}

/// What one rank passes besides its buffers.
struct Arguments {
    root: usize,
    /// Off the root, half the steps pass a root-only buffer too, which must be ignored.
    passes_root_buffer: bool,
    counts: Vec<usize>,
    sent: Vec<usize>,
    received: Vec<usize>,
    to: usize,
    from: usize,
}

impl Arguments {
    fn of(reference: &Reference, me: usize) -> Self {
        let (root, peers) = (reference.step.root, 0..reference.size);
        Self {
            root,
            passes_root_buffer: me == root || reference.step.salt.is_multiple_of(2),
            counts: reference.counts(),
            sent: peers.clone().map(|peer| reference.part(me, peer)).collect(),
            received: peers.map(|peer| reference.part(peer, me)).collect(),
            to: reference.after(me),
            from: reference.before(me),
        }
    }

    fn root_src<'b, T>(&self, src: &'b dyn Buffer<T>) -> Option<&'b dyn Buffer<T>> {
        self.passes_root_buffer.then_some(src)
    }

    fn root_dst<'b, T>(&self, dst: &'b mut dyn BufferMut<T>) -> Option<&'b mut dyn BufferMut<T>> {
        self.passes_root_buffer.then_some(dst)
    }
}

impl<T: Bits> Views<'_, T> {
    fn pre_mul_sum(&self, comm: &Comm) -> PreMulSum<T> {
        PreMulSum(T::from_pattern(self.reference.factor(comm.rank())))
    }

    fn make_with(&mut self, comm: &Comm, op: impl Reduction<T>) -> nccl::Result<()> {
        let (src, dst, me) = (&self.src, &mut self.dst, comm.rank());
        let with = Arguments::of(&self.reference, me);
        let Arguments { root, to, from, .. } = with;
        match self.reference.step.form {
            Form::AllReduce => comm.all_reduce(src, dst, op),
            Form::AllReduceInPlace => comm.all_reduce_in_place(dst, op),
            Form::Broadcast => comm.broadcast_into(with.root_src(src), dst, root),
            Form::BroadcastInPlace => comm.broadcast(dst, root),
            Form::Reduce => comm.reduce(src, with.root_dst(dst), op, root),
            Form::ReduceInPlace => comm.reduce_in_place(dst, op, root),
            Form::AllGather => comm.all_gather(src, dst),
            Form::AllGatherInPlace => comm.all_gather_in_place(dst),
            Form::ReduceScatter => comm.reduce_scatter(src, dst, op),
            Form::ReduceScatterInPlace => comm.reduce_scatter_in_place(dst, op),
            Form::Gather => comm.gather(src, with.root_dst(dst), root),
            Form::GatherInPlace => comm.gather_in_place(dst, root),
            Form::Scatter => comm.scatter(with.root_src(src), dst, root),
            Form::ScatterInPlace => comm.scatter_in_place(dst, root),
            Form::AllToAll => comm.all_to_all(src, dst),
            Form::AllToAllInPlace => comm.all_to_all_in_place(dst),
            Form::AllToAllUneven => comm.all_to_all_uneven(src, dst, &with.sent, &with.received),
            Form::AllGatherUneven => comm.all_gather_uneven(src, dst, &with.counts),
            Form::ReduceScatterUneven => comm.reduce_scatter_uneven(src, dst, &with.counts, op),
            Form::Message => match (me == root, from == root) {
                (true, true) => comm.send_recv(src, dst, me, me),
                (true, false) => comm.send(src, to),
                (false, true) => comm.recv(dst, from),
                (false, false) => Ok(()),
            },
            Form::Ring => comm.send_recv(src, dst, to, from),
            Form::Barrier => comm.barrier(),
        }
    }

    fn add_with<'g>(
        &'g mut self,
        g: &mut Group<'g>,
        comm: &Comm,
        op: impl Reduction<T>,
    ) -> nccl::Result<()> {
        let (src, dst, me) = (&self.src, &mut self.dst, comm.rank());
        let with = Arguments::of(&self.reference, me);
        let Arguments { root, to, from, .. } = with;
        match self.reference.step.form {
            Form::AllReduce => g.add(comm, AllReduce::new(src, dst, op)),
            Form::AllReduceInPlace => g.add(comm, AllReduce::in_place(dst, op)),
            Form::Broadcast => g.add(comm, Broadcast::new(with.root_src(src), dst, root)),
            Form::BroadcastInPlace => g.add(comm, Broadcast::in_place(dst, root)),
            Form::Reduce => g.add(comm, Reduce::new(src, with.root_dst(dst), op, root)),
            Form::ReduceInPlace => g.add(comm, Reduce::in_place(dst, op, root)),
            Form::AllGather => g.add(comm, AllGather::new(src, dst)),
            Form::AllGatherInPlace => g.add(comm, AllGather::in_place(dst)),
            Form::ReduceScatter => g.add(comm, ReduceScatter::new(src, dst, op)),
            Form::ReduceScatterInPlace => g.add(comm, ReduceScatter::in_place(dst, op)),
            Form::Gather => g.add(comm, Gather::new(src, with.root_dst(dst), root)),
            Form::GatherInPlace => g.add(comm, Gather::in_place(dst, root)),
            Form::Scatter => g.add(comm, Scatter::new(with.root_src(src), dst, root)),
            Form::ScatterInPlace => g.add(comm, Scatter::in_place(dst, root)),
            Form::AllToAll => g.add(comm, AllToAll::new(src, dst)),
            Form::AllToAllInPlace => g.add(comm, AllToAll::in_place(dst)),
            Form::AllToAllUneven => g.add(
                comm,
                AllToAllUneven::new(src, dst, &with.sent, &with.received),
            ),
            Form::AllGatherUneven => g.add(comm, AllGatherUneven::new(src, dst, &with.counts)),
            Form::ReduceScatterUneven => {
                g.add(comm, ReduceScatterUneven::new(src, dst, &with.counts, op))
            }
            Form::Message => {
                if from == root {
                    g.add(comm, RecvFrom::new(dst, from))?;
                }
                if me == root {
                    g.add(comm, SendTo::new(src, to))?;
                }
                Ok(())
            }
            Form::Ring => g.add(comm, SendRecv::new(src, dst, to, from)),
            Form::Barrier => g.add(comm, Barrier::new()),
        }
    }
}
