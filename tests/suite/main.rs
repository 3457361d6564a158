//! Operations, groups and communicators, on GPUs or the emulator.
//!
//! A wait that makes no progress fails after 15 seconds. Set `NCCL_RS_TIMEOUT` to more, in whole
//! seconds, under a tool such as compute-sanitizer.

mod bad_input;
mod bad_streams;
mod c_functions;
mod cases;
mod connecting;
mod front_page;
mod groups;
mod hardware;
mod history;
mod host_values;
mod joining;
mod known_faults;
mod mesh;
mod modes;
mod moving;
mod nan;
mod nccl_failures;
mod old_versions;
mod options;
mod ordering;
mod programs;
mod raw;
mod splitting;
mod threads;
mod two_threads;

fn main() -> std::process::ExitCode {
    if let Some(status) = front_page::run_if_asked() {
        return status;
    }
    let mut suite = nccl_harness::Suite::new();
    // Cases that make more communicators come last, since each takes some of a GPU's queues.
    for register in [
        c_functions::register,
        front_page::register,
        programs::register,
        bad_input::register,
        bad_streams::register,
        groups::register,
        host_values::register,
        moving::register,
        nan::register,
        threads::register,
        ordering::register,
        raw::register,
        splitting::register,
        mesh::register,
        connecting::register,
        history::register,
        two_threads::register,
        options::register,
        modes::register,
        joining::register,
        old_versions::register,
        nccl_failures::register,
        hardware::register,
        known_faults::register,
    ] {
        register(&mut suite);
    }
    suite.run()
}
