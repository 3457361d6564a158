//! The device buffers that operations accept, and their form without a type.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DeviceSlice};
use smallvec::SmallVec;

use super::element::{DataType, Element};

/// Device memory that an operation can read: a `CudaSlice`, a view of one, or one of this crate's
/// buffers.
///
/// The trait is sealed, since cudarc's own buffer traits let safe code claim any address.
/// Other memory enters as a [`RawBuffer`](crate::RawBuffer).
pub trait Buffer<T>: Readable<T> {}

/// Device memory that an operation can write. Sealed, like [`Buffer`].
pub trait BufferMut<T>: Buffer<T> + Writable<T> {}

/// An input that an operation value holds: `&buffer`, or a `CudaView` by value. Sealed.
pub trait Source<'a, T>: IntoInput<'a, T> {}

/// An output that an operation value holds: `&mut buffer`, or a `CudaViewMut` by value. Sealed.
pub trait Target<'a, T>: IntoOutput<'a, T> {}

pub trait Readable<T> {
    fn input(&self) -> Operand<'_>;
}

pub trait Writable<T> {
    fn output(&mut self) -> Operand<'_>;
}

pub trait IntoInput<'a, T> {
    fn into_input(self) -> Operand<'a>;
}

pub trait IntoOutput<'a, T> {
    fn into_output(self) -> Operand<'a>;
}

/// A borrowed buffer of `len` elements.
#[derive(Debug)]
pub struct Operand<'a> {
    pub(crate) memory: Memory<'a>,
    pub(crate) len: usize,
    pub(crate) data_type: DataType,
    /// Other calls may use the allocation meanwhile, and record the same events of cudarc's. Only a
    /// write to a whole allocation rules that out.
    pub(crate) shares_events: bool,
    /// A digest of its tensors' lengths if it is a bucket, or else 0.
    pub(crate) layout: u32,
}

/// The buffers of a call that takes any number.
pub type OperandList<'a> = SmallVec<[Operand<'a>; INLINE_BUFFERS]>;

/// A call with up to this many buffers allocates nothing.
pub(crate) const INLINE_BUFFERS: usize = 32;

#[derive(Debug)]
pub(crate) enum Memory<'a> {
    Read(CudaView<'a, u8>),
    Write(CudaViewMut<'a, u8>),
    /// An address whose owner answers for its lifetime and ordering.
    Raw(u64),
}

impl Operand<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.len * self.data_type.size()
    }

    /// Where the buffer lies. This does not count as a use of it.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        let (address, record_on_drop) = match &self.memory {
            Memory::Read(view) => view.device_ptr(view.stream()),
            Memory::Write(view) => view.device_ptr(view.stream()),
            Memory::Raw(address) => return *address,
        };
        std::mem::forget(record_on_drop);
        address
    }

    /// The stream on which cudarc will free the buffer.
    #[inline]
    pub(crate) fn stream(&self) -> Option<&Arc<CudaStream>> {
        match &self.memory {
            Memory::Read(view) => Some(view.stream()),
            Memory::Write(view) => Some(view.stream()),
            Memory::Raw(_) => None,
        }
    }
}

/// A release build of cudarc lets a size wrap when it allocates, so a view may claim more than
/// any allocation holds. Operations refuse such a length before they use the bytes.
fn byte_len<T>(len: usize) -> usize {
    len.checked_mul(size_of::<T>()).unwrap_or(0)
}

impl<'a, T: Element> IntoInput<'a, T> for CudaView<'a, T> {
    fn into_input(self) -> Operand<'a> {
        let len = self.len();
        // SAFETY: any memory is valid as bytes.
        let bytes = unsafe { self.transmute(byte_len::<T>(len)) };
        let memory = Memory::Read(bytes.expect("a view holds its own bytes"));
        Operand {
            memory,
            len,
            data_type: T::DATA_TYPE,
            shares_events: true,
            layout: 0,
        }
    }
}

impl<'a, T: Element> IntoOutput<'a, T> for CudaViewMut<'a, T> {
    fn into_output(mut self) -> Operand<'a> {
        let len = self.len();
        // SAFETY: every bit pattern is a valid `Element`.
        let bytes = unsafe { self.transmute_mut(byte_len::<T>(len)) };
        let bytes = bytes.expect("a view holds its own bytes");
        // SAFETY: `bytes` holds only copies of `self`'s references, which live for `'a`, and
        // `self` ends here, so the exclusive borrow passes to `bytes`.
        let bytes =
            unsafe { std::mem::transmute::<CudaViewMut<'_, u8>, CudaViewMut<'a, u8>>(bytes) };
        Operand {
            memory: Memory::Write(bytes),
            len,
            data_type: T::DATA_TYPE,
            shares_events: true,
            layout: 0,
        }
    }
}

impl<'a, T, B: Buffer<T> + ?Sized> IntoInput<'a, T> for &'a B {
    fn into_input(self) -> Operand<'a> {
        self.input()
    }
}

impl<'a, T, B: BufferMut<T> + ?Sized> IntoOutput<'a, T> for &'a mut B {
    fn into_output(self) -> Operand<'a> {
        self.output()
    }
}

impl<'a, T: Element> Source<'a, T> for CudaView<'a, T> {}
impl<'a, T: Element> Target<'a, T> for CudaViewMut<'a, T> {}
impl<'a, T, B: Buffer<T> + ?Sized> Source<'a, T> for &'a B {}
impl<'a, T, B: BufferMut<T> + ?Sized> Target<'a, T> for &'a mut B {}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Buffer<T> for $buffer {}
        impl<T: Element> Readable<T> for $buffer {
            fn input(&self) -> Operand<'_> {
                self.slice(..).into_input()
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

impl<T: Element> BufferMut<T> for CudaViewMut<'_, T> {}
impl<T: Element> Writable<T> for CudaViewMut<'_, T> {
    fn output(&mut self) -> Operand<'_> {
        self.slice_mut(..).into_output()
    }
}

impl<T: Element> BufferMut<T> for CudaSlice<T> {}
impl<T: Element> Writable<T> for CudaSlice<T> {
    fn output(&mut self) -> Operand<'_> {
        Operand {
            shares_events: false,
            ..self.as_view_mut().into_output()
        }
    }
}
