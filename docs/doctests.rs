//! Has `cargo test` compile the code in the README and the manual.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme "../README.md"
    architecture "architecture.md"
    c_functions "c-functions.md"
    control "control.md"
    doctor "doctor.md"
    emulator "emulator.md"
    experts "experts.md"
    failures "failures.md"
    fast_paths "fast-paths.md"
    frameworks "frameworks.md"
    from_cudarc "from-cudarc.md"
    installing "installing.md"
    launching "launching.md"
    low_latency "low-latency.md"
    operations "operations.md"
    performance "performance.md"
    recovery "recovery.md"
    servers "servers.md"
    sweep "sweep.md"
    timeline "timeline.md"
    training "training.md"
    variables "variables.md"
}
