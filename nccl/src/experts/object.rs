//! Making a layer of experts, and dispatching to it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::DevicePtrMut;

use super::dispatch::Dispatch;
use super::feature::BadIds;
use super::grouping::Grouping;
use super::kernels::{LocalKernels, PEER};
use super::layer::{Layer, PeerKernels};
use super::received::Received;
use super::shape::{ExpertShape, SMALLEST_BLOCK};
use crate::comm::Comm;
use crate::enqueue::check::check_eager_target;
use crate::feature::Features;
use crate::ffi::cuda::Span;
use crate::ffi::memory::fill;
use crate::memory::block::Users;
use crate::memory::{CommBuffer, MemoryKind};
use crate::operations::signature::{Kind, Signature};
use crate::peer::Peer;
use crate::types::buffer::{Buffer, Operand, Readable, Writable};
use crate::types::digest::Digest;
use crate::types::element::{DataType, Element};
use crate::types::error::Result;

/// The peer kernels count a rank's memory in 32 bits.
const MOST_MAPPED_BYTES: usize = 3 << 30;

/// The memory through which a mixture of experts sends tokens and gets their results back.
///
/// Neither a dispatch nor a combine waits on the host, so both can be recorded, with another routing at
/// each replay. One value serves all layers of its shape, and two can be in flight at once.
///
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// let shape = ExpertShape { experts: 4, top_k: 2, hidden: 3, max_tokens: 8 };
/// let (stream, mut experts) = (comm.stream(), comm.experts::<f32>(shape)?);
/// let x = stream.clone_htod(&[1.0, 2.0, 3.0])?; // one token, for an expert on each rank
/// let (ids, weights) = (stream.clone_htod(&[0, 3])?, stream.clone_htod(&[1.0, 1.0])?);
///
/// let received = experts.dispatch(&x, &ids, &weights)?;
/// let y = stream.clone_dtod(&received.rows())?; // these experts change nothing
/// let mut out = stream.alloc_zeros::<f32>(3)?;
/// received.combine(&y, &mut out)?;
/// comm.synchronize()?;
/// assert_eq!(stream.clone_dtoh(&out)?, [2.0, 4.0, 6.0]);
/// # comm.synchronize() }).unwrap();
/// ```
///
/// It keeps its communicator alive. Drop it at the same point on all ranks, as a window.
pub struct Experts<T> {
    layer: Layer,
    memory: CommBuffer<u8>,
    comm: Comm,
    /// The tokens of the last call, if that was a dispatch of `T`.
    pending: Option<usize>,
    element: PhantomData<T>,
}

impl Comm {
    /// Makes the memory for experts whose rows have type `T`: f32, f16 or bf16. Collective.
    ///
    /// It takes a little over 2 × ranks × `max_tokens` rows, or three times that in a small layer. With
    /// [`low_latency`](crate::CommBuilder::low_latency), within a host, this crate's kernels move the
    /// tokens. Otherwise NCCL does, with the same layout and the same bits.
    ///
    /// For [your own capture](Self::allow_capture), call this on the handle that you capture on. Like any
    /// buffer there, the memory must not have cudarc's events.
    ///
    /// # Errors
    /// [`Error::Mismatch`](crate::Error::Mismatch) if the ranks' shapes or types differ. It is also an error
    /// if the shape breaks a rule of [`ExpertShape`], or as for [`alloc`](Self::alloc).
    #[track_caller]
    pub fn experts<T: Element>(&self, shape: ExpertShape) -> Result<Experts<T>> {
        let (state, name) = (&self.target.state, Kind::Experts.name());
        let failed = |error| state.origin(name).cuda(error);
        check_eager_target(&self.target, name)?;
        // First, since loading could wait for a faster rank's kernel in the comparison.
        let local = LocalKernels::load(&state.context).map_err(failed)?;
        let kernels = (state.kernels.uses_windows()).then(|| PEER.load(&state.context));
        let kernels = kernels.transpose().map_err(failed)?;
        let bad_id = BadIds::address(state).map_err(failed)?;
        let own = format!("{shape:?} of {}", T::DATA_TYPE);
        (self.begin(Signature::of(Kind::Experts))?)
            .agree(own, "give all ranks the same shape and type")?;
        // A dispatch in packets is an all-gather, so the set-up's timing of that decides.
        let most_in_packets = state.kernels.paths().in_windows().all_gather.one_shot_bytes;
        let layout = (shape.layout(T::DATA_TYPE, state.size, most_in_packets))
            .map_err(|problem| state.origin(name).invalid(problem))?;

        let (bytes, mut mapped) = (layout.bytes(), None);
        if let Some(kernels) = kernels.filter(|_| bytes <= MOST_MAPPED_BYTES) {
            let memory = self.alloc_for::<u8>(bytes, MemoryKind::Window, Users::OwnKernels)?;
            let own = Span {
                address: memory.input().address(),
                bytes,
            };
            mapped = Features::get::<Peer>(state)
                .reach(own, layout.counters.start, layout.slots)
                .map(|(peers, address, most_blocks)| {
                    (
                        memory,
                        PeerKernels {
                            kernels,
                            peers,
                            address,
                            most_blocks,
                        },
                    )
                });
        }
        let (mut memory, peer) = match mapped {
            Some((memory, peer)) => (memory, Some(peer)),
            None => (self.alloc(bytes, MemoryKind::Plain)?, None),
        };
        // The ids start as -1, since an aborted dispatch leaves them as they are and the experts still run.
        {
            let (stream, mut ids) = (self.stream(), memory.slice_mut(layout.ids.clone()));
            let ((address, _recorded), bytes) = (ids.device_ptr_mut(stream), layout.ids.len());
            // SAFETY: that is the view, which cudarc has ordered with this stream.
            unsafe { fill(Span { address, bytes }, u8::MAX, self.target.stream()) }
                .map_err(failed)?;
        }
        let layer = Layer {
            shape,
            data_type: T::DATA_TYPE,
            layout,
            number: self.count(Digest::of(name.as_bytes())),
            rank: state.rank,
            ranks: state.size,
            bad_id,
            local,
            peer,
        };
        Ok(Experts {
            layer,
            memory,
            comm: self.clone(),
            pending: None,
            element: PhantomData,
        })
    }
}

