//! A process for each rank.

use std::fmt::Debug;
use std::io;
use std::os::unix::process::parent_id;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;

use super::children::Children;
use super::devices;
use super::failure::Failure;
use super::relay::{self, Relay};
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::default_stream;
use crate::launch::{Launch, Launcher};
use crate::net::os::nonce;
use crate::os::start::Start;
use crate::supervise::scope::Scope;
use crate::types::error::{Error, Origin};

const SPAWN: &str = "spawn_processes";

/// How long a rank whose peer failed gives that peer to exit first, with the status that counts.
const TIME_FOR_THE_CAUSE: Duration = Duration::from_secs(3);

/// Runs `rank` in a process for each visible GPU, and returns its result in each of them.
///
/// Under a launcher it joins that job, as [`Comm::from_env`] does. Alone, the program starts itself
/// once for each GPU, as it was started itself, and this call never returns: the process waits for its
/// ranks, and exits. So call it early in `main`, since all before it runs in every process.
///
/// Under a launch of one task, as with `srun -n 1`, it stays one rank and logs which GPUs are idle.
/// [`CommBuilder::spawn_processes_on`] spawns there too.
///
/// ```
/// fn main() -> nccl::Result<()> {
/// #   nccl_emulator::install(2).unwrap();
///     nccl::spawn_processes(|comm| {
///         let processes = comm.all_gather_bytes(&std::process::id().to_le_bytes())?;
///         assert_ne!(processes[0], processes[1]);
///         Ok(())
///     })
/// }
/// ```
///
/// A rank has its GPU's default stream, and is not [connected](Comm::connect) beforehand. Dropped and failed
/// communicators are treated as in [`spawn_threads`](crate::spawn_threads).
///
/// # How a rank starts
/// It starts as the program did: with its arguments and name, variables, folder, resource limits, umask,
/// processors, and ignored and blocked signals. Only rank 0 has the standard input, from where it stood at
/// the start if it is a file.
///
/// What cannot be undone stays as the program left it: input that was read from a pipe or a terminal, files
/// that it wrote, a lower priority or hard limit, and a change of user.
///
/// # Signals
/// A signal to the first process reaches each rank once, up to 0.1 s later, even if it was sent to all of them
/// as ctrl-C is. One more idle process tells the two cases apart. No rank outlives the first process.
///
/// The first rank to fail gives the program its exit status, and the others are
/// [ended](CommBuilder::sigterm_after). Once the job has had a signal that can end a process, the first process
/// sends none of its own: the ranks may be saving, and the sender decides how long they have.
///
/// # Errors
/// Those of [`Comm::from_env`], of `rank` and of the wait for its last calls, or if a process cannot
/// be started.
pub fn spawn_processes<T, E: From<Error> + Debug>(
    rank: impl FnOnce(Comm) -> Result<T, E>,
) -> Result<T, E> {
    Comm::builder().spawn_processes(rank)
}

impl CommBuilder {
    /// [`spawn_processes`] with these options.
    ///
    /// # Errors
    /// As [`spawn_processes`].
    pub fn spawn_processes<T, E: From<Error> + Debug>(
        &self,
        rank: impl FnOnce(Comm) -> Result<T, E>,
    ) -> Result<T, E> {
        self.spawn_or_join(&devices::all()?, false, rank)
    }

    /// [`spawn_processes`] with rank `r` on GPU `devices[r]`. Under a launch of several tasks the list is
    /// not used.
    ///
    /// A GPU may repeat, with any NCCL, for tests on a small machine. The ranks then take turns on
    /// it, and talk over the loopback network unless `NCCL_MULTI_RANK_GPU_ENABLE=1` is set.
    ///
    /// # Errors
    /// As [`spawn_processes`], or if `devices` is empty or names a GPU that is not there.
    pub fn spawn_processes_on<T, E: From<Error> + Debug>(
        &self,
        devices: &[usize],
        rank: impl FnOnce(Comm) -> Result<T, E>,
    ) -> Result<T, E> {
        self.spawn_or_join(devices, true, rank)
    }

