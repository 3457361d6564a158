//! A communicator's own kernels, and their part in its launches and in its end.

use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use once_cell::sync::OnceCell;

use super::all_reduce::AllReduceKernel;
use super::local::{LocalKernels, Rows};
use super::order::Order;
use super::{ordered, ordered_parts};
use crate::feature::Feature;
use crate::feature::entry::Launch;
use crate::ffi::cuda::DriverResult;
use crate::ffi::nccl::Status;
use crate::operations::AllReduce;
use crate::operations::call::Plan;
use crate::operations::launch_args::{LaunchArgs, Part};
use crate::operations::own_sum::{OwnKernels, OwnSum, divisor};
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::health::Health;
use crate::state::settings::SumSettings;
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths};
use crate::types::rank_names::named;
use crate::types::reduction::ReduceOp;

pub(crate) struct Peer {
    /// They use no inbox.
    first_paths: AllReducePaths,
    /// What the ranks settled on when they set up `low_latency`.
    pub(super) agreed_paths: OnceCell<AllReducePaths>,
    /// There before any path needs it.
    pub(super) all_reduce: OnceCell<AllReduceKernel>,
    local: OnceCell<LocalKernels>,
    order: Mutex<Order>,
    ranks: usize,
    /// Last, so that it outlives the order's events.
    context: Arc<CudaContext>,
}

impl Peer {
    pub(crate) fn new(context: &Arc<CudaContext>, ranks: usize, settings: SumSettings) -> Self {
        let why_not = match settings.low_latency {
            true => "other code made the communicator",
            false => "`low_latency` is off",
        };
        Self {
            first_paths: AllReducePaths::without_peer_kernels(settings.reproducible, why_not),
            agreed_paths: OnceCell::new(),
            all_reduce: OnceCell::new(),
            local: OnceCell::new(),
            order: Mutex::default(),
            ranks,
            context: Arc::clone(context),
        }
    }

    pub(super) fn abort(&self) {
        (self.all_reduce.get()).inspect(|kernel| kernel.inboxes.abort());
    }

    fn keep_order(
        &self,
        launch: &Launch<'_, '_, '_>,
        step: fn(&mut Order, &Launch<'_, '_, '_>) -> DriverResult<()>,
    ) -> Result<()> {
        match self.all_reduce.get() {
            Some(_) => {
                step(&mut lock(&self.order), launch).map_err(|error| launch.batch.failed(error))
            }
            None => Ok(()),
        }
    }
}

impl OwnKernels for Peer {
    fn paths(&self) -> &AllReducePaths {
        self.agreed_paths.get().unwrap_or(&self.first_paths)
    }

    fn prepare(&self, sum: OwnSum, plan: Plan) -> DriverResult<Plan> {
        let has_peer_kernel = sum.path.is_peer_kernel();
        if has_peer_kernel || sum.bytes == 0 {
            return Ok(Plan {
                has_peer_kernel,
                ..plan
            });
        }
        self.local
            .get_or_try_init(|| LocalKernels::load(&self.context))?;
        Ok(match sum.path {
            AllReducePath::Ordered => ordered::plan(sum, self.ranks, plan),
            // NCCL's sum, and then the norm.
            _ => Plan { rounds: 2, ..plan },
        })
    }

    unsafe fn enqueue(&self, sum: OwnSum, args: &LaunchArgs) -> Result<Status> {
        let failed = |error| args.caller.origin.cuda(error);
        let (rows, data_type, stream) = (Rows::of(sum, args), args.data_type, args.stream_ref());
        if sum.path.is_peer_kernel() {
            let kernel = self.all_reduce.get().expect("the path was set up");
            lock(&self.order).within(args).map_err(failed)?;
            // SAFETY: the caller vouches for the buffers, and the path for their size. The stream has
            // been ordered, and the communicator is not released while its handle is locked.
            unsafe {
                kernel.launch(
                    (sum.path, data_type),
                    args.input,
                    rows,
                    divisor(sum.op, args.size),
                    stream,
                )
            }
            .map_err(failed)?;
            return Ok(Status::Done);
        }
        let local = self.local.get().expect("`prepare` loaded them");
        // SAFETY: the caller vouches for the buffers and the plan. Only a norm has NCCL add, in place.
        let (status, last_round) = unsafe {
            match (sum.path, args.round) {
                (AllReducePath::Ordered, _) => (
                    ordered::enqueue(sum, local, args)?,
                    ordered::last_round(sum),
                ),
                (_, 0) => (
                    AllReduce::enqueue(args, sum.bytes / data_type.size(), sum.op.into())?,
                    1,
                ),
                _ => (Status::Done, 1),
            }
        };
        if sum.norm.is_some() && args.round == last_round {
            // SAFETY: the caller vouches for the buffers.
            unsafe { local.add_rms_norm(data_type, &rows, stream) }.map_err(failed)?;
        }
        Ok(status)
    }

    fn prepare_parts(&self, bytes: usize, plan: Plan) -> DriverResult<Plan> {
        self.local
            .get_or_try_init(|| LocalKernels::load(&self.context))?;
        Ok(match bytes {
            0 => plan,
            _ => ordered_parts::plan(bytes, self.ranks, plan),
        })
    }

    unsafe fn enqueue_parts(
        &self,
        op: ReduceOp,
        parts: &[Part],
        own: u64,
        args: &LaunchArgs,
    ) -> Result<Status> {
        let local = self.local.get().expect("`prepare_parts` loaded them");
        // SAFETY: the contract is the same.
        unsafe { ordered_parts::enqueue(local, (parts, own), divisor(op, args.size), args) }
    }
}

impl Feature for Peer {
    fn before(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.keep_order(launch, Order::before)
    }

    fn after(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.keep_order(launch, Order::after)
    }

    fn explain(&self) -> Option<String> {
        let missing = self.all_reduce.get()?.inboxes.missing_ranks();
        (!missing.is_empty()).then(|| format!("{} did not arrive", named(&missing)))
    }

    fn cancel(&self, state: &CommState) {
        // After `into_raw`, a framework's graphs may go on running the kernels.
        if matches!(
            state.health.get(),
            Health::Dead { .. } | Health::Revoked { .. }
        ) {
            self.abort();
        }
    }

    unsafe fn release(&self, _: &CommState) {
        // SAFETY: the contract is the same.
        (self.all_reduce.get()).inspect(|kernel| unsafe { kernel.inboxes.release() });
    }
}
