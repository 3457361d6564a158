//! What the property tests of messages and variables share.

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(128),
        failure_persistence: None,
        ..Config::default()
    }
}
