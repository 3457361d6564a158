//! Starting under a launcher: which rank this process is, and how the ranks share their id.
//!
//! [`Comm::from_env`](crate::Comm::from_env) does all of it. Its parts are here for programs that
//! need them: [`Launch`] is what the launcher said, and a [`Rendezvous`] is a way to share the id.
//!
//! ```no_run
//! use nccl::Comm;
//! use nccl::launch::{Launch, TcpRendezvous};
//!
//! let launch = Launch::detect()?;
//! println!("rank {} of {} under {}", launch.rank(), launch.size(), launch.launcher());
//! let rendezvous = TcpRendezvous::new("node0:29500")?.job("training-17");
//! let comm = Comm::builder().from_launch(&launch, &rendezvous)?;
//! # Ok::<(), nccl::Error>(())
//! ```

mod choice;
mod claim;
mod comparison;
mod detect;
mod join;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod rank_settings;
mod regroup;
mod rendezvous;
mod slurm;
#[cfg(test)]
mod tests;
mod variables;

pub use self::detect::Launch;
pub use self::launcher::Launcher;
pub use self::regroup::RegroupRendezvous;
pub use self::rendezvous::file::FileRendezvous;
pub use self::rendezvous::meeting::{Meeting, Rendezvous};
pub use self::rendezvous::pmi::PmiRendezvous;
pub use self::rendezvous::pmix::PmixRendezvous;
pub use self::rendezvous::tcp::TcpRendezvous;
pub use self::rendezvous::torch::TorchRendezvous;
pub use crate::types::launch_error::{LaunchError, MissingRanks};
