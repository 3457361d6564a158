//! A step's call, both as a method and as a value.

use std::marker::PhantomData;
use std::ops::Range;

use nccl::cudarc::driver::CudaViewMut;
use nccl::{
    AllGather, AllGatherUneven, AllReduce, AllToAll, AllToAllUneven, Barrier, Broadcast, Buffer,
    BufferMut, Comm, DataType, Gather, Group, PreMulSum, RawBuffer, RecvFrom, Reduce,
    ReduceScatter, ReduceScatterUneven, Reduction, Scatter, SendRecv, SendTo, Untyped,
};

use super::arenas::Arena;
use super::layout::PlacedStep;
use super::numbers::Bits;
use super::reference::Reference;
use super::step::{Form, Operator};

pub trait Call {
    fn make(&mut self, comm: &Comm) -> nccl::Result<()>;
    fn add_to<'g>(&'g mut self, group: &mut Group<'g>, comm: &Comm) -> nccl::Result<()>;
}

/// The calls of `steps`, on their parts of `arenas`. A step with foreign memory takes both its
/// buffers as addresses, and with `all_raw` every step does.
///
/// # Safety
/// Where it is given as an address, an arena outlives the calls' work and every replay of it, and
/// its other uses are ordered with them.
pub unsafe fn calls<'v>(
    steps: &[PlacedStep],
    mut arenas: Vec<Arena<'v>>,
    all_raw: bool,
) -> Vec<Box<dyn Call + 'v>> {
    let call = |step: &PlacedStep| {
        let typed = match step.reference.step.data_type {
            DataType::I8 => typed::<i8>,
            DataType::U8 => typed::<u8>,
            DataType::I32 => typed::<i32>,
            DataType::U32 => typed::<u32>,
            DataType::I64 => typed::<i64>,
            DataType::U64 => typed::<u64>,
            DataType::F16 => typed::<half::f16>,
            DataType::Bf16 => typed::<half::bf16>,
            DataType::F32 => typed::<f32>,
            DataType::F64 => typed::<f64>,
            DataType::F8E4M3 => typed::<float8::F8E4M3>,
            DataType::F8E5M2 => typed::<float8::F8E5M2>,
            other => unreachable!("no step is of type {other}"),
        };
        // SAFETY: the caller vouches for the arenas.
        unsafe { typed(step, &mut arenas, all_raw) }
    };
    steps.iter().map(call).collect()
}

/// # Safety
/// As [`calls`].
unsafe fn typed<'v, T: Bits>(
    step: &PlacedStep,
    arenas: &mut [Arena<'v>],
    all_raw: bool,
) -> Box<dyn Call + 'v> {
    let reference = step.reference;
    if all_raw || step.has_foreign_memory() {
        let [src, dst] = step.slots.each_ref().map(|slot| {
            let address = arenas[slot.kind as usize].address() + slot.buffer.start as u64;
            let len = slot.buffer.len() / size_of::<T>();
            // SAFETY: slots are aligned and do not overlap, and the caller vouches for the rest.
            unsafe { RawBuffer::new(address, len, reference.step.data_type) }
        });
        return Box::new(Typed::<T, _, Untyped>(
            Buffers {
                reference,
                src,
                dst,
            },
            PhantomData,
        ));
    }
    let [src, dst] = step.slots.each_ref().map(|slot| {
        let Arena::View(arena) = &mut arenas[slot.kind as usize] else {
            unreachable!("the step has no foreign memory")
        };
        // SAFETY: slots are aligned and do not overlap, and `calls` uses its arenas for nothing else.
        unsafe { part::<T>(arena, slot.buffer.clone()) }
    });
    Box::new(Typed::<T, _, T>(
        Buffers {
            reference,
            src,
            dst,
        },
        PhantomData,
    ))
}

/// cudarc ties a part to the borrow of its view, which would allow only one part at a time.
///
/// # Safety
/// `bytes` are aligned for `T`, and no other view reaches them while this one lives.
unsafe fn part<'v, T: Bits>(
    arena: &mut CudaViewMut<'v, u8>,
    bytes: Range<usize>,
) -> CudaViewMut<'v, T> {
    let len = bytes.len() / size_of::<T>();
    let mut view = arena.slice_mut(bytes);
    // SAFETY: any bits are a valid element, and a view refers only to what lives for `'v`.
    unsafe { std::mem::transmute(view.transmute_mut::<T>(len).expect("it holds that many")) }
}

struct Buffers<B> {
    reference: Reference,
    src: B,
    dst: B,
}

/// Buffers that hold `T`, and that calls take for buffers of `E`.
struct Typed<T, B, E>(Buffers<B>, PhantomData<(T, E)>);

impl<T: Bits, B, E> Typed<T, B, E> {
    fn pre_mul_sum(&self, comm: &Comm) -> PreMulSum<T> {
        PreMulSum(T::from_pattern(self.0.reference.factor(comm.rank())))
    }
}

impl<T: Bits, B: BufferMut<E>, E> Call for Typed<T, B, E>
where
    PreMulSum<T>: Reduction<E>,
{
    fn make(&mut self, comm: &Comm) -> nccl::Result<()> {
        match self.0.reference.step.operator {
            Operator::Plain(op) => self.0.make_with(comm, op),
            Operator::PreMulSum => self.0.make_with(comm, self.pre_mul_sum(comm)),
        }
    }

    fn add_to<'g>(&'g mut self, group: &mut Group<'g>, comm: &Comm) -> nccl::Result<()> {
        match self.0.reference.step.operator {
            Operator::Plain(op) => self.0.add_with(group, comm, op),
            Operator::PreMulSum => self.0.add_with(group, comm, self.pre_mul_sum(comm)),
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

impl<B> Buffers<B> {
    fn make_with<T>(&mut self, comm: &Comm, op: impl Reduction<T>) -> nccl::Result<()>
    where
        B: BufferMut<T>,
    {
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

    fn add_with<'g, T: 'g>(
        &'g mut self,
        g: &mut Group<'g>,
        comm: &Comm,
        op: impl Reduction<T>,
    ) -> nccl::Result<()>
    where
        B: BufferMut<T>,
    {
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
