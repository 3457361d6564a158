//! A process for each rank.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use super::children::Children;
use super::devices;
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::default_stream;
use crate::launch::{Launch, Launcher};
use crate::net::os::nonce;
use crate::supervise::scope::Scope;
use crate::types::error::{Error, Origin};

const SPAWN: &str = "spawn_processes";

/// How the name of a job that this crate started begins.
const OWN_JOB: &str = "spawned-";

/// How long a rank whose peer failed gives that peer to exit first, with the status that counts.
const TIME_FOR_THE_CAUSE: Duration = Duration::from_secs(3);

/// Runs `rank` in a process for each visible GPU, and returns its result in each of them.
///
/// Under a launcher it joins that job, as [`Comm::from_env`] does. Alone, the program starts itself
/// once for each GPU with the same arguments, and this call never returns: the process waits for its
/// ranks, and exits. So call it early in `main`, since all before it runs in every process.
///
/// ```no_run
/// fn main() -> nccl::Result<()> {
///     nccl::spawn_processes(|comm| {
///         println!("rank {} of {}", comm.rank(), comm.size());
///         comm.barrier()
///     })
/// }
/// ```
///
/// The first rank to fail gives the program its exit status, and the others get SIGTERM a second
/// later, and SIGKILL after ten more. They are killed too if the first process is. Only rank 0 has
/// the standard input. Dropped communicators are closed as in [`spawn_threads`](crate::spawn_threads).
///
/// # Errors
/// Those of [`Comm::from_env`], of `rank` and of the wait for its last calls, or if a process cannot
/// be started.
pub fn spawn_processes<T, E: From<Error>>(rank: impl FnOnce(Comm) -> Result<T, E>) -> Result<T, E> {
    Comm::builder().spawn_processes(rank)
}

impl CommBuilder {
    /// [`spawn_processes`] with these options.
    ///
    /// # Errors
    /// As [`spawn_processes`].
    pub fn spawn_processes<T, E: From<Error>>(
        &self,
        rank: impl FnOnce(Comm) -> Result<T, E>,
    ) -> Result<T, E> {
        self.spawn_processes_on(&devices::all()?, rank)
    }

    /// [`spawn_processes`] with rank `r` on GPU `devices[r]`. Under a launcher the list is not used.
    ///
    /// A GPU may repeat, with any NCCL, for tests on a small machine. The ranks then take turns on
    /// it, and talk over the loopback network unless `NCCL_MULTI_RANK_GPU_ENABLE=1` is set.
    ///
    /// # Errors
    /// As [`spawn_processes`], or if `devices` is empty or names a GPU that is not there.
    pub fn spawn_processes_on<T, E: From<Error>>(
        &self,
        devices: &[usize],
        rank: impl FnOnce(Comm) -> Result<T, E>,
    ) -> Result<T, E> {
        let launch = Launch::detect()?;
        if launch.launcher() == Launcher::Alone {
            devices::check(Origin::new(SPAWN), devices)?;
            let failed = |cause| Error::system("starting this program once for each rank", cause);
            std::process::exit(start(devices).map_err(failed)?.wait());
        }

        let (scope, mut builder) = (Scope::new(false), self.clone());
        builder.membership.scope = Arc::downgrade(&scope);
        let own_device = (devices.get(launch.rank())).filter(|_| launch.job.starts_with(OWN_JOB));
        let rendezvous = launch.rendezvous()?;
        let device = own_device.map_or_else(|| launch.device(), |&device| Ok(device))?;
        let stream = default_stream(device).map_err(|error| Origin::new(SPAWN).cuda(error))?;
        let comm = builder.meet(stream, &*rendezvous, launch.rank(), launch.size())?;

        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let value = rank(comm)?;
            scope.wait_for_calls(launch.rank(), SPAWN)?;
            Ok(value)
        }));
        if !matches!(outcome, Ok(Ok(_))) {
            let may_follow_another = scope.failure(launch.rank()).is_some();
            scope.abort(launch.rank(), "it returned an error or panicked");
            if may_follow_another && own_device.is_some() {
                std::thread::sleep(TIME_FOR_THE_CAUSE);
            }
        }
        scope.close_dropped(launch.rank());
        outcome.unwrap_or_else(|payload| resume_unwind(payload))
    }
}

fn start(devices: &[usize]) -> io::Result<Children> {
    let (size, job) = (
        devices.len().to_string(),
        format!("{OWN_JOB}{:x}", nonce()?),
    );
    // Unless it is told otherwise, NCCL refuses two ranks on one GPU of one host.
    let needs_hosts = devices::most_on_one(devices) > 1
        && std::env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_none_or(|value| value != "1");
    let mut children = Children::default();
    for rank in 0..devices.len() {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(std::env::args_os().skip(1))
            .env_remove("MASTER_ADDR")
            .env_remove("MASTER_PORT")
            .envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, &size)))
            .envs([("NCCL_RS_LAUNCHER", "plain"), ("NCCL_RS_JOB", &job)]);
        if needs_hosts {
            command
                .env("NCCL_HOSTID", format!("{job}-{rank}"))
                .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        children.start(command)?;
    }
    Ok(children)
}
