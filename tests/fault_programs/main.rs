//! Programs with a fault at a random point, which check that no wait says `Ok` for wrong data.
//!
//! They use only the public API. `CONTRIBUTING.md` describes them, and lists the variables.

mod calls;
mod comms;
mod examples;
mod generate;
mod program;
mod rank;
mod reference;
mod search;
mod verdict;

use nccl_harness::{Suite, fits_one_host};

fn main() -> std::process::ExitCode {
    let mut suite = Suite::new();
    suite.script(rank::SCRIPT, rank::script);
    let mut test = |name: &str, body: Box<dyn Fn() -> nccl_harness::Result + Send + Sync>| {
        let reason = "this NCCL does not let the ranks of one host share a GPU";
        (suite.test(name, body)).not_if(reason, || !fits_one_host(program::RANKS));
    };
    for (name, _) in examples::ALL {
        test(name, Box::new(move || search::run_example(name)));
    }
    test("random_fault_programs", Box::new(search::run_seeds));
    suite.run()
}
