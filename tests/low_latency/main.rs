//! The library's own kernels: their paths, the fused norm, and reproducible sums.

mod launches;
mod messages;
mod norm;
mod numbers;
mod parts;
mod reproducible;
mod second;
mod set_up;
mod sums;
mod windows;
mod worlds;

fn main() -> std::process::ExitCode {
    let mut suite = nccl_harness::Suite::new();
    sums::register(&mut suite);
    parts::register(&mut suite);
    windows::register(&mut suite);
    norm::register(&mut suite);
    launches::register(&mut suite);
    messages::register(&mut suite);
    reproducible::register(&mut suite);
    second::register(&mut suite);
    set_up::register(&mut suite);
    suite.run()
}
