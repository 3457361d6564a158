//! One row of a table: an operation at a size, and where its data lies.

use std::ops::Range;

use nccl::{AllReducePath, AllReducePaths};

use crate::collective::Collective;
use crate::number::{Number, Operator};

/// A rank's part of a buffer is a multiple of so many bytes.
pub const PART_UNIT: usize = 16;

/// Everything about an operation but its size.
#[derive(Clone, Copy, PartialEq)]
pub struct Variant {
    pub collective: Collective,
    pub number: Number,
    pub operator: Option<Operator>,
    pub root: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    OutOfPlace,
    /// In the receive buffer alone.
    InPlace,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    pub variant: Variant,
    pub ranks: usize,
    /// The count that NCCL is given.
    pub count: usize,
}

impl Case {
    /// The largest case within `bytes`. Parts are rounded down, so it can be empty.
    pub fn new(variant: Variant, ranks: usize, bytes: usize) -> Self {
        let counted = if variant.collective.is_divided() {
            bytes / ranks / PART_UNIT * PART_UNIT
        } else {
            bytes
        };
        let count = counted / variant.number.size();
        Self {
            variant,
            ranks,
            count,
        }
    }

    /// The code that runs it, if this crate has kernels for such a collective.
    pub fn path(&self, paths: &AllReducePaths) -> Option<AllReducePath> {
        let (data_type, len) = (self.variant.number.data_type(), self.len());
        let op = self.variant.operator.and_then(Operator::plain);
        let path = match self.variant.collective {
            Collective::AllReduce => op.map(|op| paths.path(data_type, len, op)),
            Collective::ReduceScatter => op.map(|op| paths.reduce_scatter_path(data_type, len, op)),
            Collective::AllGather => Some(paths.all_gather_path(data_type, len)),
            _ => return None,
        };
        Some(path.unwrap_or(AllReducePath::Nccl))
    }

    /// The elements of the larger buffer.
    pub fn len(&self) -> usize {
        if self.variant.collective.is_divided() {
            self.count * self.ranks
        } else {
            self.count
        }
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.variant.number.size()
    }

    /// The elements that `rank` sends, within the buffer that holds them.
    pub fn sent(&self, rank: usize, place: Place) -> Range<usize> {
        self.span(self.variant.collective.sends_a_part(), rank, place)
    }

    /// The elements of the receive buffer that `rank` receives.
    pub fn received(&self, rank: usize, place: Place) -> Range<usize> {
        self.span(self.variant.collective.receives_a_part(), rank, place)
    }

    fn span(&self, is_part: bool, rank: usize, place: Place) -> Range<usize> {
        match (is_part, place) {
            (false, _) => 0..self.len(),
            (true, Place::OutOfPlace) => 0..self.count,
            (true, Place::InPlace) => rank * self.count..(rank + 1) * self.count,
        }
    }

    /// The byte at which operation number `turn` starts. Moving on defeats the caches.
    pub fn offset(&self, turn: usize, capacity: usize) -> usize {
        let places = capacity.checked_div(self.bytes()).unwrap_or(1);
        turn % places * self.bytes()
    }
}
