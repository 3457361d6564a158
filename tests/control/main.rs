//! What the ranks' channel promises: differing calls are caught and right ones are not, failures reach
//! the ranks that they spoil and no others, and the channel itself is no risk.

mod axes;
mod departures;
mod differing;
mod idling;
mod isolated;
mod joining;
mod right;
mod sockets;
mod worlds;

fn main() -> std::process::ExitCode {
    if let Some(status) = isolated::run_if_asked() {
        return status;
    }
    let mut suite = nccl_harness::Suite::new();
    suite.jobs(4);
    for register in [
        differing::register,
        right::register,
        axes::register,
        departures::register,
        idling::register,
        joining::register,
        sockets::register,
        isolated::register,
    ] {
        register(&mut suite);
    }
    suite.run()
}
