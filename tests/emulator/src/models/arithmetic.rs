//! `arithmetic.cuh`. A sum has the kernels' bits, and a norm may differ from theirs in the last.

use half::{bf16, f16};

use crate::boundary::violation;
use crate::cuda::heap::Span;
use crate::cuda::kernel::{Fields, Launch};
use crate::cuda::races::Mode;
use crate::cuda::work::Uses;

pub const VECTOR_BYTES: usize = 16;
pub const THREADS: u32 = 512;

#[derive(Clone, Copy)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    /// A kernel's name ends with its type.
    pub fn of(launch: &Launch) -> Self {
        match launch.name.rsplit('_').next() {
            Some("f32") => Self::F32,
            Some("f16") => Self::F16,
            _ => Self::Bf16,
        }
    }

    /// As `bytes.cuh` numbers them.
    pub fn numbered(number: usize) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16].get(number).copied()
    }

    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            _ => 2,
        }
    }

    pub fn widen(self, bytes: &[u8]) -> Vec<f32> {
        let halves = || bytes.as_chunks().0.iter().copied();
        match self {
            Self::F32 => {
                Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes))
            }
            Self::F16 => Vec::from_iter(halves().map(|half| f16::from_ne_bytes(half).to_f32())),
            Self::Bf16 => Vec::from_iter(halves().map(|half| bf16::from_ne_bytes(half).to_f32())),
        }
    }

    pub fn narrow(self, values: Vec<f32>) -> Vec<u8> {
        let values = values.into_iter();
        match self {
            Self::F32 => Vec::from_iter(values.flat_map(f32::to_ne_bytes)),
            Self::F16 => Vec::from_iter(values.flat_map(|x| f16::from_f32(x).to_ne_bytes())),
            Self::Bf16 => Vec::from_iter(values.flat_map(|x| bf16::from_f32(x).to_ne_bytes())),
        }
    }

    /// Adds in order, and rounds once.
    pub fn sum(self, terms: &[impl AsRef<[u8]>], divisor: usize) -> Vec<u8> {
        let mut totals = self.widen(terms[0].as_ref());
        for term in &terms[1..] {
            (totals.iter_mut().zip(self.widen(term.as_ref())))
                .for_each(|(total, next)| *total += next);
        }
        totals.iter_mut().for_each(|total| *total /= divisor as f32);
        self.narrow(totals)
    }
}

/// A call's output.
pub struct Rows {
    pub x: Span,
    /// The residual and the weight.
    norm: Option<(Span, Span)>,
    eps: f32,
    float: Float,
    /// Each row starts a new one.
    pub vectors: usize,
}

impl Rows {
    pub fn read(launch: &Launch, fields: &mut Fields) -> Self {
        let [x, residual, weight, rows] = [(); 4].map(|()| fields.u64());
        let (float, rows) = (Float::of(launch), rows as usize);
        let row_bytes = fields.u32() * float.size();
        if weight != 0 && launch.block != [THREADS, 1, 1] {
            violation!("{} takes a norm only with {THREADS} threads", launch.name);
        }
        let all_rows = |address| launch.memory(address, rows * row_bytes);
        Self {
            x: all_rows(x),
            norm: (weight != 0).then(|| (all_rows(residual), launch.memory(weight, row_bytes))),
            eps: fields.f32(),
            float,
            vectors: rows * row_bytes.div_ceil(VECTOR_BYTES),
        }
    }

    pub fn uses(&self) -> Uses {
        let norm = |(residual, weight)| [(residual, Mode::Write), (weight, Mode::Read)];
        let norm = self.norm.into_iter().flat_map(norm);
        norm.chain([(self.x, Mode::Write)]).collect()
    }

    /// Writes the ranks' `sum`, or the residual and the norm that come of it.
    pub fn write(&self, sum: &[u8]) {
        let (float, Some((residual, weight))) = (self.float, self.norm) else {
            return self.x.write(sum);
        };
        let added = float.sum(&[sum, &residual.read()[..]], 1);
        residual.write(&added);
        let (mut values, weight) = (float.widen(&added), float.widen(&weight.read()));
        for row in values.chunks_mut(weight.len()) {
            let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            let scale = (squares as f32 / row.len() as f32 + self.eps)
                .sqrt()
                .recip();
            (row.iter_mut().zip(&weight)).for_each(|(value, by)| *value = *value * scale * by);
        }
        self.x.write(&float.narrow(values));
    }
}
