//! The sizes of a layer of experts, and where its parts lie in memory.

use std::ops::Range;

use crate::peer::{COUNTERS_BYTES, STRIPE_BYTES, WARP, packet_bytes};
use crate::types::element::DataType;
use crate::types::paths::VECTOR_BYTES;

const MOST_CHOICES: usize = 16;

/// The kernels count choices and a row's bytes in 31 bits, with room to spare.
pub(super) const MOST: usize = 1 << 30;

/// The fewest elements of a row that share a scale.
pub(super) const SMALLEST_BLOCK: usize = 16;

/// What all ranks agree on for a layer of [`Experts`](crate::Experts).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertShape {
    /// How many there are on all ranks together. The ranks hold equal runs of them, in rank order.
    pub experts: usize,
    /// How many a token chooses, from 1 to 16.
    pub top_k: usize,
    /// The length of a token's row.
    pub hidden: usize,
    /// The most tokens that one rank dispatches at once.
    pub max_tokens: usize,
}

/// The bytes of each array. All but `sent_ids`, `counts` and `offsets` are for all ranks' tokens.
#[derive(Clone)]
pub(super) struct Layout {
    /// Of packets, which come first. It is 0 unless the layer is small enough for them.
    pub slots: usize,
    pub counters: Range<usize>,
    pub rows: Range<usize>,
    pub scales: Range<usize>,
    pub ids: Range<usize>,
    pub weights: Range<usize>,
    /// What a combine brings back.
    pub results: Range<usize>,
    pub returned_floats: Range<usize>,
    pub sent_ids: Range<usize>,
    pub places: Range<usize>,
    pub counts: Range<usize>,
    pub offsets: Range<usize>,
}

impl Layout {
    pub(super) fn bytes(&self) -> usize {
        self.offsets.end
    }
}

impl ExpertShape {
    fn problem(&self, data_type: DataType, ranks: usize) -> Option<String> {
        let &Self {
            experts,
            top_k,
            hidden,
            max_tokens,
        } = self;
        let choices = max_tokens.saturating_mul(top_k).saturating_mul(ranks);
        Some(if data_type.kernel_index().is_none() {
            format!(
                "experts take f32, f16 or bf16, not {data_type}. For FP8 rows, use `dispatch_scaled`"
            )
        } else if !(1..=MOST).contains(&experts) || !experts.is_multiple_of(ranks) {
            format!(
                "`experts` is {experts}, but must be a multiple of the {ranks} ranks, up to {MOST}"
            )
        } else if !(1..=MOST_CHOICES).contains(&top_k) {
            format!("`top_k` is {top_k}, but must be from 1 to {MOST_CHOICES}")
        } else if !(1..=MOST / data_type.size()).contains(&hidden) {
            format!(
                "`hidden` is {hidden}, but must be from 1 to {}",
                MOST / data_type.size()
            )
        } else if !(1..=MOST).contains(&choices) {
            format!(
                "`max_tokens` is {max_tokens}, but must be from 1 to {}",
                MOST / top_k / ranks
            )
        } else {
            return None;
        })
    }

    /// The layer takes packets if all ranks together send at most `most_in_packets` bytes.
    pub(super) fn layout(
        &self,
        data_type: DataType,
        ranks: usize,
        most_in_packets: usize,
    ) -> Result<Layout, String> {
        if let Some(problem) = self.problem(data_type, ranks) {
            return Err(problem);
        }
        // An FP8 row and its scales take at most one vector more than a row of results.
        let vectors =
            (self.hidden * data_type.size()).div_ceil(STRIPE_BYTES) * WARP + 1 + self.top_k;
        let rows = ranks * self.max_tokens;
        let slots = match rows * vectors * VECTOR_BYTES <= most_in_packets {
            true => (self.max_tokens * vectors).next_multiple_of(WARP),
            false => 0,
        };
        let mut end = packet_bytes(slots, ranks);
        let mut next = |bytes: usize| {
            let start = end.next_multiple_of(256);
            end = start + bytes;
            start..end
        };
        let (row_bytes, choice_bytes) =
            (rows * self.hidden * data_type.size(), 4 * rows * self.top_k);
        Ok(Layout {
            slots,
            counters: next(COUNTERS_BYTES),
            rows: next(row_bytes),
            scales: next(4 * rows * self.hidden.div_ceil(SMALLEST_BLOCK)),
            ids: next(choice_bytes),
            weights: next(choice_bytes),
            results: next(row_bytes),
            returned_floats: next(choice_bytes),
            sent_ids: next(choice_bytes / ranks),
            places: next(choice_bytes),
            counts: next(4 * self.experts / ranks),
            offsets: next(4 * (self.experts / ranks + 1)),
        })
    }
}
