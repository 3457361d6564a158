//! Many tensors in one allocation.

use std::ops::Range;

use cudarc::driver::{CudaView, CudaViewMut};

use super::packer::ALIGNMENT;
use crate::comm::Comm;
use crate::memory::{CommBuffer, MemoryKind};
use crate::operations::signature::Kind;
use crate::types::buffer::{Buffer, BufferMut, Operand, Readable, Writable};
use crate::types::digest::of_lengths;
use crate::types::element::Element;
use crate::types::error::Result;

/// One flat buffer that lends a view for each of several tensors, so that one call covers them all
/// with no copy. See [`Comm::alloc_bucket`].
///
/// Each tensor starts at a multiple of 16 bytes. Operations see the whole buffer, padding included.
#[derive(Debug)]
pub struct Bucket<T> {
    flat: CommBuffer<T>,
    /// Disjoint and in order.
    tensors: Vec<Range<usize>>,
    shard: Range<usize>,
    layout: u32,
}

impl Comm {
    /// As [`alloc`](Self::alloc), with room for one tensor of each of `lens` elements.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut gradients = comm.alloc_bucket::<f32>(&[784, 2], MemoryKind::Registered)?;
    /// let own = [[1.0, 2.0], [3.0, 4.0]][comm.rank()];
    /// comm.stream().memcpy_htod(&own, &mut gradients.tensors_mut()[1])?;
    /// comm.all_reduce_in_place(&mut gradients, ReduceOp::Avg)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&gradients.tensors()[1])?, [2.0, 3.0]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    #[track_caller]
    pub fn alloc_bucket<T: Element>(&self, lens: &[usize], kind: MemoryKind) -> Result<Bucket<T>> {
        self.alloc_in_shards(lens, kind, None)
    }

    /// As [`alloc_bucket`](Self::alloc_bucket), padded so that each rank has an equal
    /// [shard](Bucket::shard) that starts at a multiple of 16 bytes. Shards cut across tensors.
    ///
    /// Work on one part of a bucket waits for work on any other, because cudarc orders whole
    /// allocations. To prefetch a layer while another computes, give each a bucket of its own.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut weights = comm.alloc_sharded_bucket::<f32>(&[6], MemoryKind::Plain)?;
    /// assert_eq!(weights.shard_range(), [0..4, 4..8][comm.rank()]);
    /// comm.stream().memcpy_htod(&[comm.rank() as f32; 4], &mut weights.shard_mut())?;
    /// comm.all_gather_in_place(&mut weights)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&weights.tensors()[0])?, [0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    #[track_caller]
    pub fn alloc_sharded_bucket<T: Element>(
        &self,
        lens: &[usize],
        kind: MemoryKind,
    ) -> Result<Bucket<T>> {
        self.alloc_in_shards(lens, kind, Some(self.size()))
    }

    #[track_caller]
    fn alloc_in_shards<T: Element>(
        &self,
        lens: &[usize],
        kind: MemoryKind,
        shards: Option<usize>,
    ) -> Result<Bucket<T>> {
        let alignment = ALIGNMENT / size_of::<T>();
        let validator = self.target.state.validator(Kind::AllocBucket);
        let (mut tensors, mut end) = (Vec::with_capacity(lens.len()), 0_usize);
        for &len in lens {
            let start = end.next_multiple_of(alignment);
            end = validator.fits(start as u128 + len as u128, T::DATA_TYPE)?;
            tensors.push(start..end);
        }
        let mut shard = 0..end;
        if let Some(shards) = shards {
            end = end.next_multiple_of(shards * alignment);
            shard = end / shards * self.rank()..end / shards * (self.rank() + 1);
        }
        let flat = self.alloc(end, kind)?;
        Ok(Bucket {
            flat,
            tensors,
            shard,
            layout: of_lengths(lens.iter().copied()),
        })
    }
}

impl<T> Bucket<T> {
    /// Each tensor's elements in the whole buffer.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.tensors
    }

    /// As [`CommBuffer::kind`].
    pub fn kind(&self) -> MemoryKind {
        self.flat.kind()
    }

    /// The whole buffer, to read.
    pub fn as_view(&self) -> CudaView<'_, T> {
        self.flat.as_view()
    }

    /// The whole buffer, to write.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.flat.as_view_mut()
    }

    /// This rank's elements in the whole buffer: all of them, unless the bucket is
    /// [sharded](Comm::alloc_sharded_bucket).
    pub fn shard_range(&self) -> Range<usize> {
        self.shard.clone()
    }

    /// This rank's shard, to read.
    pub fn shard(&self) -> CudaView<'_, T> {
        self.as_view().slice(self.shard_range())
    }

    /// This rank's shard, to write.
    pub fn shard_mut(&mut self) -> CudaViewMut<'_, T> {
        self.flat.slice_mut(self.shard.clone())
    }

    /// A view of each tensor, to read.
    pub fn tensors(&self) -> Vec<CudaView<'_, T>> {
        let flat = self.as_view();
        self.tensors
            .iter()
            .map(|range| flat.slice(range.clone()))
            .collect()
    }

    /// A view of each tensor, to write.
    pub fn tensors_mut<'a>(&'a mut self) -> Vec<CudaViewMut<'a, T>> {
        let mut flat = self.flat.as_view_mut();
        let view = |range: &Range<usize>| {
            let tensor = flat.slice_mut(range.clone());
            // SAFETY: the view holds only copies of `flat`'s references, which live for `'a`, and
            // the ranges are disjoint.
            unsafe { std::mem::transmute::<CudaViewMut<'_, T>, CudaViewMut<'a, T>>(tensor) }
        };
        self.tensors.iter().map(view).collect()
    }
}

impl<T: Element> Buffer<T> for Bucket<T> {}
impl<T: Element> Readable<T> for Bucket<T> {
    fn input(&self) -> Operand<'_> {
        Operand {
            layout: self.layout,
            ..self.flat.input()
        }
    }
}

impl<T: Element> BufferMut<T> for Bucket<T> {}
impl<T: Element> Writable<T> for Bucket<T> {
    fn output(&mut self) -> Operand<'_> {
        Operand {
            layout: self.layout,
            ..self.flat.output()
        }
    }
}
