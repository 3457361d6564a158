//! A thread for each rank.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use nccl_sys::Version;

use super::devices;
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::default_stream;
use crate::ffi::nccl::Caller;
use crate::os::environment::set_defaults;
use crate::os::helper::STACK_BYTES;
use crate::os::mutex::lock;
use crate::supervise::scope::Scope;
use crate::types::error::{Error, Origin};
use crate::types::unique_id::UniqueId;
use crate::workarounds::variables::Variables;

const SPAWN: &str = "spawn_threads";

/// Runs `rank` on a thread for each visible GPU, and returns the results in rank order.
///
/// Each gets its [connected](Comm::connect) communicator, on a new stream of its own. It may borrow
/// from the caller, and use any error type that this crate's converts into.
///
/// ```no_run
/// # fn main() -> nccl::Result<()> {
/// let sums = nccl::spawn_threads(|comm| comm.all_reduce_scalar(1, nccl::ReduceOp::Sum))?;
/// # Ok(()) }
/// ```
///
/// A communicator that a rank drops is closed once the rank has returned, or splits its parent
/// again. [`Comm::close`] closes one at once.
///
/// # Errors
/// The first error of any rank, or of the wait for its last calls. It aborts the other ranks'
/// communicators, and those made from them, so that their calls and waits fail too.
///
/// A communicator that has failed is an error even if its rank returns `Ok`, unless the rank has
/// closed it, or has recovered by making another from it.
///
/// # Panics
/// If a rank panics before any has failed, the others are aborted and that panic is resumed.
pub fn spawn_threads<T: Send, E: From<Error> + Send>(
    rank: impl Fn(Comm) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    Comm::builder().spawn_threads(rank)
}

enum Failure<E> {
    Error(E),
    Panic(Box<dyn Any + Send>),
}

impl CommBuilder {
    /// [`spawn_threads`] with these options.
    ///
    /// # Errors
    /// As [`spawn_threads`].
    pub fn spawn_threads<T: Send, E: From<Error> + Send>(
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
    pub fn spawn_threads_on<T: Send, E: From<Error> + Send>(
        &self,
        devices: &[usize],
        rank: impl Fn(Comm) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let scope = Scope::new(true);
        let comms = self.join_in(&scope, devices)?;
        let first_failure = Mutex::new(None);
        let fail = |number, failure, reason| {
            let later = match &mut *lock(&first_failure) {
                Some(_) => Some(failure),
                first => first.replace(failure),
            };
            scope.abort(number, reason);
            drop(later);
        };
        let run = |comm: Comm| {
            let number = comm.rank();
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                comm.connect()?;
                let value = rank(comm)?;
                scope.wait_for_calls(number, SPAWN)?;
                Ok(value)
            }));
            let value = match outcome {
                Ok(Ok(value)) => Ok(value),
                Ok(Err(error)) => Err((Failure::Error(error), "its thread returned an error")),
                Err(payload) => Err((Failure::Panic(payload), "its thread panicked")),
            };
            let value = value.map_err(|(failure, reason)| fail(number, failure, reason));
            scope.close_dropped(number);
            value.ok()
        };
        let values = thread::scope(|threads| {
            let start = |comm: Comm| {
                let number = comm.rank();
                let thread = thread::Builder::new().name(format!("rank {number}"));
                let started = (thread.stack_size(STACK_BYTES)).spawn_scoped(threads, || run(comm));
                let failed = |cause| {
                    let error = Error::system("starting a rank's thread", cause).into();
                    fail(number, Failure::Error(error), "its thread could not start");
                };
                started.map_err(failed).ok()
            };
            let started = Vec::from_iter(comms.into_iter().filter_map(start));
            let joined = started.into_iter().map(|thread| thread.join());
            Vec::from_iter(joined.filter_map(|value| value.unwrap_or_else(|p| resume_unwind(p))))
        });
        let failure = lock(&first_failure).take();
        match failure {
            None => Ok(values),
            Some(Failure::Error(error)) => Err(error),
            Some(Failure::Panic(payload)) => resume_unwind(payload),
        }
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
