//! A buffer that a communicator allocates.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DriverError};

use super::block::{Block, MemoryKind, Users};
use super::window::PendingWindow;
use crate::comm::Comm;
use crate::enqueue::check::check_eager_target;
use crate::ffi::cuda::prepare_free;
use crate::operations::signature::{Kind, Peers};
use crate::types::buffer::{Buffer, BufferMut, Operand, Readable, Writable};
use crate::types::element::Element;
use crate::types::error::Result;

/// Device memory from [`Comm::alloc`]. Operations take it as they take a `CudaSlice`, and it lends
/// cudarc views for kernels and copies.
///
/// In a call on memory that is not plain, all ranks must use the same kind at the same offsets.
///
/// It keeps its communicator alive, and may be dropped on any thread. Unless it is plain,
/// dropping it waits as [`Comm::synchronize`] does. After a failure or during a panic the memory is
/// freed with the communicator instead, and while that is suspended, when it resumes. On an NVLink switch,
/// under [`CtaPolicy::Zero`](crate::CtaPolicy::Zero) or on Blackwell, a window is freed by the next window's
/// allocation.
pub struct CommBuffer<T> {
    /// Never lent whole, since a swap would let cudarc free NCCL's memory.
    slice: ManuallyDrop<CudaSlice<T>>,
    /// The slice's memory, unless cudarc allocated that.
    block: Option<Block>,
    /// Registration may be half done until this is set.
    is_ready: bool,
    pub(super) comm: Comm,
}

