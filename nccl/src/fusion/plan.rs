//! Which buffers are packed, and where. It depends only on their sizes, so all ranks agree.

use std::ops::Range;

use super::packer::{ALIGNMENT, SCRATCH_BYTES};

/// Above this, copying a buffer twice takes longer than NCCL takes over one more call in a group.
const LARGEST_PACKED: usize = 64 << 10;

/// Below this, launching the two kernels can take longer than the calls that they save.
pub(super) const FEWEST_PACKED: usize = 32;

/// Some buffers that share the scratch memory.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Round {
    /// Counted among the packed buffers.
    pub buffers: Range<usize>,
    pub bytes: usize,
}

#[inline]
pub(super) fn is_small(bytes: usize) -> bool {
    (1..=LARGEST_PACKED).contains(&bytes)
}

/// Packs small buffers of these sizes in order, leaving out a last few that are not worth a round.
pub(super) fn rounds(sizes: impl Iterator<Item = usize>) -> Vec<Round> {
    let mut rounds = Vec::new();
    let mut last = Round {
        buffers: 0..0,
        bytes: 0,
    };
    for size in sizes {
        let mut start = last.bytes.next_multiple_of(ALIGNMENT);
        if start + size > SCRATCH_BYTES {
            let next = last.buffers.end;
            rounds.push(last);
            (last, start) = (
                Round {
                    buffers: next..next,
                    bytes: 0,
                },
                0,
            );
        }
        (last.bytes, last.buffers.end) = (start + size, last.buffers.end + 1);
    }
    rounds.extend((last.buffers.len() >= FEWEST_PACKED).then_some(last));
    rounds
}

// Enough buffers for a round always make one.
const _: () = assert!(FEWEST_PACKED * LARGEST_PACKED <= SCRATCH_BYTES);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::with_cases(64)
        })]

        #[test]
        fn rounds_fit_and_cover_all_but_a_few(sizes in prop::collection::vec(1..=LARGEST_PACKED, 0..1000)) {
            let mut covered = 0;
            for Round { buffers, bytes } in rounds(sizes.iter().copied()) {
                prop_assert_eq!(buffers.start, covered);
                prop_assert!(buffers.len() >= FEWEST_PACKED && bytes <= SCRATCH_BYTES);
                let (last, others) = sizes[buffers.clone()].split_last().unwrap();
                let padded: usize = others.iter().map(|size| size.next_multiple_of(ALIGNMENT)).sum();
                prop_assert_eq!(bytes, padded + last);
                covered = buffers.end;
            }
            prop_assert!(sizes.len() - covered < FEWEST_PACKED);
        }
    }
}
