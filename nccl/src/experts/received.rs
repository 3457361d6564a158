//! A dispatch that has yet to be combined.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::CudaView;

use super::combine::Combine;
use super::grouping::Grouping;
use super::layer::{Argument, Layer};
use crate::comm::Comm;
use crate::memory::CommBuffer;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::types::buffer::{Buffer, BufferMut, Writable};
use crate::types::element::{DataType, Element};
use crate::types::error::Result;

/// The tokens that a dispatch has brought to this rank's experts. Their results have type `T`, and
/// their rows type `Q`.
///
/// Token `t` of rank `s` always has row `s * max_tokens + t`. A row whose ids are all -1 is not for this
/// rank: it holds junk, and its result is ignored.
///
/// It may be dropped without a combine, if all ranks do so.
#[must_use = "the tokens' results come from `combine`"]
pub struct Received<'a, T, Q = T> {
    pub(super) comm: Comm,
    pub(super) layer: &'a Layer,
    pub(super) memory: &'a mut CommBuffer<u8>,
    pub(super) pending: &'a mut Option<usize>,
    /// This rank's.
    pub(super) tokens: usize,
    /// For each row.
    pub(super) scales: usize,
    pub(super) types: PhantomData<(T, Q)>,
}

impl<'a, T: Element, Q: Element> Received<'a, T, Q> {
    fn view<E: Element>(&self, array: &Range<usize>, len: usize) -> CudaView<'_, E> {
        // SAFETY: any bits are a valid `Element`, and the arrays are aligned.
        let view = unsafe { self.memory.slice(array.clone()).transmute(len) };
        view.expect("the array has room")
    }

    /// A row of `hidden` elements for each of `ranks * max_tokens` tokens.
    pub fn rows(&self) -> CudaView<'_, Q> {
        self.view(
            &self.layer.layout.rows,
            self.layer.rows() * self.layer.shape.hidden,
        )
    }

    /// Each row's scales, after [`dispatch_scaled`](crate::Experts::dispatch_scaled).
    pub fn scales(&self) -> CudaView<'_, f32> {
        self.view(&self.layer.layout.scales, self.layer.rows() * self.scales)
    }

    /// `top_k` for each row, as its rank gave them. An id is -1 unless that expert is on this rank.
    pub fn ids(&self) -> CudaView<'_, i32> {
        self.view(
            &self.layer.layout.ids,
            self.layer.ranks * self.layer.choices(),
        )
    }

    /// The weight for each id, which is 0 where that is -1.
    pub fn weights(&self) -> CudaView<'_, f32> {
        self.view(
            &self.layer.layout.weights,
            self.layer.ranks * self.layer.choices(),
        )
    }

    /// Adds up each token's results from the ranks that it went to, in f32 and in rank order. Collective.
    ///
    /// `y` is laid out as [`rows`](Self::rows), and has the weighted sum of this rank's experts in each.
    /// `out` is as long as the dispatch's `x`. A token that chose no expert gets zeros.
    ///
    /// # Errors
    /// [`Error::Length`](crate::Error::Length) if a buffer has another length, and those of [`Comm::run`].
    #[track_caller]
    pub fn combine(self, y: &impl Buffer<T>, out: &mut impl BufferMut<T>) -> Result<()> {
        self.launch_combine(y, out, None, None)
    }

    /// As [`combine`](Self::combine), and also brings back a number for each choice, such as its weight's
    /// gradient.
    ///
    /// `floats` is laid out as [`weights`](Self::weights), and `floats_out` as the dispatch's `weights`. A
    /// choice gets the number from its expert's rank, or 0 if its id was -1.
    ///
    /// # Errors
    /// As [`combine`](Self::combine).
    #[track_caller]
    pub fn combine_with_floats(
        self,
        y: &impl Buffer<T>,
        floats: &impl Buffer<f32>,
        out: &mut impl BufferMut<T>,
        floats_out: &mut impl BufferMut<f32>,
    ) -> Result<()> {
        let floats = [
            (
                "floats",
                floats.input(),
                DataType::F32,
                self.layer.ranks * self.layer.choices(),
            ),
            (
                "floats_out",
                floats_out.output(),
                DataType::F32,
                self.tokens * self.layer.shape.top_k,
            ),
        ];
        self.launch_combine(y, out, Some(floats), None)
    }

    #[track_caller]
    fn launch_combine<'b>(
        self,
        y: &'b impl Buffer<T>,
        out: &'b mut impl BufferMut<T>,
        floats: Option<[Argument<'b>; 2]>,
        grouping: Option<Grouping<'_>>,
    ) -> Result<()>
    where
        'a: 'b,
    {
        let (layer, tokens, has_floats) = (self.layer, self.tokens, floats.is_some());
        *self.pending = None;
        let kind = layer
            .peer
            .as_ref()
            .map_or(Kind::CombineInMessages, |_| Kind::Combine);
        let rows = grouping.map_or(layer.rows(), |grouping| grouping.capacity);
        let buffers = [
            ("y", y.input(), T::DATA_TYPE, rows * layer.shape.hidden),
            (
                "out",
                out.output(),
                T::DATA_TYPE,
                tokens * layer.shape.hidden,
            ),
        ];
        layer.launch(
            &self.comm,
            &layer.signature(kind, T::DATA_TYPE, has_floats.into()),
            buffers.into_iter().chain(floats.into_iter().flatten()),
            self.memory.output(),
            &Combine {
                layer,
                tokens,
                has_floats,
                grouping,
            },
        )
    }

    /// Copies the rows into `rows`, grouped by expert, as a grouped matrix product takes them.
    ///
    /// Each of this rank's experts gets a row for each choice of it, in the order of ranks and tokens. Its
    /// group starts at a multiple of `alignment` rows, and is padded with zeros. `rows` holds exactly
    /// [`grouped_rows`](crate::Experts::grouped_rows) rows, and what follows the last group is left alone.
    ///
    /// # Errors
    /// If `alignment` is 0, `rows` has another length, or the rows have scales.
    #[track_caller]
    pub fn group(
        self,
        alignment: usize,
        rows: &mut impl BufferMut<Q>,
    ) -> Result<Grouped<'a, T, Q>> {
        self.launch_grouping(alignment, rows, None::<&mut CommBuffer<f32>>)
    }

    /// As [`group`](Self::group), for rows with scales, which it groups alike.
    ///
    /// # Errors
    /// As [`group`](Self::group), or if the rows have no scales.
    #[track_caller]
    pub fn group_scaled(
        self,
        alignment: usize,
        rows: &mut impl BufferMut<Q>,
        scales: &mut impl BufferMut<f32>,
    ) -> Result<Grouped<'a, T, Q>> {
        self.launch_grouping(alignment, rows, Some(scales))
    }

    #[track_caller]
    fn launch_grouping(
        self,
        alignment: usize,
        rows: &mut impl BufferMut<Q>,
        scales: Option<&mut impl BufferMut<f32>>,
    ) -> Result<Grouped<'a, T, Q>> {
        let (layer, origin) = (
            self.layer,
            self.comm.target.state.origin(Kind::GroupRows.name()),
        );
        if scales.is_some() != (self.scales > 0) {
            return Err(origin.invalid(
                "use `group` after `dispatch`, and `group_scaled` after `dispatch_scaled`",
            ));
        }
        let grouping =
            Grouping::new(layer, alignment).map_err(|problem| origin.invalid(problem))?;
        let rows = (
            "rows",
            rows.output(),
            Q::DATA_TYPE,
            grouping.capacity * layer.shape.hidden,
        );
        let scales = scales.map(|scales| {
            (
                "scales",
                scales.output(),
                DataType::F32,
                grouping.capacity * self.scales,
            )
        });
        let signature = Signature {
            peers: Peers::Unknown,
            ..Signature::of(Kind::GroupRows)
        };
        layer.launch(
            &self.comm,
            &signature,
            [rows].into_iter().chain(scales),
            self.memory.output(),
            &grouping,
        )?;
        Ok(Grouped {
            received: self,
            grouping,
        })
    }
}

