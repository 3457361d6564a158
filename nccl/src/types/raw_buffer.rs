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
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// # use cudarc::driver::DevicePtr; let owner = comm.stream().clone_htod(&[1.0_f32; 8])?;
/// # let address = owner.device_ptr(comm.stream()).0; let stream = comm.stream().cu_stream();
/// // SAFETY: eight floats at `address` are on the communicator's GPU, and `stream` orders all their uses.
/// let (mut tensor, on_stream) = unsafe { (RawBuffer::new(address, 8, DataType::F32), comm.on_raw(stream)) };
/// on_stream.all_reduce_in_place(&mut tensor, ReduceOp::Sum)?;
/// # comm.synchronize()?; assert_eq!(comm.stream().clone_dtoh(&owner)?, [2.0; 8]);
/// # comm.synchronize() }).unwrap();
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
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// # use cudarc::driver::DevicePtr; let owner = comm.stream().clone_htod(&[1.0_f32; 8])?;
    /// # let address = owner.device_ptr(comm.stream()).0; let tensor = unsafe { RawBuffer::new(address, 8, DataType::F32) };
    /// let mut sums = comm.stream().alloc_zeros::<f32>(8)?;
    /// comm.all_reduce(&tensor.typed(), &mut sums, ReduceOp::Sum)?; // `tensor` holds eight ones
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&sums)?, [2.0; 8]);
    /// # comm.synchronize() }).unwrap();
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
