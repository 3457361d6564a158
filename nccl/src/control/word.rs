//! A call as one number, which ranks compare.

use serde::{Deserialize, Serialize};

/// A digest of what must be equal, and a *detail* that may be left open: a message's type, or a
/// bucket's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Word(pub u64);

impl Word {
    pub const BITS: u32 = 52;
    const DETAIL: u64 = (1 << 22) - 1;

    /// A `detail` of 0 matches any.
    #[inline]
    pub fn new(digest: u64, detail: u32) -> Self {
        let detail = (u64::from(detail) & Self::DETAIL).max((detail != 0).into());
        Self(digest >> (64 - Self::BITS) & !Self::DETAIL | detail)
    }

    /// What both stand for, unless they differ.
    #[inline]
    pub fn merge(self, other: Self) -> Option<Self> {
        let is_open = |word: Self| word.0 & Self::DETAIL == 0;
        let may_differ = match is_open(self) || is_open(other) {
            true => Self::DETAIL,
            false => 0,
        };
        ((self.0 ^ other.0) & !may_differ == 0).then_some(Self(self.0 | other.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_open_detail_matches_another() {
        let (open, one, two) = (Word::new(!0, 0), Word::new(!0, 1), Word::new(!0, 2));
        assert_eq!((open.merge(one), two.merge(open)), (Some(one), Some(two)));
        assert_eq!(one.merge(two), None);
        assert_eq!(open.merge(Word::new(0, 0)), None);
        assert_eq!(
            Word::new(0, Word::DETAIL as u32 + 1).merge(Word::new(0, 7)),
            None
        );
    }
}
