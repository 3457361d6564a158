//! A communicator's own kernels, and their part in its launches and in its end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use once_cell::sync::OnceCell;

use super::inboxes::Peers;
use super::launcher::{Launcher, PartsCall};
use super::local::{LocalKernels, Rows};
use super::order::Order;
use super::windows::{Mapped, Windows};
use super::{ordered, ordered_gather, ordered_parts};
use crate::feature::Feature;
use crate::feature::entry::Launch;
use crate::ffi::cuda::{DriverResult, Span, StreamRef};
use crate::ffi::mapping::Mapping;
use crate::ffi::nccl::Status;
use crate::operations::AllReduce;
use crate::operations::call::Plan;
use crate::operations::launch_args::{LaunchArgs, Part};
use crate::operations::own_kernels::{OwnKernels, OwnSum, divisor};
use crate::os::mutex::lock;
use crate::state::comm_state::CommState;
use crate::state::health::Health;
use crate::state::settings::SumSettings;
use crate::types::buffer::Operand;
use crate::types::error::Result;
use crate::types::paths::{AllReducePath, AllReducePaths, VECTOR_BYTES};
use crate::types::rank_names::named;
use crate::types::reduction::ReduceOp;

pub(crate) struct Peer {
    /// They use no inbox.
    first_paths: AllReducePaths,
    /// What the ranks settled on when they set up `low_latency`.
    pub(super) agreed_paths: OnceCell<AllReducePaths>,
    /// There before any path needs it.
    pub(super) launcher: OnceCell<Launcher>,
    pub(super) windows: Windows,
    local: OnceCell<LocalKernels>,
    order: Mutex<Order>,
    /// The communicator has a second, from before the program's first call to after its last.
    has_second: AtomicBool,
    rank: usize,
    ranks: usize,
    /// Last, so that it outlives the order's events.
    context: Arc<CudaContext>,
}

impl Peer {
    pub(crate) fn new(
        context: &Arc<CudaContext>,
        (rank, ranks): (usize, usize),
        settings: SumSettings,
    ) -> Self {
        let why_not = match settings.low_latency {
            true => "other code made the communicator",
            false => "`low_latency` is off",
        };
        Self {
            first_paths: AllReducePaths::new(settings.reproducible, Some(why_not.into())),
            agreed_paths: OnceCell::new(),
            launcher: OnceCell::new(),
            windows: Windows::default(),
            local: OnceCell::new(),
            order: Mutex::default(),
            has_second: AtomicBool::new(false),
            rank,
            ranks,
            context: Arc::clone(context),
        }
    }

    pub(crate) fn use_second(&self) {
        self.has_second.store(true, Ordering::Relaxed);
    }

    /// Whether an ordered sum whose input has so many `bytes` does without messages.
    fn gathers(&self, bytes: usize) -> bool {
        ordered_gather::is_small(bytes, self.ranks) || !self.has_second.load(Ordering::Relaxed)
    }

    pub(super) fn abort(&self) {
        (self.launcher.get()).inspect(|launcher| launcher.inboxes.abort());
    }

    /// # Safety
    /// As [`Launcher::parts`], but for the steps, which this finds.
    unsafe fn launch_parts(
        &self,
        path: AllReducePath,
        mut call: PartsCall,
        stream: StreamRef<'_>,
    ) -> DriverResult<()> {
        let bytes = (call.parts.iter()).fold(0, |end, part| part.end.max(end));
        for (buffer, is_whole) in [
            (&mut call.input, call.adds.is_some()),
            (&mut call.output, call.shares),
        ] {
            if path == AllReducePath::Direct && is_whole {
                let mapped = self.windows.find(Span {
                    address: buffer.address,
                    bytes,
                });
                *buffer = mapped
                    .flatten()
                    .expect("the path was chosen for a mapped window");
            }
        }
        // SAFETY: the contract is the same.
        unsafe { self.launcher().parts(path, &call, stream) }
    }

    /// For kernels of other features on a zeroed `window`, which has less than 4 GiB, starts with so many
    /// `slots` for packets, and has their `counters` at that offset: how they find the peers, where they
    /// reach the window, and their most blocks. All ranks get one, or none.
    pub(crate) fn reach(
        &self,
        window: Span,
        counters: usize,
        slots: usize,
    ) -> Option<(Peers, u64, usize)> {
        let (mapped, launcher) = (self.windows.find(window)??, self.launcher.get()?);
        Some((
            launcher.inboxes.peers(mapped, counters, slots),
            mapped.address,
            launcher.blocks,
        ))
    }

