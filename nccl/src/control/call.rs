//! What the ranks must agree on in one call, and how it reads when they do not.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::word::Word;
use crate::operations::signature::{Kind, Peers, Signature};
use crate::types::digest::{Digest, mix};
use crate::types::element::DataType;

/// The program's name for what a call is for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Label {
    text: String,
    digest: u64,
}

impl Label {
    const SHOWN: usize = 200;

    pub(crate) fn new(text: &str) -> Arc<Self> {
        Arc::new(Self {
            text: text.chars().take(Self::SHOWN).collect(),
            digest: Digest::of(text.as_bytes()).short(),
        })
    }
}

/// Where a buffer lies among the memory that NCCL knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    #[default]
    Plain,
    /// At that byte, which only checking mode compares.
    Registered(u64),
    /// In the window of that number, at that byte.
    Window(u32, u64),
    /// Anywhere in it, for a buffer that the peers do not use.
    InWindow(u32),
    /// Anywhere in either, for a message that is not copied.
    Direct,
}

impl Place {
    /// It is 0 for plain memory.
    pub(crate) fn digest(self) -> u64 {
        match self {
            Self::Plain => 0,
            Self::Registered(_) => 1,
            Self::Direct => 2,
            Self::Window(number, byte) => mix(mix(0, number.into()), byte),
            Self::InWindow(number) => mix(1, number.into()),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => f.write_str("plain memory"),
            Self::Registered(byte) => write!(f, "registered memory at byte {byte}"),
            Self::Window(number, byte) => write!(f, "window {number} at byte {byte}"),
            Self::InWindow(number) => write!(f, "window {number}"),
            Self::Direct => f.write_str("registered memory, with zero copies"),
        }
    }
}

/// A collective, or one end of a message.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub signature: Signature,
    pub location: &'static Location<'static>,
    pub label: Option<Arc<Label>>,
    /// Of the first and last buffer that all ranks have.
    pub places: [Place; 2],
    /// A digest of the layouts of its buckets, or 0.
    pub layout: u32,
    /// How many other collectives of its group NCCL is given with it, or overtake its messages.
    pub company: u32,
    /// Of a message.
    pub elements: Option<usize>,
    /// Of a message: the [collectives](super::crossings) that have used its connection before.
    pub crossings: u32,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(
        signature: &Signature,
        location: &'static Location<'static>,
        label: Option<Arc<Label>>,
    ) -> Self {
        Self {
            signature: *signature,
            location,
            label,
            places: [Place::Plain; 2],
            layout: 0,
            company: 0,
            elements: None,
            crossings: 0,
        }
    }

    #[inline(always)]
    pub(super) fn word(&self) -> Word {
        let signature = &self.signature;
        let data_type = signature.data_type.unwrap_or(DataType::U8);
        let mut digest = self.label.as_ref().map_or(0, |label| label.digest);
        if !matches!(self.places, [Place::Plain, Place::Plain]) {
            digest = (self.places.iter()).fold(digest, |digest, place| mix(digest, place.digest()));
        }
        if let Some(elements) = self.elements {
            let class = match signature.kind {
                Kind::SendBytes | Kind::RecvBytes => 1,
                _ => 2 + u64::from(signature.is_collective()),
            };
            let detail = match data_type {
                DataType::U8 => 0,
                other => other as u32 + 1,
            };
            let bytes = (elements * data_type.size()) as u64;
            return Word::new(
                mix(mix(digest, class | u64::from(self.crossings) << 2), bytes),
                detail,
            );
        }
        let kind = match signature.kind {
            Kind::AllReduceScalars => Kind::AllReduceScalar,
            kind => kind,
        };
        let root = match signature.peers {
            Peers::Root(root) => root as u64,
            _ => 0,
        };
        // Three letters tell the operators apart.
        let operator = signature
            .operator
            .and_then(|name| name.as_bytes().first_chunk());
        let [a, b, c] = operator.copied().unwrap_or_default();
        let small = [kind as u8, data_type as u8, a, b, c, 0, 0, 0];
        let parts = [
            (
                u64::from_le_bytes(small) | root << 40,
                0x8cb9_2ba7_2f3d_8dd7,
            ),
            (signature.count.unwrap_or(0) as u64, 0xa076_1d64_78bd_642f),
            (
                u64::from(signature.row_len) | u64::from(signature.lengths) << 32,
                0xe703_7ed1_a0b4_28db_u64,
            ),
        ];
        // The products do not wait for each other, as a chain of mixes would.
        let sum = parts
            .into_iter()
            .fold(self.company.into(), |sum, (part, odd)| {
                part.wrapping_mul(odd).wrapping_add(sum)
            });
        Word::new(mix(digest, sum), self.layout)
    }

    /// All that must be equal, in words.
    pub(crate) fn what(&self) -> String {
        let (signature, [first, last]) = (&self.signature, self.places);
        let mut text = signature.to_string();
        if let Some(elements) = self.elements.filter(|_| signature.is_collective()) {
            text += &format!(" with {elements} elements between these two ranks");
        } else if matches!(
            signature.kind,
            Kind::Dispatch | Kind::Combine | Kind::CombineInMessages
        ) {
            text += &format!(" on the `Experts` and scales #{:08x}", signature.lengths);
        } else if signature.lengths != 0 {
            text += &format!(" of parts #{:08x}", signature.lengths);
        }
        if self.layout != 0 {
            text += &format!(" on a bucket of layout #{:08x}", self.layout);
        }
        if first != last {
            text += &format!(" in {first} and {last}");
        } else if first != Place::Plain {
            text += &format!(" in {first}");
        }
        if self.company != 0 {
            text += &format!(" in a group of {} collectives", self.company + 1);
        }
        if let Some(label) = &self.label {
            text += &format!(" labelled {:?}", label.text);
        }
        text
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.what(), self.location)?;
        match self.crossings {
            0 => Ok(()),
            count => write!(f, ", after {count} of the collectives that send messages"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::types::reduction::ReduceOp::*;
    use crate::types::reduction::{Operator, PreMulSum};

    #[test]
    fn calls_that_differ_in_anything_have_different_words() {
        let operators = [Sum, Prod, Min, Max, Avg].map(Operator::Plain);
        let (mut words, mut calls) = (HashSet::new(), 0);
        for operator in operators.into_iter().chain([PreMulSum(2.0_f32).into()]) {
            for number in 0..3 * 2 * 2 * 4 * 16 {
                let signature = Signature {
                    operator: Some(operator.name()),
                    peers: Peers::Root(number % 3),
                    data_type: Some([DataType::F32, DataType::U32][number / 3 % 2]),
                    lengths: (number / 6 % 2) as u32,
                    count: Some((number / 12 % 4) << (number / 48 * 2) | 1 << 40 << (number / 48)),
                    ..Signature::of(Kind::Reduce)
                };
                words.insert(Call::new(&signature, Location::caller(), None).word().0);
                calls += 1;
            }
        }
        assert_eq!(words.len(), calls);
    }
}
