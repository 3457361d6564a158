//! A seeded dispatch and combine of all ranks, and what must come of it.

use nccl::cudarc::driver::CudaSlice;
use nccl::{Comm, Element, ExpertShape, Received};
use nccl_harness::Result;
use nccl_harness::fixture::{Fixture, assert_same};

use crate::numbers::{Float, bits, values};

#[derive(Clone, Copy)]
pub struct Step {
    pub shape: ExpertShape,
    pub ranks: usize,
    pub seed: usize,
    /// Otherwise each rank has some number, from none to that.
    pub is_full: bool,
}

/// One rank's buffers for a step. `y` is made up beforehand, as if by its experts.
pub struct Buffers<T> {
    pub x: CudaSlice<T>,
    pub ids: CudaSlice<i32>,
    pub weights: CudaSlice<f32>,
    pub y: CudaSlice<T>,
    pub out: CudaSlice<T>,
}

/// Copies of what a dispatch has brought.
pub struct Seen<Q> {
    pub rows: CudaSlice<Q>,
    pub ids: CudaSlice<i32>,
    pub weights: CudaSlice<f32>,
}

impl<Q: Element> Seen<Q> {
    pub fn copy<T: Element>(
        &mut self,
        comm: &Comm,
        received: &Received<'_, T, Q>,
    ) -> nccl::Result<()> {
        comm.stream()
            .memcpy_dtod(&received.rows(), &mut self.rows)?;
        comm.stream().memcpy_dtod(&received.ids(), &mut self.ids)?;
        Ok(comm
            .stream()
            .memcpy_dtod(&received.weights(), &mut self.weights)?)
    }
}

pub fn read<T: Element>(fixture: &Fixture, buffer: &CudaSlice<T>) -> Result<Vec<T>> {
    fixture.between_barriers(|| Ok(fixture.stream.clone_dtoh(buffer)?))
}

impl Step {
    pub fn new(fixture: &Fixture, shape: ExpertShape, seed: usize) -> Self {
        Self {
            shape,
            ranks: fixture.size(),
            seed,
            is_full: false,
        }
    }

