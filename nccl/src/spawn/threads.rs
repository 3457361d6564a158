//! A thread for each rank.

use std::fmt::Debug;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nccl_sys::Version;

use super::devices;
use super::failure::Failure;
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::default_stream;
use crate::ffi::nccl::Caller;
use crate::os::deadline::Deadline;
use crate::os::environment::set_defaults;
use crate::os::helper::STACK_BYTES;
use crate::os::mutex::lock;
use crate::supervise::registry;
use crate::supervise::scope::Scope;
use crate::types::error::{Error, Origin};
use crate::types::unique_id::UniqueId;
use crate::workarounds::variables::Variables;

const SPAWN: &str = "spawn_threads";

/// How long a launch, and anything else, may hold the first failure back before it is printed.
const AFTER_LAUNCH: Duration = Duration::from_millis(200);
const AFTER_ANY: Duration = Duration::from_secs(3);

/// Runs `rank` on a thread for each visible GPU, and returns the results in rank order.
///
/// Each gets its communicator on a new stream of its own, with the collectives
/// [connected](Comm::connect), as are those that it gets from a split, shrink or regroup. `rank` may borrow from the caller, and use any error type that this crate's
/// converts into.
///
/// ```
/// # nccl_emulator::install(2).unwrap();
/// let sums = nccl::spawn_threads(|comm| comm.all_reduce_scalar(1, nccl::ReduceOp::Sum))?;
/// assert_eq!(sums, [2, 2]);
/// # Ok::<(), nccl::Error>(())
/// ```
///
/// A communicator that a rank drops is closed once the rank has returned, or splits its parent
/// again. [`Comm::close`] closes one at once. Registered memory that is dropped while a call stands still
/// is freed when the rank returns or registers more.
///
/// # Errors
/// The first error of any rank, or of the wait for its last calls. It aborts the other ranks'
/// communicators, and those made from them, so that their calls and waits fail too. If a
/// rank does not return even so, the error is printed to stderr meanwhile.
///
/// A communicator that has failed is an error even if its rank returns `Ok`, unless the rank has
/// closed it, or has recovered by making another from it.
///
/// # Panics
/// If a rank panics before any has failed, the others are aborted and that panic is resumed.
pub fn spawn_threads<T: Send, E: From<Error> + Debug + Send>(
    rank: impl Fn(Comm) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    Comm::builder().spawn_threads(rank)
}

impl CommBuilder {
    /// [`spawn_threads`] with these options.
    ///
    /// # Errors
    /// As [`spawn_threads`].
    pub fn spawn_threads<T: Send, E: From<Error> + Debug + Send>(
        &self,
        rank: impl Fn(Comm) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        self.spawn_threads_on(&devices::all()?, rank)
    }

    /// [`spawn_threads`] with rank `r` on GPU `devices[r]`.
    ///
    /// A GPU may repeat, for tests on a small machine (NCCL 2.30.3). That sets variables for the
    /// process: NCCL reads its own for the first communicator, and CUDA at the first call of any kind,
    /// [`device_count`](crate::device_count) too. While ranks share a GPU, one that waits for the
    /// whole device or loads a module can deadlock.
    ///
    /// # Errors
    /// As [`spawn_threads`], or if `devices` is empty or names a GPU that is not there.
    pub fn spawn_threads_on<T: Send, E: From<Error> + Debug + Send>(
        &self,
        devices: &[usize],
        rank: impl Fn(Comm) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let scope = Scope::new(true);
        let comms = self.join_in(&scope, devices)?;
        let first_failure = Mutex::new(None);
        let fail = |reasons: &mpsc::Sender<_>, number, failure: Failure<E>| {
            let reason = failure.reason();
            let later = match &mut *lock(&first_failure) {
                Some(_) => Some(failure),
                first => first.replace(failure),
            };
            if later.is_none() {
                let _ = reasons.send((number, reason.clone()));
                scope.abort(number, &reason);
            }
        };
        let run = |comm: Comm, reasons| {
            let number = comm.rank();
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let value = rank(comm.connected_if_spawned()?)?;
                scope.wait_for_calls(number, SPAWN)?;
                Ok(value)
            }));
            let value = Failure::of(outcome).map_err(|failure| fail(&reasons, number, failure));
            scope.close_dropped(number);
            value.ok()
        };
        let values = thread::scope(|threads| {
            let (sender, reasons) = mpsc::channel();
            let start = |comm: Comm| {
                let (number, own) = (comm.rank(), sender.clone());
                let thread = thread::Builder::new().name(format!("rank {number}"));
                let started =
                    (thread.stack_size(STACK_BYTES)).spawn_scoped(threads, || run(comm, own));
                let failed = |cause| {
                    let error = Error::system("starting a rank's thread", cause).into();
                    fail(&sender, number, Failure::Error(error));
                };
                started.map_err(failed).ok()
            };
            let started = Vec::from_iter(comms.into_iter().filter_map(start));
            drop(sender);
            print_if_held_back(&reasons);
            let joined = started.into_iter().map(|thread| thread.join());
            Vec::from_iter(joined.filter_map(|value| value.unwrap_or_else(|p| resume_unwind(p))))
        });
        let failure = lock(&first_failure).take();
        failure.map_or(Ok(values), |failure| Err(failure.into_error()))
    }

    fn join_in(&self, scope: &Arc<Scope>, devices: &[usize]) -> Result<Vec<Comm>, Error> {
        let (origin, mut builder) = (Origin::new(SPAWN), self.clone());
        let on_one_gpu = devices::most_on_one(devices);
        if on_one_gpu > 1 {
            // Before the driver starts, if it has not. The ranks' kernels must all run at once.
            set_defaults(&[
                ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
                ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
                ("CUDA_MODULE_LOADING", "EAGER"),
            ]);
            let feature = "a GPU for several threads, unlike `spawn_processes_on`,";
            Caller::new(origin)?.require_version(feature, Version::new(2, 30, 3))?;
            let blocks = builder
                .config
                .most_blocks(&Variables::read())
                .min((64 / on_one_gpu).max(1));
            builder = builder.max_ctas(blocks as u32);
        }
        devices::check(origin, devices)?;
        // Default streams would make the ranks of one GPU, or of two tests, wait for each other.
        let streams = devices.iter().map(|&device| default_stream(device)?.fork());
        let streams = streams.collect::<Result<Vec<_>, _>>();
        let streams = streams.map_err(|error| origin.cuda(error))?;
        builder.membership.scope = Arc::downgrade(scope);
        builder.init_many(&streams, &UniqueId::new()?, 0, streams.len())
    }
}

/// Returns once the ranks have dropped their senders, or the first failure has been printed.
fn print_if_held_back(reasons: &Receiver<(usize, String)>) {
    let Ok((rank, reason)) = reasons.recv() else {
        return;
    };
    let deadline = Deadline::after(Some(AFTER_ANY));
    while reasons.recv_timeout(AFTER_LAUNCH) == Err(RecvTimeoutError::Timeout) {
        if registry::is_program_launching() || deadline.has_passed() {
            let text = format!(
                "nccl: rank {rank} failed first: {reason}\n  Another rank has yet to return, so \
                 `spawn_threads` cannot give this error yet.\n"
            );
            return drop(io::stderr().write_all(text.as_bytes()));
        }
    }
}
