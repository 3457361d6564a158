//! What a graph can own.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};

use crate::experts::{Experts, ExpertsMut};
use crate::ffi::cuda::prepare_free;
use crate::fusion::Bucket;
use crate::memory::CommBuffer;
use crate::types::buffer::{Operand, OperandList, Writable};
use crate::types::element::Element;

/// The buffers of a [`Graph`](crate::Graph): a `CudaSlice`, a [`CommBuffer`], a [`Bucket`], [`Experts`],
/// [`SharedBuffers`](crate::SharedBuffers), or a `Vec` or tuple of those. Sealed.
pub trait GraphBuffers: ListBuffers + 'static {
    /// The same shape, with a `CudaViewMut` for each buffer. A `&mut` would let it be replaced.
    type ViewsMut<'a>;

    /// Lends the views.
    fn views_mut(&mut self) -> Self::ViewsMut<'_>;
}

pub trait ListBuffers {
    fn list<'a>(&'a mut self, listed: &mut Listed<'a>);
}

/// Anything that must be kept.
pub(super) trait Held {}

impl<T> Held for T {}

#[derive(Default)]
pub struct Listed<'a> {
    pub(super) outputs: OperandList<'a>,
    /// The locks of shared buffers. They are dropped after the outputs.
    pub(super) locks: Vec<Box<dyn Held + 'a>>,
    /// Some shared buffers were locked already, and are missing.
    pub(super) is_incomplete: bool,
}

pub(super) fn list(buffers: &mut impl ListBuffers) -> Listed<'_> {
    let mut listed = Listed::default();
    buffers.list(&mut listed);
    listed
}

/// Dropped just before the buffers, which lets that happen on any thread.
pub(super) struct BufferStreams(Vec<Arc<CudaStream>>);

impl BufferStreams {
    pub(super) fn of(buffers: &mut impl ListBuffers) -> Self {
        let mut streams = Vec::from_iter(
            list(buffers)
                .outputs
                .iter()
                .filter_map(Operand::stream)
                .cloned(),
        );
        streams.dedup();
        Self(streams)
    }
}

impl Drop for BufferStreams {
    fn drop(&mut self) {
        for stream in &self.0 {
            stream.context().record_err(prepare_free(stream));
        }
    }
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
            fn list<'a>(&'a mut self, listed: &mut Listed<'a>) {
                listed.outputs.push(self.output());
            }
        }
    )*};
}

single_buffers!(CudaSlice, CommBuffer, Bucket);

impl<T: Element> GraphBuffers for Experts<T> {
    type ViewsMut<'a> = ExpertsMut<'a, T>;

    fn views_mut(&mut self) -> ExpertsMut<'_, T> {
        self.view_mut()
    }
}

impl<T: Element> ListBuffers for Experts<T> {
    fn list<'a>(&'a mut self, listed: &mut Listed<'a>) {
        listed.outputs.push(self.memory());
    }
}

impl<B: GraphBuffers> GraphBuffers for Vec<B> {
    type ViewsMut<'a> = Vec<B::ViewsMut<'a>>;

    fn views_mut(&mut self) -> Self::ViewsMut<'_> {
        self.iter_mut().map(B::views_mut).collect()
    }
}

impl<B: GraphBuffers> ListBuffers for Vec<B> {
    fn list<'a>(&'a mut self, listed: &mut Listed<'a>) {
        self.iter_mut().for_each(|buffers| buffers.list(listed));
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
            fn list<'a>(&'a mut self, listed: &mut Listed<'a>) {
                $(self.$index.list(listed);)+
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
