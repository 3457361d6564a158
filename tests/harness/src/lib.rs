//! Runs one test source on several ranks: on this machine's GPUs, or on the emulator if it has none.
//!
//! A *world* is a set of ranks in child processes of the test executable, one process for each
//! rank or one for all of them. Starting one takes seconds on a GPU, so cases with the same
//! [`Layout`] share it, and [`Rank::cached`] lets them share a communicator too, as
//! [`fixture`] does.
//!
//! Give the test `harness = false` in its manifest, and a `main` like this:
//!
//! ```no_run
//! use std::time::Duration;
//! use nccl_harness::{Outcome, SIGKILL, Suite, World};
//!
//! fn main() -> std::process::ExitCode {
//!     let mut suite = Suite::new();
//!
//!     // Runs on every rank of every layout, as `p2::ranks_agree`, `t4::ranks_agree` and so on.
//!     suite.case("ranks_agree", |rank| {
//!         assert_eq!(rank.broadcast(vec![rank.rank() as u8]), [0]);
//!         Ok(())
//!     });
//!
//!     // A fault test runs in the parent, and drives a world of its own.
//!     suite.script("wait_for_rank_1", |rank| {
//!         rank.note("started");
//!         if rank.rank() == 1 {
//!             std::thread::sleep(Duration::MAX);
//!         }
//!         rank.barrier();
//!         Ok(())
//!     });
//!     suite.fault("a_rank_dies", |layout| {
//!         let mut world = World::start(layout)?;
//!         world.start_case("wait_for_rank_1");
//!         world.wait_for_note(1, "started", Duration::from_secs(30))?;
//!         world.signal(1, SIGKILL);
//!         assert_eq!(world.outcome(0, Duration::from_secs(5)), Outcome::Passed);
//!         Ok(())
//!     }).on("p2,p3");
//!
//!     suite.run()
//! }
//! ```
//!
//! Every child runs `main` again, so it must register the same names each time, and do nothing else.
//! The usual filters and flags apply; `--nocapture` shows the ranks' output for passing cases too.
//! A test declares through its [`Options`] where it does not run and why, and `--list` shows that.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NCCL_TEST_LAYOUTS` | The layouts to run: `p2,t4` is 2 processes, then 4 threads. The default is `p1,p2,p3,t2,t4,t8`, of which those that this NCCL cannot do on these GPUs are reported as not run. |
//! | `NCCL_TEST_JOBS` | How many fault tests run at once (default `--test-threads`, or [`Suite::jobs`], or 1). All other tests run one at a time. |
//! | `NCCL_TEST_REQUIRE_GPU=1` | Any [`skip`](skip()), and any use of the emulator, is a failure. |
//! | `CI=true` | Any skip but [`NO_GPU`] is a failure. |

mod allocation;
pub mod fixture;
mod layout;
mod machine;
mod options;
mod programs;
mod rank;
mod shared_world;
mod skip;
mod suite;
pub mod why;
mod wire;
mod world;

pub use allocation::Allocation;
pub use layout::{Layout, Mode};
pub use libc::{SIGCONT, SIGKILL, SIGSTOP};
pub use machine::{fits_one_host, gpu_count, layouts, processor_time};
pub use options::Options;
pub use programs::example_path;
pub use rank::Rank;
pub use skip::{NO_GPU, skip};
pub use suite::Suite;
pub use world::{Outcome, World};

/// What a test returns.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The whole number in the variable `name`, unless it is unset or blank.
///
/// # Errors
/// If it holds anything else.
pub fn number_variable(name: &str) -> Result<Option<u64>> {
    let parse = |text: String| (text.parse()).or(Err(format!("{name} is {text:?}, not a number")));
    Ok(variable(name).map(parse).transpose()?)
}

/// A variable's value, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}