impl<T: Element> Experts<T> {
    /// The shape that it was made with.
    pub fn shape(&self) -> ExpertShape {
        self.layer.shape
    }

    /// The ids of this rank's experts.
    pub fn own_experts(&self) -> Range<usize> {
        let count = self.layer.shape.experts / self.layer.ranks;
        self.layer.rank * count..(self.layer.rank + 1) * count
    }

    /// Whether this crate's kernels move the tokens, and not NCCL. It is the same on all ranks.
    pub fn is_low_latency(&self) -> bool {
        self.layer.peer.is_some()
    }

    /// The most rows that this rank's [groups](Received::group) can take with that alignment.
    ///
    /// # Errors
    /// If `alignment` is 0 or far too large.
    pub fn grouped_rows(&self, alignment: usize) -> Result<usize> {
        let origin = self.comm.target.state.origin("grouped_rows");
        (Grouping::new(&self.layer, alignment).map(|grouping| grouping.capacity))
            .map_err(|problem| origin.invalid(problem))
    }

    /// Makes the next dispatch and its combine on another handle of the communicator, such as one with
    /// another stream, or a [`Recorder`](crate::Recorder).
    pub fn on(&mut self, comm: &Comm) -> ExpertsMut<'_, T> {
        ExpertsMut {
            comm: comm.clone(),
            experts: self,
        }
    }

    /// Sends each token once to each rank that has one of its experts. Collective.
    ///
    /// `x` has this rank's tokens, from none to `max_tokens`. `ids` and `weights` have `top_k` for each. An
    /// id of -1 is dropped. Any other that is no expert's is dropped too, and fails the next wait.
    ///
    /// # Errors
    /// If `x` is not whole rows or has too many, or the others have another length. Also those of
    /// [`Comm::run`].
    #[track_caller]
    pub fn dispatch(
        &mut self,
        x: &impl Buffer<T>,
        ids: &impl Buffer<i32>,
        weights: &impl Buffer<f32>,
    ) -> Result<Received<'_, T>> {
        self.view_mut().dispatch(x, ids, weights)
    }

    /// As [`dispatch`](Self::dispatch), for rows of FP8 or another type of one byte. Each `block` of a row's
    /// elements has one of the `scales`, and so has a shorter one at its end.
    ///
    /// # Errors
    /// As [`dispatch`](Self::dispatch), or if the type is wider or `block` is below 16.
    #[track_caller]
    pub fn dispatch_scaled<Q: Element>(
        &mut self,
        x: &impl Buffer<Q>,
        scales: &impl Buffer<f32>,
        block: usize,
        ids: &impl Buffer<i32>,
        weights: &impl Buffer<f32>,
    ) -> Result<Received<'_, T, Q>> {
        self.view_mut()
            .dispatch_scaled(x, scales, block, ids, weights)
    }

    pub(crate) fn view_mut(&mut self) -> ExpertsMut<'_, T> {
        ExpertsMut {
            comm: self.comm.clone(),
            experts: self,
        }
    }

    /// For a graph, whose replays may dispatch.
    pub(crate) fn memory(&mut self) -> Operand<'_> {
        self.pending = None;
        self.memory.output()
    }
}

/// [`Experts`] with the handle that their calls go on. A [`Graph`](crate::Graph) lends them in this form.
#[derive(Debug)]
#[must_use = "this changes nothing: dispatch on the value that it returns"]
pub struct ExpertsMut<'a, T> {
    experts: &'a mut Experts<T>,
    comm: Comm,
}