    fn random(&self, rank: usize, index: usize) -> usize {
        let mixed =
            ((self.seed << 40 | rank << 32 | index) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize
    }

    pub fn rows(&self) -> usize {
        self.ranks * self.shape.max_tokens
    }

    pub fn tokens(&self, rank: usize) -> usize {
        match (self.is_full, self.random(rank, 1 << 31) % 4) {
            (true, _) | (_, 0) => self.shape.max_tokens,
            (_, 1) => 0,
            _ => self.random(rank, 1 << 30) % (self.shape.max_tokens + 1),
        }
    }

    /// By the seed: any experts, which may repeat; all the last one; or mostly none.
    pub fn ids(&self, rank: usize) -> Vec<i32> {
        let id = |choice| match (self.seed % 4, self.random(rank, choice)) {
            (1, _) => self.shape.experts as i32 - 1,
            (2, random) if random % 8 != 0 => -1,
            (_, random) => (random / 8 % (self.shape.experts + 1)) as i32 - 1,
        };
        (0..self.tokens(rank) * self.shape.top_k).map(id).collect()
    }

    /// So many numbers of a rank's, which differ for each `purpose`.
    pub fn values<T: Float>(&self, purpose: usize, rank: usize, len: usize) -> Vec<T> {
        values((self.seed * 8 + purpose) * 64 + rank, len)
    }

    pub fn x<T: Float>(&self, rank: usize) -> Vec<T> {
        self.values(0, rank, self.tokens(rank) * self.shape.hidden)
    }

    pub fn weights(&self, rank: usize) -> Vec<f32> {
        self.values(1, rank, self.tokens(rank) * self.shape.top_k)
    }

    pub fn y<T: Float>(&self, rank: usize) -> Vec<T> {
        self.values(2, rank, self.rows() * self.shape.hidden)
    }

    pub fn owner(&self, id: i32) -> Option<usize> {
        Some(usize::try_from(id).ok()? / (self.shape.experts / self.ranks))
    }

    /// The id and weight of all choices as `rank` must see them.
    pub fn choices(&self, rank: usize) -> Vec<(i32, f32)> {
        let of_rank = |from| {
            let own = |choice: (i32, f32)| {
                if self.owner(choice.0) == Some(rank) {
                    choice
                } else {
                    (-1, 0.0)
                }
            };
            let all = self.ids(from).into_iter().zip(self.weights(from)).map(own);
            all.chain(std::iter::repeat((-1, 0.0)))
                .take(self.shape.max_tokens * self.shape.top_k)
        };
        (0..self.ranks).flat_map(of_rank).collect()
    }

    /// Lays out every rank's `rows` of `len` as a dispatch does. Those that do not come to `rank` are `None`.
    pub fn received<V: Clone>(
        &self,
        rank: usize,
        len: usize,
        rows: impl Fn(usize) -> Vec<V>,
    ) -> Vec<Option<Vec<V>>> {
        let (all, choices, most) = (
            Vec::from_iter((0..self.ranks).map(rows)),
            self.choices(rank),
            self.shape.max_tokens,
        );
        let row = |(row, choices): (usize, &[(i32, f32)])| {
            (choices.iter().any(|&(id, _)| id != -1))
                .then(|| all[row / most][row % most * len..][..len].to_vec())
        };
        choices
            .chunks(self.shape.top_k)
            .enumerate()
            .map(row)
            .collect()
    }

    /// What a combine gives `rank`, if each rank has `y`.
    pub fn combined<T: Float>(&self, rank: usize, y: impl Fn(usize) -> Vec<T>) -> Vec<T> {
        let (all, hidden) = (Vec::from_iter((0..self.ranks).map(y)), self.shape.hidden);
        let mut out = Vec::new();
        for (token, ids) in self.ids(rank).chunks(self.shape.top_k).enumerate() {
            let owners = (0..self.ranks)
                .filter(|&other| ids.iter().any(|&id| self.owner(id) == Some(other)));
            let first = (rank * self.shape.max_tokens + token) * hidden;
            let sum = |i: usize| {
                owners
                    .clone()
                    .map(|other| all[other][i].widen())
                    .reduce(|sum, term| sum + term)
            };
            out.extend((first..first + hidden).map(|i| T::narrow(sum(i).unwrap_or(0.0))));
        }
        out
    }

    pub fn buffers<T: Float>(&self, fixture: &Fixture) -> Result<Buffers<T>> {
        let rank = fixture.rank();
        Ok(Buffers {
            x: fixture.upload(&self.x(rank))?,
            ids: fixture.upload(&self.ids(rank))?,
            weights: fixture.upload(&self.weights(rank))?,
            y: fixture.upload(&self.y(rank))?,
            out: fixture.upload(&self.x(rank))?,
        })
    }

    pub fn seen<Q: Element>(&self, fixture: &Fixture) -> Result<Seen<Q>> {
        let (stream, choices) = (&fixture.stream, self.rows() * self.shape.top_k);
        let rows = stream.alloc_zeros(self.rows() * self.shape.hidden)?;
        Ok(Seen {
            rows,
            ids: stream.alloc_zeros(choices)?,
            weights: stream.alloc_zeros(choices)?,
        })
    }

    /// That each row which has come is its rank's `sent` one.
    #[track_caller]
    pub fn assert_rows<V: Clone + PartialEq>(
        &self,
        rank: usize,
        found: &[V],
        sent: impl Fn(usize) -> Vec<V>,
    ) {
        let len = found.len() / self.rows();
        for (row, (found, expected)) in found
            .chunks(len)
            .zip(self.received(rank, len, sent))
            .enumerate()
        {
            assert!(
                expected.is_none_or(|it| it == found),
                "seed {}, row {row}",
                self.seed
            );
        }
    }

    #[track_caller]
    pub fn assert_choices<Q>(&self, fixture: &Fixture, seen: &Seen<Q>) -> Result {
        let found = read(fixture, &seen.ids)?
            .into_iter()
            .zip(read(fixture, &seen.weights)?);
        assert_same(&Vec::from_iter(found), &self.choices(fixture.rank()));
        Ok(())
    }

    #[track_caller]
    pub fn assert_out<T: Float>(&self, fixture: &Fixture, out: &CudaSlice<T>) -> Result {
        let expected = self.combined::<T>(fixture.rank(), |rank| self.y(rank));
        assert_same(
            &bits(&read(fixture, out)?[..expected.len()]),
            &bits(&expected),
        );
        Ok(())
    }
}
