//! Reasons that many tests give for not running somewhere. `gpu-suite` counts tests by reason.

/// For tests of `nccl-emulator`.
pub const TESTS_THE_EMULATOR: &str = "it tests the emulator itself";
/// For failed calls, held streams and the like.
pub const INJECTS: &str = "it injects a failure or a delay through the emulator";
/// For `NCCL_EMULATOR_VERSION`.
pub const OTHER_RELEASE: &str = "the emulator plays another release of NCCL for it";
/// For a spare GPU, one for each rank, NVSwitch, or none at all.
pub const OTHER_MACHINE: &str = "it counts on the number or kind of the emulator's GPUs";
/// For races and uses of freed memory.
pub const EMULATOR_JUDGES: &str = "only the emulator reliably shows the mistake that it looks for";
/// For leaks of GPU memory.
pub const FREE_MEMORY: &str = "it reads the GPU's free memory, which others on a real one change";
/// For rendezvous, parsing and refusals.
pub const HOST_ONLY: &str = "it tests host code that is the same with a GPU";
/// For cases that make communicators or worlds of their own, or very many calls.
pub const SLOW: &str = "it takes seconds on a GPU, and is left out to save time";
/// For host values, checking mode's comparisons and the like.
pub const PAGEABLE: &str =
    "it copies from pageable memory, which can deadlock threads that share a GPU";
/// For a layout of one rank.
pub const NO_PEER: &str = "it needs a second rank";
