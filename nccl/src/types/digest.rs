//! A hash that every rank computes alike, whichever compiler built it.

/// 128-bit FNV-1a. It tells honest inputs apart; it is no defence against chosen ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Digest(u128);

impl Digest {
    const OFFSET: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(Self::OFFSET).bytes(bytes)
    }

    pub(crate) fn bytes(self, bytes: &[u8]) -> Self {
        let step = |state: u128, &byte| (state ^ u128::from(byte)).wrapping_mul(Self::PRIME);
        Self(bytes.iter().fold(self.0, step))
    }

    pub(crate) fn number(self, number: usize) -> Self {
        self.bytes(&(number as u64).to_le_bytes())
    }

    pub(crate) fn short(self) -> u64 {
        mix(mix(0, self.0 as u64), (self.0 >> 64) as u64)
    }

    pub(crate) fn value(self) -> u128 {
        self.0
    }
}

/// Adds a number to a 64-bit digest, in a few instructions.
#[inline(always)]
pub(crate) fn mix(digest: u64, number: u64) -> u64 {
    let product = u128::from(digest ^ number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// Of a list of lengths. It is never 0.
pub(crate) fn of_lengths(lengths: impl IntoIterator<Item = usize>) -> u32 {
    let digest = (lengths.into_iter()).fold(0, |digest, len| mix(digest, len as u64));
    ((digest >> 32) as u32).max(1)
}