    /// How long after a rank's failure [`spawn_processes`] sends the others SIGTERM. With `None`, or once
    /// the job has been signalled from outside, they are left to end by themselves.
    ///
    /// The default is `NCCL_RS_SIGTERM_AFTER`, or else a second.
    pub fn sigterm_after(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.choices.sigterm_after = Some(delay.into());
        self
    }

    /// How long after [that](Self::sigterm_after) it sends SIGKILL; `None` for never.
    ///
    /// The default is `NCCL_RS_SIGKILL_AFTER`, or else ten seconds.
    pub fn sigkill_after(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.choices.sigkill_after = Some(delay.into());
        self
    }

    fn spawn_or_join<T, E: From<Error> + Debug>(
        &self,
        devices: &[usize],
        is_listed: bool,
        rank: impl FnOnce(Comm) -> Result<T, E>,
    ) -> Result<T, E> {
        let launch = Launch::detect()?;
        let job = Start::get().variable("NCCL_RS_JOB");
        let is_spawned = job.is_some_and(|job| job.starts_with(&job_prefix(parent_id())));
        let is_alone = launch.launcher() == Launcher::Alone;
        if is_spawned
            && (is_alone || Start::get().variable("WORLD_SIZE") != Some(&launch.size().to_string()))
        {
            return Err(Origin::new(SPAWN).invalid(
                "the program has changed the variables that tell a spawned process its rank. Leave \
                 RANK, WORLD_SIZE and NCCL_RS_LAUNCHER as they are",
            ).into());
        }
        if is_alone || is_listed && launch.size() == 1 && !is_spawned {
            devices::check(Origin::new(SPAWN), devices)?;
            let delays = self.choices.delays_after_failure()?;
            let schedule = delays
                .into_iter()
                .map_while(|it| it)
                .zip([Signal::TERM, Signal::KILL]);
            let failed = |cause| Error::system("starting this program once for each rank", cause);
            relay::catch();
            let children = start(devices).map_err(failed)?;
            children.wait(Relay::start().map_err(failed)?, schedule.collect());
        }

        let (scope, mut builder) = (Scope::new(false), self.clone());
        builder.membership.scope = Arc::downgrade(&scope);
        let own_device = (devices.get(launch.rank())).filter(|_| is_spawned);
        let rendezvous = launch.rendezvous()?;
        let device = own_device.map_or_else(|| launch.device(), |&device| Ok(device))?;
        if launch.size() == 1 && !is_spawned && devices.len() > 1 {
            let idle = Vec::from_iter(devices.iter().filter(|&&other| other != device));
            log::warn!(
                "the launch ({}) has one task, so one rank runs on GPU {device}, and GPUs {idle:?} are idle. \
                 Launch a task for each, or list them in `spawn_processes_on`",
                launch.launcher()
            );
        }
        let stream = default_stream(device).map_err(|error| Origin::new(SPAWN).cuda(error))?;
        let comm = builder.meet(stream, &*rendezvous, launch.rank(), launch.size())?;

        let outcome = Failure::of(catch_unwind(AssertUnwindSafe(|| {
            let value = rank(comm)?;
            scope.wait_for_calls(launch.rank(), SPAWN)?;
            Ok(value)
        })));
        if let Err(failure) = &outcome {
            let may_follow_another = scope.failure(launch.rank()).is_some();
            scope.abort(launch.rank(), &failure.reason());
            if may_follow_another && is_spawned {
                std::thread::sleep(TIME_FOR_THE_CAUSE);
            }
        }
        scope.close_dropped(launch.rank());
        outcome.map_err(Failure::into_error)
    }
}

/// How the name of a job that `process` has started begins.
fn job_prefix(process: u32) -> String {
    format!("spawned-{process}-")
}

fn start(devices: &[usize]) -> io::Result<Children> {
    let size = devices.len().to_string();
    let job = format!("{}{:x}", job_prefix(std::process::id()), nonce()?);
    // Unless it is told otherwise, NCCL refuses two ranks on one GPU of one host.
    let needs_hosts = devices::most_on_one(devices) > 1
        && std::env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_none_or(|value| value != "1");
    let mut children = Children::default();
    Start::get().rewind_input();
    for rank in 0..devices.len() {
        let mut command = Start::get().command()?;
        command
            .env_remove("NCCL_RS_RENDEZVOUS")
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
