//! Times collectives by size and checks their results, with the flags, method and columns of
//! nccl-tests. docs/sweep.md is the manual.

mod barrier;
mod buffers;
mod case;
mod collective;
mod job;
mod launch;
mod machine;
mod number;
mod options;
mod pattern;
mod placement;
mod plan;
mod report;
mod sizes;
mod timing;
mod variables;
mod worker;

use std::process::ExitCode;

use clap::Parser;

use options::Options;
use placement::Placement;
use report::Outputs;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A request that cannot be met. It ends the program with status 2, as clap's refusals do.
#[derive(Debug)]
struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Box::new(Refusal(why.into())))
}

/// Prints `error`, and gives the exit status for it.
fn print_error(error: &(dyn std::error::Error + 'static)) -> u8 {
    eprintln!("error: {error}");
    if error.is::<Refusal>() { 2 } else { 1 }
}

/// Runs the sweep that the command line asks for.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let mut options = Options::parse();
    options.low_latency |= arguments
        .iter()
        .filter(|it| *it != "--emulate")
        .eq(["--bench"]);
    let Err(error) = run(&options) else {
        return ExitCode::SUCCESS;
    };
    if let Some(nccl::Error::NoGpu | nccl::Error::NoDriver { .. }) = error.downcast_ref() {
        eprintln!("There is no GPU, so the sweep measured nothing: {error}");
        // A bare `cargo bench` goes on to the other benches. A script must not take this for a pass.
        return ExitCode::from(u8::from(arguments != ["--bench"]));
    }
    ExitCode::from(print_error(&*error))
}

fn run(options: &Options) -> Result {
    options.check()?;
    variables::refuse_unsupported()?;
    let launch = nccl::launch::Launch::detect()?;
    let group = variables::group_of(launch.rank())?;
    let outputs = (launch.rank() == 0)
        .then(|| Outputs::new(options))
        .transpose()?;
    if options.emulate {
        nccl_emulator::install_if_no_gpu();
    }
    let placement = Placement::choose(options, launch, group)?;
    options.root.check(placement.ranks())?;
    placement.restart_if_unprepared()?;
    match worker::run_all(options, &placement, outputs)? {
        0 => Ok(()),
        wrong => Err(format!("the results were wrong in {wrong} elements").into()),
    }
}
