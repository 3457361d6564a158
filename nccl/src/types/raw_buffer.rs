//! Device memory that cudarc does not own.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use cudarc::driver::sys::CUdeviceptr;

use super::buffer::{Buffer, BufferMut, Memory, Operand, Readable, Writable};
use super::element::{DataType, Element};

/// The element type of a [`RawBuffer`], whose real type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Untyped {}

/// A framework's own device memory: an address, a count and a run-time type.
///
/// Every operation takes it, with the same checks of lengths, types and ranks as any buffer.
///
/// ```no_run
/// use nccl::{Comm, DataType, RawBuffer, ReduceOp};
/// use nccl::cudarc::driver::sys::CUstream;
///
/// # fn sum(comm: &Comm, address: u64, len: usize, stream: CUstream) -> nccl::Result<()> {
/// // SAFETY: the tensor lives on the communicator's GPU, and `stream` orders all its uses.
/// let (mut tensor, comm) = unsafe { (RawBuffer::new(address, len, DataType::Bf16), comm.on_raw(stream)) };
/// comm.all_reduce_in_place(&mut tensor, ReduceOp::Sum)
/// # }
/// ```
#[derive(Debug)]
pub struct RawBuffer {
    address: CUdeviceptr,
    len: usize,
    data_type: DataType,
}

impl RawBuffer {
    /// Describes `len` elements at `address`.
    ///
    /// # Safety
    /// For every call that is given this value:
    /// - the memory is aligned for `data_type`, reachable from the communicator's GPU, and stays
    ///   allocated until the call's stream has finished the operation, and every replay of it;
    /// - its other uses are ordered with that stream, and it is writable if it is an output;
    /// - it overlaps no other buffer of the call or its group, unless both are only read or NCCL
    ///   defines that overlap as the in-place form.
    pub unsafe fn new(address: CUdeviceptr, len: usize, data_type: DataType) -> Self {
        Self {
            address,
            len,
            data_type,
        }
    }

    /// The same memory as elements of `T`, so that it can be in one call with a `CudaSlice<T>`.
    /// That call is an [error](crate::Error::TypeMismatch) if the memory's type is another.
    ///
    /// ```no_run
    /// # use nccl::{*, cudarc::driver::CudaSlice};
    /// # fn example(comm: &Comm, tensor: RawBuffer, sums: &mut CudaSlice<f32>) -> Result<()> {
    /// comm.all_reduce(&tensor.typed(), sums, ReduceOp::Sum)
    /// # }
    /// ```
    pub fn typed<T: Element>(self) -> TypedRawBuffer<T> {
        TypedRawBuffer(self, PhantomData)
    }

    pub(crate) fn operand(&self) -> Operand<'static> {
        Operand {
            memory: Memory::Raw(self.address),
            len: self.len,
            data_type: self.data_type,
            shares_events: false,
            layout: 0,
        }
    }
}

impl Buffer<Untyped> for RawBuffer {}
impl Readable<Untyped> for RawBuffer {
    fn input(&self) -> Operand<'_> {
        self.operand()
    }
}

impl BufferMut<Untyped> for RawBuffer {}
impl Writable<Untyped> for RawBuffer {
    fn output(&mut self) -> Operand<'_> {
        self.operand()
    }
}

/// What [`RawBuffer::typed`] gives.
#[derive(Debug)]
pub struct TypedRawBuffer<T>(RawBuffer, PhantomData<T>);

impl<T: Element> Buffer<T> for TypedRawBuffer<T> {}
impl<T: Element> Readable<T> for TypedRawBuffer<T> {
    fn input(&self) -> Operand<'_> {
        self.0.operand()
    }
}

impl<T: Element> BufferMut<T> for TypedRawBuffer<T> {}
impl<T: Element> Writable<T> for TypedRawBuffer<T> {
    fn output(&mut self) -> Operand<'_> {
        self.0.operand()
    }
}
