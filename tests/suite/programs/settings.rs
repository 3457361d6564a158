//! The settings of NCCL that a seed runs under.

use nccl::{CommBuilder, CtaPolicy};
use nccl_harness::fixture::builder;
use nccl_harness::{Layout, Mode, fits_one_host, gpu_count};

use crate::cases::loaded_is_at_least;

/// Consecutive seeds share their settings, since other settings take a new world.
pub const SEEDS_PER_WORLD: u64 = 100;

/// Seeds from here on run with our own kernels, and make many more sums of floats.
pub const LOW_LATENCY_SEEDS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    Default,
    Efficiency,
    Zero,
    ZeroByVariable,
}

/// The lists have lengths with no common factor, so that in time they meet in every way.
fn choose<T: Copy>(seed: u64, choices: &[T]) -> T {
    choices[(seed / SEEDS_PER_WORLD) as usize % choices.len()]
}

pub fn policy(seed: u64) -> Policy {
    use Policy::*;
    choose(seed, &[Default, Zero, Efficiency, ZeroByVariable])
}

/// An NCCL that lacks the seed's policy runs with the default one.
pub fn builder_for(seed: u64) -> CommBuilder {
    match policy(seed) {
        Policy::Efficiency if loaded_is_at_least(27, 3) => {
            builder().cta_policy(CtaPolicy::Efficiency)
        }
        Policy::Zero if loaded_is_at_least(28, 3) => builder().cta_policy(CtaPolicy::Zero),
        _ => builder(),
    }
}

/// `layout` with the seed's variables.
pub fn layout_for(seed: u64, layout: &Layout) -> Layout {
    // LL128 loses data where 128 bytes do not arrive at once, as over PCIe or sockets.
    let stays_in_one_gpu = layout.mode == Mode::Threads && gpu_count() == 1;
    let ll128 = if stays_in_one_gpu {
        "LL128"
    } else {
        "LL,Simple"
    };
    // Only all-reduce has a tree, and from 2.24 the others no longer fall back to the ring.
    let names_functions = loaded_is_at_least(24, 3);
    let tree = if names_functions {
        "Ring;allreduce:Tree"
    } else {
        "Tree"
    };

    let mut layout = layout.clone();
    let protocols = [
        None,
        Some("Simple"),
        Some("LL"),
        Some(ll128),
        Some("Simple"),
    ];
    if let Some(protocol) = choose(seed, &protocols) {
        layout = layout.env("NCCL_PROTO", protocol);
    }
    if let Some(algorithm) = choose(seed, &[None, Some("Ring"), Some(tree)]) {
        layout = layout.env("NCCL_ALGO", algorithm);
    }
    if policy(seed) == Policy::ZeroByVariable {
        layout = layout.env("NCCL_CTA_POLICY", 2);
    }
    // Policy zero means something only within a host, so those seeds are the ones to stay in one.
    let is_zero = matches!(policy(seed), Policy::Zero | Policy::ZeroByVariable);
    let is_low_latency = seed >= LOW_LATENCY_SEEDS;
    if is_low_latency {
        let paths = [
            "one-shot",
            "two-shot",
            "pipelined",
            "direct",
            "one-shot",
            "two-shot",
            "direct",
        ];
        // So that the few default seeds reach every path, on one layout or another.
        let seed = seed + layout.ranks as u64 * SEEDS_PER_WORLD;
        layout = layout.env("NCCL_RS_FORCE_PATH", choose(seed, &paths));
    }
    match layout.mode {
        Mode::Threads => layout,
        Mode::Processes if (is_zero || is_low_latency) && fits_one_host(layout.ranks) => layout
            .env("NCCL_HOSTID", "all-ranks")
            .env("NCCL_MULTI_RANK_GPU_ENABLE", 1),
        Mode::Processes => layout.env("NCCL_HOSTID", "rank-{rank}"),
    }
}