    pub(super) fn launcher(&self) -> &Launcher {
        self.launcher.get().expect("the path was set up")
    }

    fn local(&self) -> &LocalKernels {
        self.local.get().expect("the call was prepared")
    }

    /// # Safety
    /// As [`OwnKernels::enqueue`], on a peer kernel's path.
    unsafe fn launch_sum(&self, sum: OwnSum, args: &LaunchArgs) -> DriverResult<()> {
        let (rows, data_type, divisor) = (
            Rows::of(sum, args),
            args.data_type,
            divisor(sum.op, args.size),
        );
        let mut order = lock(&self.order);
        let stream = order.stream_for(args)?;
        // SAFETY: the caller vouches for the buffers, and the path for their size. The stream has been
        // ordered, and the communicator is not released while its handle is locked.
        unsafe {
            if has_packets(sum.path) {
                return (self.launcher()).all_reduce(
                    (sum.path, data_type),
                    args.input,
                    rows,
                    divisor,
                    stream,
                );
            }
            let part = sum
                .bytes
                .div_ceil(args.size)
                .next_multiple_of(8 * VECTOR_BYTES);
            let start = |rank: usize| sum.bytes.min(rank * part);
            let call = PartsCall {
                parts: std::array::from_fn(|rank| start(rank)..start(rank + 1)),
                input: unmapped(args.input),
                output: unmapped(args.output),
                adds: Some((data_type, divisor)),
                shares: true,
            };
            self.launch_parts(sum.path, call, stream)?;
            (sum.norm).map_or(Ok(()), |_| {
                self.local().add_rms_norm(data_type, &rows, stream)
            })
        }
    }

    fn keep_order(
        &self,
        launch: &Launch<'_, '_, '_>,
        step: fn(&mut Order, &Launch<'_, '_, '_>) -> DriverResult<()>,
    ) -> Result<()> {
        match self.launcher.get() {
            Some(_) => {
                step(&mut lock(&self.order), launch).map_err(|error| launch.batch.failed(error))
            }
            None => Ok(()),
        }
    }
}

fn has_packets(path: AllReducePath) -> bool {
    matches!(path, AllReducePath::OneShot | AllReducePath::TwoShot)
}

fn unmapped(address: u64) -> Mapped {
    Mapped { address, step: 0 }
}

impl OwnKernels for Peer {
    fn paths(&self) -> &AllReducePaths {
        self.agreed_paths.get().unwrap_or(&self.first_paths)
    }

    fn path_on(
        &self,
        buffers: [&Operand<'_>; 2],
        choose: &dyn Fn(&AllReducePaths) -> AllReducePath,
    ) -> AllReducePath {
        let paths = self.paths();
        let find = |buffer: &Operand<'_>| {
            let bytes = buffer.len.saturating_mul(buffer.data_type.size());
            self.windows.find(Span {
                address: buffer.address(),
                bytes,
            })
        };
        let windows = || Some([find(buffers[0])?, find(buffers[1])?]);
        let Some(mapped) = (self.uses_windows() && !self.windows.is_empty())
            .then(windows)
            .flatten()
        else {
            return choose(paths);
        };
        match choose(paths.in_windows()) {
            AllReducePath::Direct if mapped.iter().all(Option::is_some) => AllReducePath::Direct,
            AllReducePath::Direct if paths.is_reproducible => choose(paths),
            AllReducePath::Direct => AllReducePath::Nccl,
            path => path,
        }
    }

    fn uses_windows(&self) -> bool {
        self.paths().have_passed
    }

    fn add_window(&self, own: Span, mapping: Option<Mapping>) {
        let mapped = mapping.as_ref().map(|all| Mapped::of(all, self.rank));
        self.windows.add(own, mapped, mapping);
    }

    unsafe fn remove_window(&self, start: u64) {
        // SAFETY: the contract is the same.
        unsafe { self.windows.remove(start..=start) };
    }

