//! The protocol's version, and the two messages between a client and the server.
//!
//! A hello, and the first `Reply::BYTES` of a reply, have the same layout in every version. That is
//! how ranks of different releases can refuse each other, so only what follows them may change.

use crate::launch::comparison::{Comparison, TEXT_BYTES};
use crate::types::launch_error::MissingRanks;
use crate::types::unique_id::UniqueId;

/// Eight letters, to be changed with anything that ranks tell each other, here or after they have met.
pub(super) const PROTOCOL: &str = "proto-04";

pub(crate) const PADDED_BYTES: usize = 2048;

/// `text` in exactly `PADDED_BYTES`, which end with the protocol.
pub(crate) fn padded(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(PADDED_BYTES - PROTOCOL.len(), 0);
    [&bytes, PROTOCOL.as_bytes()].concat()
}

/// `None` under another protocol.
pub(crate) fn unpadded(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?.strip_suffix(PROTOCOL)?;
    Some(text.trim_end_matches('\0'))
}

/// What a client sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    /// Random, so that a reply that quotes it cannot be an old one.
    pub nonce: u128,
    /// A digest of the ranks that the client expects, or `None` if it has another protocol.
    pub members: Option<u64>,
    pub rank: usize,
    pub size: usize,
}

impl Hello {
    pub const BYTES: usize = 40;

    pub fn encode(&self) -> Vec<u8> {
        let numbers = words([self.rank, self.size]);
        [
            &self.nonce.to_le_bytes()[..],
            PROTOCOL.as_bytes(),
            &self.members.unwrap_or(0).to_le_bytes(),
            &numbers,
        ]
        .concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (nonce, rest) = bytes.split_first_chunk()?;
        let (protocol, rest) = rest.split_at_checked(PROTOCOL.len())?;
        let (members, rest) = rest.split_first_chunk()?;
        let [rank, size] = numbers(rest)[..] else {
            return None;
        };
        let hello = Self {
            nonce: u128::from_le_bytes(*nonce),
            members: (protocol == PROTOCOL.as_bytes()).then_some(u64::from_le_bytes(*members)),
            rank,
            size,
        };
        (bytes.len() == Self::BYTES && rank < size).then_some(hello)
    }
}

/// The server's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Id(UniqueId),
    Missing(MissingRanks),
    Duplicate {
        rank: usize,
    },
    SizeMismatch {
        rank: usize,
        expected: usize,
        actual: usize,
    },
    NoId {
        server: usize,
    },
    LeftOut,
    MembersDiffer {
        rank: usize,
    },
    /// The server expected other members than this client, and has given up.
    GaveUp {
        server: usize,
    },
}

impl Reply {
    pub const BYTES: usize = 129;
    pub const MOST_BYTES: usize = Self::BYTES + PROTOCOL.len() + TEXT_BYTES;

    pub fn encode(&self, comparison: &Comparison) -> Vec<u8> {
        [&self.head(), PROTOCOL.as_bytes(), comparison.0.as_bytes()].concat()
    }

    /// All that a client of another protocol is sent.
    pub fn refusal(server: usize) -> Vec<u8> {
        Self::NoId { server }.head()
    }

    fn head(&self) -> Vec<u8> {
        let (tag, body) = match *self {
            Self::Id(ref id) => (1, id.as_bytes().to_vec()),
            Self::Missing(ref missing) => {
                let count = missing.count().unwrap_or(0);
                (2, words([&[count], missing.lowest()].concat()))
            }
            Self::Duplicate { rank } => (3, words([rank])),
            Self::SizeMismatch {
                rank,
                expected,
                actual,
            } => (4, words([rank, expected, actual])),
            Self::NoId { server } => (5, words([server])),
            Self::LeftOut => (6, Vec::new()),
            Self::MembersDiffer { rank } => (7, words([rank])),
            Self::GaveUp { server } => (8, words([server])),
        };
        let mut bytes = [vec![tag], body].concat();
        bytes.resize(Self::BYTES, 0);
        bytes
    }

    /// `None` under another protocol.
    pub fn decode(bytes: &[u8]) -> Option<(Self, Comparison)> {
        let (&[tag, body @ ..], rest) = bytes.split_first_chunk::<{ Self::BYTES }>()?;
        let comparison = str::from_utf8(rest).ok()?.strip_prefix(PROTOCOL)?;
        let numbers = numbers(&body);
        let first = numbers[0];
        let reply = match tag {
            1 => Self::Id(UniqueId::from_bytes(body)),
            2 => Self::Missing(MissingRanks::new(first, numbers.into_iter().skip(1))),
            3 => Self::Duplicate { rank: first },
            4 => Self::SizeMismatch {
                rank: first,
                expected: numbers[1],
                actual: numbers[2],
            },
            5 => Self::NoId { server: first },
            6 => Self::LeftOut,
            7 => Self::MembersDiffer { rank: first },
            8 => Self::GaveUp { server: first },
            _ => return None,
        };
        Some((reply, Comparison(comparison.to_owned())))
    }
}

fn words(numbers: impl IntoIterator<Item = usize>) -> Vec<u8> {
    numbers
        .into_iter()
        .flat_map(|number| (number as u32).to_le_bytes())
        .collect()
}

fn numbers(bytes: &[u8]) -> Vec<usize> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word) as usize)
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    fn any_reply() -> impl Strategy<Value = Reply> {
        let rank = || 0..i32::MAX as usize;
        prop_oneof![
            any::<[u8; 128]>().prop_map(|bytes| Reply::Id(UniqueId::from_bytes(bytes))),
            vec(rank(), 0..50)
                .prop_map(|ranks| Reply::Missing(MissingRanks::new(ranks.len(), ranks))),
            rank().prop_map(|rank| Reply::Duplicate { rank }),
            (rank(), rank(), rank()).prop_map(|(rank, expected, actual)| Reply::SizeMismatch {
                rank,
                expected,
                actual
            }),
            rank().prop_map(|server| Reply::NoId { server }),
            Just(Reply::LeftOut),
            rank().prop_map(|rank| Reply::MembersDiffer { rank }),
            rank().prop_map(|server| Reply::GaveUp { server }),
        ]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_hello_reads_back_if_its_rank_is_in_range(nonce: u128, members: u64, rank: u32, size: u32) {
            let hello = Hello { nonce, members: Some(members), rank: rank as usize, size: size as usize };
            prop_assert_eq!(Hello::decode(&hello.encode()), (rank < size).then_some(hello));
        }

        #[test]
        fn a_reply_reads_back(reply in any_reply(), comparison in ".*".prop_map(Comparison)) {
            prop_assert_eq!(Reply::decode(&reply.encode(&comparison)), Some((reply, comparison)));
        }

        #[test]
        fn junk_is_no_message(bytes in vec(0..10u8, 140)) {
            for length in 0..bytes.len() {
                prop_assert!(length == Hello::BYTES || Hello::decode(&bytes[..length]).is_none());
                prop_assert!(Reply::decode(&bytes[..length]).is_none());
            }
        }

        #[test]
        fn any_list_of_missing_ranks_can_be_shown(body: [u8; 128]) {
            let Some((Reply::Missing(missing), _)) = Reply::decode(&[&[2], &body[..], PROTOCOL.as_bytes()].concat()) else { unreachable!() };
            prop_assert!(missing.to_string().contains("rank"));
        }
    }
}