impl Comm {
    /// Allocates `len` zeroed elements of `kind`, on this handle's stream.
    ///
    /// Where this NCCL or this communicator lacks `kind` the memory is of a lesser one, which
    /// [`CommBuffer::kind`] tells. Allocating takes milliseconds, so keep the buffer.
    ///
    /// A window is collective: all ranks ask for the same length and type, each from a thread of
    /// its own. Drop it at the same point on all ranks: from NCCL 2.28.3 a new one is plain while
    /// some ranks hold a window that others have dropped.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.alloc::<f32>(1024, MemoryKind::Window)?;
    /// comm.stream().memcpy_htod(&[1.0; 1024], &mut x.as_view_mut())?;
    /// comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    /// comm.synchronize()?;
    /// assert_eq!(comm.stream().clone_dtoh(&x.as_view())?, [2.0; 1024]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If memory runs out; [`Error::Mismatch`](crate::Error::Mismatch) if the ranks' windows
    /// differ; those of [`synchronize`](Self::synchronize).
    #[doc(alias("ncclMemAlloc", "ncclMemFree"))]
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize, kind: MemoryKind) -> Result<CommBuffer<T>> {
        self.alloc_for(len, kind, Users::Any)
    }

    #[track_caller]
    pub(crate) fn alloc_for<T: Element>(
        &self,
        len: usize,
        kind: MemoryKind,
        users: Users,
    ) -> Result<CommBuffer<T>> {
        check_eager_target(&self.target, Kind::Alloc.name())?;
        if kind != MemoryKind::Plain {
            Block::release_dropped(self);
        }
        let comm = self.on(self.stream());
        let (state, validator) = (&self.target.state, self.target.state.validator(Kind::Alloc));
        let bytes = validator.fits(len as u128, T::DATA_TYPE)? * size_of::<T>();
        let cuda = |error| validator.origin().cuda(error);
        let mut window = match kind {
            MemoryKind::Window => {
                let signature = validator.signature(len, T::DATA_TYPE, Peers::All);
                Some(PendingWindow::begin(self, signature)?)
            }
            _ => None,
        };
        let is_available = kind.is_registrable(state);
        let (stream, context) = (self.stream(), self.stream().context());
        context.check_err().map_err(cuda)?;
        // A rank with nothing to send must still be seen to pass the same kind as the others.
        let (slice, block) = if is_available && (len > 0 || kind == MemoryKind::Registered) {
            let block = Block::new(state, bytes.max(1))?;
            // SAFETY: the block holds `len` elements, of which any bits are valid, and `Drop`
            // takes it back before cudarc could free it.
            let wrap = || unsafe { stream.upgrade_device_ptr(block.span.address, len) };
            // cudarc panics if it cannot make the slice's events.
            let Ok(slice) = catch_unwind(AssertUnwindSafe(wrap)) else {
                block.release(&comm.target, true, false);
                return Err(cuda(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
            };
            (slice, Some(block))
        } else {
            // SAFETY: any bits are a valid `Element`.
            (unsafe { stream.alloc(len) }.map_err(cuda)?, None)
        };
        let mut buffer = CommBuffer {
            slice: ManuallyDrop::new(slice),
            block,
            is_ready: false,
            comm,
        };
        if len > 0 {
            // If cudarc cannot record the write it parks the error, and orders nothing after it.
            (stream.memset_zeros(&mut *buffer.slice))
                .and_then(|()| context.check_err())
                .map_err(cuda)?;
        }
        if let Some(block) = &mut buffer.block {
            if let Some(window) = &mut window {
                // Peers may write to a window as soon as they have theirs.
                buffer.comm.synchronize()?;
                window.register(block, users)?;
            } else {
                block.register(state, kind, users)?;
            }
        }
        buffer.is_ready = true;
        Ok(buffer)
    }
}

impl<T> CommBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.slice.is_empty()
    }

    /// The kind that was asked for, or a lesser one if that was not to be had.
    pub fn kind(&self) -> MemoryKind {
        (self.block.as_ref()).map_or(MemoryKind::Plain, |block| block.kind)
    }

    /// The elements, to read or to slice.
    pub fn as_view(&self) -> CudaView<'_, T> {
        self.slice.as_view()
    }

    /// The elements, to write or to slice.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> CudaView<'_, T> {
        self.slice.slice(range)
    }

    pub(crate) fn slice_mut(&mut self, range: Range<usize>) -> CudaViewMut<'_, T> {
        self.slice.slice_mut(range)
    }

    /// NCCL's handle for the window, if the buffer is one. It is for NCCL's device API and
    /// [`sys`](crate::sys), and lasts until the buffer is dropped or the communicator is aborted.
    #[doc(alias = "ncclWindow_t")]
    pub fn window(&self) -> Option<nccl_sys::ncclWindow_t> {
        self.block.as_ref()?.window()
    }

    /// Where this GPU's kernels reach `rank`'s part of the window (NCCL 2.29). `None` if the buffer is
    /// no window, or only the network reaches that rank.
    ///
    /// The address lasts until the buffer is dropped or the communicator is aborted, which does not
    /// wait for your kernels.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), or if `rank` is none or the communicator is
    /// dead.
    #[doc(alias("ncclGetPeerDevicePointer", "ncclGetLsaDevicePointer"))]
    pub fn peer_address(&self, rank: usize) -> Result<Option<CUdeviceptr>> {
        let state = &self.comm.target.state;
        (state.origin("peer_address")).rank_below("rank", rank, state.size)?;
        (self.block.as_ref()).map_or(Ok(None), |block| block.peer_address(state, rank))
    }
}

impl<T> Drop for CommBuffer<T> {
    fn drop(&mut self) {
        if !self.comm.target.state.process.is_current() {
            return std::mem::forget(self.block.take());
        }
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let (stream, context) = (self.comm.stream(), self.comm.stream().context());
        let is_ordered = prepare_free(stream).is_ok();
        // cudarc makes the slice's stream wait for its other uses, but not while an error is parked.
        let parked = context.check_err();
        if is_ordered && self.block.is_none() {
            drop(slice);
        } else {
            slice.leak();
        }
        context.record_err(parked);
        if let Some(block) = self.block.take() {
            block.release_on_drop(&self.comm, is_ordered, self.is_ready);
        }
    }
}

impl<T> fmt::Debug for CommBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommBuffer")
            .field("len", &self.len())
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}

impl<T: Element> Buffer<T> for CommBuffer<T> {}
impl<T: Element> Readable<T> for CommBuffer<T> {
    fn input(&self) -> Operand<'_> {
        self.slice.input()
    }
}

impl<T: Element> BufferMut<T> for CommBuffer<T> {}
impl<T: Element> Writable<T> for CommBuffer<T> {
    fn output(&mut self) -> Operand<'_> {
        self.slice.output()
    }
}
