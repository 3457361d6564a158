//! Makes a program's calls through the library.

use nccl::cudarc::driver::{CudaView, CudaViewMut};
use nccl::*;

use crate::program::{self, Call, Difference};

/// A call as one rank makes it.
pub struct Prepared<'a> {
    operation: program::Operation,
    buffers: Buffers<'a>,
}

enum Buffers<'a> {
    Integers(CudaView<'a, u32>, CudaViewMut<'a, u32>),
    Floats(CudaView<'a, f32>, CudaViewMut<'a, f32>),
}

/// `difference` counts only if it names this call's output.
pub fn prepare<'a>(
    call: &Call,
    difference: Option<(usize, Difference)>,
    input: &'a CudaView<'_, u32>,
    output: &'a mut CudaViewMut<'_, u32>,
) -> Prepared<'a> {
    let difference = difference.and_then(|(output, how)| (output == call.output).then_some(how));
    let (operation, len) = match difference {
        Some(Difference::Operation(operation)) => (operation, input.len()),
        Some(Difference::HalfTheCount) => (call.operation, input.len() / 2),
        _ => (call.operation, input.len()),
    };
    let (input_len, output_len) = match operation {
        program::Operation::AllGather => (len / call.axis.size(), len),
        program::Operation::ReduceScatter(_) => (len, len / call.axis.size()),
        _ => (len, len),
    };
    let buffers = if difference == Some(Difference::Type) {
        // SAFETY: any four bytes are an `f32`.
        let floats = unsafe {
            input
                .transmute(input_len)
                .zip(output.transmute_mut(output_len))
        };
        let (input, output) = floats.expect("the types have one size");
        Buffers::Floats(input, output)
    } else {
        Buffers::Integers(input.slice(..input_len), output.slice_mut(..output_len))
    };
    Prepared { operation, buffers }
}

impl Prepared<'_> {
    /// Adds the call to `group`, or else launches it.
    pub fn make<'a>(&'a mut self, comm: &Comm, group: Option<&mut Group<'a>>) -> Result<()> {
        match &mut self.buffers {
            Buffers::Integers(src, dst) => make(comm, group, self.operation, src, dst),
            Buffers::Floats(src, dst) => make(comm, group, self.operation, src, dst),
        }
    }
}

fn make<'a, T: Element>(
    comm: &Comm,
    group: Option<&mut Group<'a>>,
    operation: program::Operation,
    src: &'a CudaView<'_, T>,
    dst: &'a mut CudaViewMut<'_, T>,
) -> Result<()> {
    use program::Operation as Kind;
    let (rank, size) = (comm.rank(), comm.size());
    match operation {
        Kind::AllReduce(op) => run(comm, group, AllReduce::new(src, dst, op)),
        Kind::ReduceScatter(op) => run(comm, group, ReduceScatter::new(src, dst, op)),
        Kind::Reduce(op, root) => {
            let dst = (rank == root).then_some(dst as &mut dyn BufferMut<T>);
            run(comm, group, Reduce::new(src, dst, op, root))
        }
        Kind::Broadcast(root) => {
            let src = (rank == root).then_some(src as &dyn Buffer<T>);
            run(comm, group, Broadcast::new(src, dst, root))
        }
        Kind::AllGather => run(comm, group, AllGather::new(src, dst)),
        Kind::AllToAll => run(comm, group, AllToAll::new(src, dst)),
        Kind::Shift => {
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            run(comm, group, SendRecv::new(src, dst, next, previous))
        }
        Kind::Message { from, to } if rank == from => run(comm, group, SendTo::new(src, to)),
        Kind::Message { from, .. } => run(comm, group, RecvFrom::new(dst, from)),
    }
}

fn run<'a>(
    comm: &Comm,
    group: Option<&mut Group<'a>>,
    operation: impl Operation<'a>,
) -> Result<()> {
    match group {
        Some(group) => group.add(comm, operation),
        None => comm.run(operation),
    }
}