impl<'a, T: Element> ExpertsMut<'a, T> {
    /// As [`Experts::on`].
    pub fn on(&mut self, comm: &Comm) -> ExpertsMut<'_, T> {
        self.experts.on(comm)
    }

    /// The last dispatch again, if it has not been combined. It is for a framework whose operations cannot
    /// pass a borrow on. A dispatch that had scales or was recorded does not count.
    pub fn pending(self) -> Option<Received<'a, T>> {
        let Experts {
            layer,
            memory,
            pending,
            comm: own,
            ..
        } = self.experts;
        let tokens = pending.filter(|_| Arc::ptr_eq(&self.comm.target.state, &own.target.state))?;
        Some(Received {
            comm: self.comm,
            layer,
            memory,
            pending,
            tokens,
            scales: 0,
            types: PhantomData,
        })
    }

    /// As [`Experts::dispatch`].
    ///
    /// # Errors
    /// The same, or if the handle is another communicator's.
    #[track_caller]
    pub fn dispatch(
        self,
        x: &impl Buffer<T>,
        ids: &impl Buffer<i32>,
        weights: &impl Buffer<f32>,
    ) -> Result<Received<'a, T>> {
        self.launch([x.input(), ids.input(), weights.input()], None)
    }

    /// As [`Experts::dispatch_scaled`].
    ///
    /// # Errors
    /// The same, or if the handle is another communicator's.
    #[track_caller]
    pub fn dispatch_scaled<Q: Element>(
        self,
        x: &impl Buffer<Q>,
        scales: &impl Buffer<f32>,
        block: usize,
        ids: &impl Buffer<i32>,
        weights: &impl Buffer<f32>,
    ) -> Result<Received<'a, T, Q>> {
        let (hidden, origin) = (
            self.experts.layer.shape.hidden,
            self.comm.target.state.origin(Kind::Dispatch.name()),
        );
        if size_of::<Q>() != 1 {
            return Err(origin.invalid(format!(
                "`x` holds {}, but rows with scales have a type of one byte",
                Q::DATA_TYPE
            )));
        }
        if block < SMALLEST_BLOCK.min(hidden) {
            return Err(origin.invalid(format!(
                "`block` is {block}, but a scale is for at least {SMALLEST_BLOCK} elements"
            )));
        }
        self.launch(
            [x.input(), ids.input(), weights.input()],
            Some((scales.input(), hidden.div_ceil(block))),
        )
    }

    /// `scales` come with their number in each row.
    #[track_caller]
    fn launch<Q: Element>(
        self,
        [x, ids, weights]: [Operand<'_>; 3],
        scales: Option<(Operand<'_>, usize)>,
    ) -> Result<Received<'a, T, Q>> {
        let (
            Experts {
                layer,
                memory,
                comm: own,
                pending,
                ..
            },
            comm,
        ) = (self.experts, self.comm);
        let ExpertShape {
            top_k,
            hidden,
            max_tokens,
            ..
        } = layer.shape;
        let (tokens, origin) = (
            x.len / hidden,
            comm.target.state.origin(Kind::Dispatch.name()),
        );
        if !Arc::ptr_eq(&comm.target.state, &own.target.state) {
            return Err(origin.invalid(
                "the handle is another communicator's. Use a handle of the one that made these experts",
            ));
        }
        if !x.len.is_multiple_of(hidden) {
            return Err(origin.invalid(format!(
                "`x` holds {} elements, which is not whole rows of `hidden`, {hidden}",
                x.len
            )));
        }
        if tokens > max_tokens {
            return Err(origin.invalid(format!(
                "`x` holds {tokens} tokens, but `max_tokens` is {max_tokens}. Split the batch, or make the experts larger"
            )));
        }
        let per_row = scales.as_ref().map_or(0, |(_, per_row)| *per_row);
        let buffers = [
            ("x", x, Q::DATA_TYPE, tokens * hidden),
            ("ids", ids, DataType::I32, tokens * top_k),
            ("weights", weights, DataType::F32, tokens * top_k),
        ];
        let scales = scales.map(|(scales, _)| ("scales", scales, DataType::F32, tokens * per_row));
        layer.launch(
            &comm,
            &layer.signature(Kind::Dispatch, Q::DATA_TYPE, per_row),
            buffers.into_iter().chain(scales),
            memory.output(),
            &Dispatch {
                layer,
                tokens,
                row_bytes: hidden * size_of::<Q>(),
                scales: per_row,
            },
        )?;
        *pending = (per_row == 0 && comm.target.recording.is_none()).then_some(tokens);
        Ok(Received {
            comm,
            pending,
            layer,
            memory,
            tokens,
            scales: per_row,
            types: PhantomData,
        })
    }
}

impl<T> fmt::Debug for Experts<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Experts")
            .field("shape", &self.layer.shape)
            .finish_non_exhaustive()
    }
}
