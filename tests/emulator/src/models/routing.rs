//! `routing.cuh`.

use super::arithmetic::Float;
use crate::cuda::heap::Span;
use crate::cuda::kernel::{Fields, Launch};

pub fn numbers(bytes: &[u8]) -> Vec<i32> {
    Vec::from_iter(bytes.as_chunks().0.iter().copied().map(i32::from_ne_bytes))
}

pub fn bytes(numbers: &[i32]) -> Vec<u8> {
    Vec::from_iter(numbers.iter().flat_map(|number| number.to_ne_bytes()))
}

/// One of a span's equal parts of `len` bytes.
pub fn part(all: Span, index: usize, len: usize) -> Span {
    assert!((index + 1) * len <= all.len);
    Span {
        address: all.address + (index * len) as u64,
        len,
        ..all
    }
}

pub struct Routing {
    /// They are empty but in a dispatch.
    pub ids: Span,
    pub weights: Span,
    pub sent_ids: Span,
    pub received_ids: Span,
    pub received_weights: Span,
    /// Of those two.
    pub addresses: [u64; 2],
    bad_id: Span,
    pub tokens: usize,
    pub max_tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Routing {
    pub fn read(launch: &Launch, fields: &mut Fields) -> Self {
        let [
            ids,
            weights,
            sent_ids,
            received_ids,
            received_weights,
            bad_id,
        ] = [(); 6].map(|()| fields.u64());
        let [tokens, max_tokens, top_k, experts_each, rank, ranks] = [(); 6].map(|()| fields.u32());
        let of = |address, tokens| {
            launch.memory(address, if address == 0 { 0 } else { 4 * tokens * top_k })
        };
        Self {
            ids: of(ids, tokens),
            weights: of(weights, tokens),
            sent_ids: of(sent_ids, max_tokens),
            received_ids: of(received_ids, ranks * max_tokens),
            received_weights: of(received_weights, ranks * max_tokens),
            addresses: [received_ids, received_weights],
            bad_id: launch.memory(bad_id, 8),
            tokens,
            max_tokens,
            top_k,
            experts: experts_each * ranks,
            rank,
            ranks,
        }
    }

    pub fn owner(&self, id: i32) -> Option<usize> {
        let id = usize::try_from(id).ok().filter(|&id| id < self.experts)?;
        Some(id / (self.experts / self.ranks))
    }

    /// Checks and keeps the program's ids. Returns them and the bits of their weights, for `max_tokens`.
    pub fn send_choices(&self) -> [Vec<i32>; 2] {
        let (mut ids, mut weights) = (numbers(&self.ids.read()), numbers(&self.weights.read()));
        for (choice, (id, weight)) in ids.iter_mut().zip(&mut weights).enumerate() {
            if self.owner(*id).is_none() {
                if *id != -1 {
                    self.bad_id
                        .write(&bytes(&[*id, (choice / self.top_k + 1) as i32]));
                }
                (*id, *weight) = (-1, 0);
            }
        }
        ids.resize(self.max_tokens * self.top_k, -1);
        weights.resize(ids.len(), 0);
        self.sent_ids.write(&bytes(&ids));
        [ids, weights]
    }

    /// The choices as `rank` is to see them.
    pub fn only_of(&self, rank: usize, [ids, weights]: &[Vec<i32>; 2]) -> [Vec<u8>; 2] {
        [(ids, -1), (weights, 0)].map(|(values, absent)| {
            let keep = |(&id, &value)| {
                if self.owner(id) == Some(rank) {
                    value
                } else {
                    absent
                }
            };
            bytes(&Vec::from_iter(ids.iter().zip(values).map(keep)))
        })
    }

    /// Which of the tokens that `ids` are for go to `rank`.
    pub fn tokens_for(&self, rank: usize, ids: &[i32]) -> Vec<usize> {
        let is_its = |token: &usize| {
            ids[token * self.top_k..][..self.top_k]
                .iter()
                .any(|&id| self.owner(id) == Some(rank))
        };
        (0..ids.len() / self.top_k).filter(is_its).collect()
    }
}

pub struct Matrix {
    pub from: u64,
    pub through: u64,
    pub to: u64,
    pub row_bytes: usize,
    pub float: Option<Float>,
}

impl Matrix {
    pub fn read(fields: &mut Fields) -> Self {
        let [from, through, to] = [(); 3].map(|()| fields.u64());
        Self {
            from,
            through,
            to,
            row_bytes: fields.u32(),
            float: Float::numbered(fields.u32()),
        }
    }

    /// So many rows at `address`, or none if that is null.
    pub fn rows(&self, launch: &Launch, address: u64, rows: usize) -> Span {
        launch.memory(
            address,
            if address == 0 {
                0
            } else {
                rows * self.row_bytes
            },
        )
    }
}
