//! The sweep's flags and output, tried on the built program.

mod flags;
mod nccl_tests;
mod outputs;
mod placement;
mod results;
mod split;
mod sweep;

const FEW_ON_A_GPU: &str = "a sweep takes seconds to start on a GPU, so only broad tests run there";

fn main() -> std::process::ExitCode {
    let mut suite = nccl_harness::Suite::new();
    flags::register(&mut suite);
    nccl_tests::register(&mut suite);
    outputs::register(&mut suite);
    placement::register(&mut suite);
    results::register(&mut suite);
    split::register(&mut suite);
    suite.run()
}
