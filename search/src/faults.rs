//! The releases of NCCL that can give wrong data, by NVIDIA's release notes.

use crate::Version;

/// The first release with the fault, the first without it, and when it shows.
const DATA_FAULTS: [(Version, Version, &str); 5] = [
    (
        Version::OLDEST_SUPPORTED,
        Version::new(2, 15, 5),
        "when its LL128 protocol meets a buffer that is not aligned to 16 bytes",
    ),
    (
        Version::new(2, 18, 1),
        Version::new(2, 18, 3),
        "between hosts that have a network card for each GPU, and with CollNet",
    ),
    (
        Version::new(2, 27, 3),
        Version::new(2, 30, 3),
        "in windows, when a buffer or a rank's part of it is not aligned to 4 bytes",
    ),
    (
        Version::new(2, 28, 3),
        Version::new(2, 28, 7),
        "in windows, when collectives are grouped or their size is no multiple of 8 bytes",
    ),
    (
        Version::new(2, 28, 3),
        Version::new(2, 30, 7),
        "in windows, from Hopper on, when a collective reads what the kernel just before it wrote",
    ),
];

impl Version {
    /// This release's known faults that give wrong data: when each shows, and the release that fixes it.
    pub fn data_faults(self) -> impl Iterator<Item = (&'static str, Version)> {
        DATA_FAULTS
            .into_iter()
            .filter(move |(first, fixed, _)| (*first..*fixed).contains(&self))
            .map(|(_, fixed, when)| (when, fixed))
    }
}
