//! What a graph can own.

use cudarc::driver::{CudaSlice, CudaViewMut};

use crate::fusion::Bucket;
use crate::memory::CommBuffer;
use crate::types::buffer::{OperandList, Writable};
use crate::types::element::Element;

/// The buffers of a [`Graph`](crate::Graph): a `CudaSlice`, a [`CommBuffer`], a [`Bucket`], or a
/// `Vec` or tuple of those. Sealed.
pub trait GraphBuffers: ListBuffers + 'static {
    /// The same shape, with a `CudaViewMut` for each buffer. A `&mut` would let it be replaced.
    type ViewsMut<'a>;

    /// Lends the views.
    fn views_mut(&mut self) -> Self::ViewsMut<'_>;
}

pub trait ListBuffers {
    fn list<'a>(&'a mut self, outputs: &mut OperandList<'a>);
}

pub(super) fn outputs(buffers: &mut impl ListBuffers) -> OperandList<'_> {
    let mut outputs = OperandList::new();
    buffers.list(&mut outputs);
    outputs
}

macro_rules! single_buffers {
    ($($buffer:ident),*) => {$(
        impl<T: Element> GraphBuffers for $buffer<T> {
            type ViewsMut<'a> = CudaViewMut<'a, T>;

            fn views_mut(&mut self) -> CudaViewMut<'_, T> {
                self.as_view_mut()
            }
        }

        impl<T: Element> ListBuffers for $buffer<T> {
            fn list<'a>(&'a mut self, outputs: &mut OperandList<'a>) {
                outputs.push(self.output());
            }
        }
    )*};
}

single_buffers!(CudaSlice, CommBuffer, Bucket);

impl<B: GraphBuffers> GraphBuffers for Vec<B> {
    type ViewsMut<'a> = Vec<B::ViewsMut<'a>>;

    fn views_mut(&mut self) -> Self::ViewsMut<'_> {
        self.iter_mut().map(B::views_mut).collect()
    }
}

impl<B: GraphBuffers> ListBuffers for Vec<B> {
    fn list<'a>(&'a mut self, outputs: &mut OperandList<'a>) {
        self.iter_mut().for_each(|buffers| buffers.list(outputs));
    }
}

macro_rules! tuples {
    ($(($($member:ident $index:tt),+))*) => {$(
        impl<$($member: GraphBuffers),+> GraphBuffers for ($($member,)+) {
            type ViewsMut<'a> = ($($member::ViewsMut<'a>,)+);

            fn views_mut(&mut self) -> Self::ViewsMut<'_> {
                ($(self.$index.views_mut(),)+)
            }
        }

        impl<$($member: GraphBuffers),+> ListBuffers for ($($member,)+) {
            fn list<'a>(&'a mut self, outputs: &mut OperandList<'a>) {
                $(self.$index.list(outputs);)+
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