/// A dispatch whose rows have been [grouped](Received::group) by expert.
#[must_use = "the tokens' results come from `combine`"]
pub struct Grouped<'a, T, Q = T> {
    received: Received<'a, T, Q>,
    grouping: Grouping<'a>,
}

impl<T: Element, Q: Element> Grouped<'_, T, Q> {
    /// The first row of each of this rank's experts, and then the end of the last one's padding.
    pub fn offsets(&self) -> CudaView<'_, i32> {
        let array = &self.received.layer.layout.offsets;
        self.received.view(array, array.len() / 4)
    }

    /// How many rows each has, without its padding.
    pub fn counts(&self) -> CudaView<'_, i32> {
        let array = &self.received.layer.layout.counts;
        self.received.view(array, array.len() / 4)
    }

    /// As [`Received::combine`], from a `y` that is laid out as the grouped rows and is not weighted yet.
    ///
    /// Each rank first adds up a token's results times their weights, in f32 and in the order of its
    /// choices, and rounds that to `T`.
    ///
    /// # Errors
    /// As [`Received::combine`].
    #[track_caller]
    pub fn combine(self, y: &impl Buffer<T>, out: &mut impl BufferMut<T>) -> Result<()> {
        (self.received).launch_combine(y, out, None, Some(self.grouping))
    }
}

impl<T, Q> fmt::Debug for Received<'_, T, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Received")
            .field("shape", &self.layer.shape)
            .finish_non_exhaustive()
    }
}

impl<T, Q> fmt::Debug for Grouped<'_, T, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grouped").field(&self.received).finish()
    }
}
