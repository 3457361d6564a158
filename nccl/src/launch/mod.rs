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
//!
//! # Ranks that differ
//!
//! Every built-in rendezvous, and `Comm::from_mpi`, compares the ranks' settings. An error is
//! [`LaunchError::RanksDiffer`], and a warning is in [`Comm::differences`](crate::Comm::differences).
//!
//! | Setting | An error | A warning |
//! |---|---|---|
//! | This crate's release | if its protocol differs | |
//! | NCCL's version | if any rank has 2.23.4 or later, which refuses every other version | between older ones |
//! | Checking mode, and the options of this crate's own kernels | always | |
//! | `NCCL_PROTO`, `NCCL_ALGO` | if they differ in LL, Simple, Ring or Tree | if they differ only in what a machine may lack, such as LL128 or NVLS |
//! | `NCCL_BUFFSIZE`, `NCCL_LL_BUFFSIZE`, `NCCL_LL128_BUFFSIZE` | always | |
//! | The variables for channels, threads, chunk sizes, transports, registration and the tuner | | always |
//!
//! Variables are read from the environment, `~/.nccl.conf` (or `NCCL_CONF_FILE`) and `/etc/nccl.conf`.
//! Spelling does not matter: `^LL128` equals `simple,LL`. Those that belong to one host, such as
//! `NCCL_SOCKET_IFNAME` and `NCCL_DEBUG`, are not compared. Nor is a rank whose [`Meeting`] was made by hand.
//!
//! Not every rank may hear that a release of this crate differs:
//!
//! | Rendezvous | Which ranks get the error |
//! |---|---|
//! | TCP, folder, torchrun's store | All. But a rank 0 of a release from before this check stops at the first rank that differs, and later ranks find no rank 0. |
//! | PMI, PMIx | All, if rank 0 has the other release. Otherwise only rank 0, and the rest wait until the launcher or their deadline ends them. |
//! | `from_mpi` | All, if the other release compares settings. Otherwise they time out. |
//!
//! A release from before this check gives another error, or waits in NCCL's init until its launcher ends it.
//!
//! # When a meeting fails
//!
//! | | TCP, folder, torchrun's store | PMIx | PMI |
//! |---|---|---|---|
//! | The timeout names the missing ranks | yes, on every rank | on one host | no |
//! | The ranks can try again after it | yes | no | no |
//! | A rank that is killed as it waits can be started again | yes | no | no |
//!
//! A duplicate rank, or a different world size, fails every rank that has come so far.
//!
//! Jobs are told apart by their port or folder, and by their name. Launchers supply a job id, but plain variables
//! do not, and MPICH does only in its own channel. Two such jobs that meet in one place at the same time need
//! `NCCL_RS_JOB`, or their ranks can be taken for each other's.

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