    fn prepare(&self, sum: OwnSum, plan: Plan) -> DriverResult<Plan> {
        if sum.bytes > 0 && !has_packets(sum.path) {
            self.local
                .get_or_try_init(|| LocalKernels::load(&self.context))?;
        }
        Ok(match sum.path {
            _ if sum.bytes == 0 => plan,
            AllReducePath::Ordered if self.gathers(sum.bytes) => {
                ordered_gather::plan(sum.bytes, self.ranks, plan)
            }
            AllReducePath::Ordered => ordered::plan(sum, self.ranks, plan),
            // NCCL's sum, and then the norm.
            AllReducePath::Nccl => Plan { rounds: 2, ..plan },
            _ => Plan {
                has_peer_kernel: true,
                ..plan
            },
        })
    }

    unsafe fn enqueue(&self, sum: OwnSum, args: &LaunchArgs) -> Result<Status> {
        let failed = |error| args.caller.origin.cuda(error);
        if sum.path.is_peer_kernel() {
            // SAFETY: the contract is the same.
            return unsafe { self.launch_sum(sum, args) }
                .map(|()| Status::Done)
                .map_err(failed);
        }
        let (rows, data_type, stream) = (Rows::of(sum, args), args.data_type, args.stream_ref());
        let local = self.local();
        // SAFETY: the caller vouches for the buffers and the plan. Only a norm has NCCL add, in place.
        let (status, last_round) = unsafe {
            match (sum.path, args.round) {
                (AllReducePath::Ordered, _) if self.gathers(sum.bytes) => {
                    let (all, divisor) = ((0..sum.bytes, args.output), divisor(sum.op, args.size));
                    (
                        ordered_gather::enqueue(local, sum.bytes, all, divisor, args)?,
                        ordered_gather::last_round(sum.bytes, args.size),
                    )
                }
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

    fn prepare_parts(
        &self,
        path: AllReducePath,
        (bytes, whole): (usize, usize),
        plan: Plan,
    ) -> DriverResult<Plan> {
        if bytes == 0 || path.is_peer_kernel() {
            return Ok(Plan {
                has_peer_kernel: bytes > 0,
                ..plan
            });
        }
        self.local
            .get_or_try_init(|| LocalKernels::load(&self.context))?;
        Ok(match self.gathers(whole) {
            true => ordered_gather::plan(whole, self.ranks, plan),
            false => ordered_parts::plan(bytes, self.ranks, plan),
        })
    }

    unsafe fn enqueue_parts(
        &self,
        (path, op): (AllReducePath, Option<ReduceOp>),
        parts: &[Part],
        own: u64,
        args: &LaunchArgs,
    ) -> Result<Status> {
        let (divisor, size) = (op.map(|op| divisor(op, args.size)), args.data_type.size());
        if parts.iter().all(|(_, part)| part.is_empty()) {
            return Ok(Status::Done);
        }
        if let (AllReducePath::Ordered, Some(divisor)) = (path, divisor) {
            let whole = parts.iter().map(|(_, part)| part.len() * size).sum();
            let wanted = (parts.iter().find(|(rank, _)| *rank == args.rank))
                .map_or(0..0, |(_, part)| part.start * size..part.end * size);
            // SAFETY: the contract is the same.
            return unsafe {
                match self.gathers(whole) {
                    true => {
                        ordered_gather::enqueue(self.local(), whole, (wanted, own), divisor, args)
                    }
                    false => ordered_parts::enqueue(self.local(), (parts, own), divisor, args),
                }
            };
        }
        let (input, output) = op.map_or((own, args.output), |_| (args.input, own));
        let mut call = PartsCall {
            parts: Default::default(),
            input: unmapped(input),
            output: unmapped(output),
            adds: divisor.map(|divisor| (args.data_type, divisor)),
            shares: op.is_none(),
        };
        for (rank, part) in parts {
            call.parts[*rank] = part.start * size..part.end * size;
        }
        let mut order = lock(&self.order);
        // SAFETY: as for a sum.
        (order
            .stream_for(args)
            .and_then(|stream| unsafe { self.launch_parts(path, call, stream) }))
        .map(|()| Status::Done)
        .map_err(|error| args.caller.origin.cuda(error))
    }
}

impl Feature for Peer {
    fn before(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.keep_order(launch, Order::before)
    }

    fn join(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.keep_order(launch, Order::join)
    }

    fn after(&self, launch: &Launch<'_, '_, '_>) -> Result<()> {
        self.keep_order(launch, Order::after)
    }

    fn explain(&self) -> Option<String> {
        let missing = self.launcher.get()?.inboxes.missing_ranks();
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
        unsafe {
            self.windows.remove(..);
            (self.launcher.get()).inspect(|launcher| launcher.inboxes.release());
        }
    }
}
