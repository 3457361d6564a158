//! Making a communicator of more ranks.

use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::pending::{Derive, Join};
use super::start::{ChildParams, LocalRank, derive, join};
use crate::comm::{Comm, CommBuilder};
use crate::control::{Call, open_registrar};
use crate::ffi::comm::none_made;
use crate::ffi::nccl::Caller;
use crate::host::agree::announce_step;
use crate::operations::signature::{Kind, Signature};
use crate::supervise::locking::lock_handle;
use crate::supervise::management::{Step, manage};
use crate::types::error::{Origin, Result};
use crate::types::ranks::check_size;
use crate::types::unique_id::UniqueId;

const GROW: &str = Kind::Grow.name();

impl Comm {
    /// Makes a communicator of `size` ranks, in which this one's keep their numbers (NCCL 2.29).
    /// Collective, with the newcomers calling [`CommBuilder::join_growing`].
    ///
    /// It waits for this communicator's work, and then calls `invite` on every rank with the id that
    /// the newcomers need. At least one must pass it on. The child has this handle's stream and
    /// this communicator's options.
    ///
    /// ```
    /// # nccl_emulator::install(3).unwrap();
    /// use nccl::cudarc::driver::CudaContext;
    /// use nccl::{Comm, ReduceOp::Sum};
    ///
    /// let (invite, invitation) = std::sync::mpsc::channel();
    /// let newcomer = std::thread::spawn(move || {
    ///     let stream = CudaContext::new(2)?.default_stream();
    ///     let larger = Comm::builder().join_growing(stream, &invitation.recv().unwrap(), 2, 3)?;
    ///     larger.all_reduce_scalar(1, Sum)
    /// });
    /// let sums = Comm::builder().spawn_threads_on(&[0, 1], |comm| {
    ///     let larger = comm.grow(3, |id| {
    ///         if comm.rank() == 0 {
    ///             invite.send(id.clone()).unwrap();
    ///         }
    ///     })?;
    ///     larger.all_reduce_scalar(1, Sum)
    /// })?;
    /// assert_eq!((sums, newcomer.join().unwrap()?), (vec![3, 3], 3));
    /// # Ok::<(), nccl::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), and those of [`synchronize`](Self::synchronize). A `size` that is
    /// not larger, or on which the ranks differ, changes nothing. If a newcomer does not arrive by
    /// the deadline, **this communicator is aborted**.
    #[doc(alias("ncclCommGrow", "ncclCommGetUniqueId"))]
    #[track_caller]
    pub fn grow(&self, size: usize, invite: impl FnOnce(&UniqueId)) -> Result<Self> {
        let caller = self.target.state.caller(GROW);
        caller.require("ncclCommGrow")?;
        check_size(caller.origin, size)?;
        if size <= self.size() {
            return Err(caller.origin.invalid(format!(
                "`size` is {size} but must be above {}, the number of ranks now",
                self.size()
            )));
        }
        let mut exchange = self.begin(Signature::of(Kind::Grow))?;
        exchange.agree(
            format!("grow to {size} ranks"),
            "give all ranks the same size",
        )?;

        let own = (self.rank() == 0)
            .then(|| {
                manage(&self.target.state, Step::new(GROW), |state, guard| {
                    let id = state.handle(guard, GROW)?.id_for_growth()?;
                    open_registrar(id, state.library.version())
                })
            })
            .transpose()?;
        let bytes = exchange.broadcast(own.as_ref().map_or(&[], |id| id.as_bytes()), 0)?;
        let no_id = |_| caller.origin.invalid("rank 0 made another call");
        let id = UniqueId::from_bytes(bytes.try_into().map_err(no_id)?);
        // `invite` may make calls of its own.
        drop(exchange);
        invite(&id);
        let (state, signature) = (&self.target.state, Signature::of(Kind::Grow));
        let call = Call::new(&signature, Location::caller(), None);
        announce_step(
            state,
            &lock_handle(state, GROW, self.target.has_deadline)?,
            &call,
        );

        let child = ChildParams {
            operation: GROW,
            identity: Some(id.digest()),
            how: Derive::Grow { size, id },
            shares_resources: false,
        };
        derive(self, self.settings(), child)?.ok_or_else(|| none_made(caller.origin))
    }
}

impl CommBuilder {
    /// Joins, as `rank` of `size`, the communicator that [`Comm::grow`] is making with `id`
    /// (NCCL 2.29). Collective. The newcomers' ranks start at the old size.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported), or as [`init`](Self::init).
    #[doc(alias = "ncclCommGrow")]
    pub fn join_growing(
        &self,
        stream: Arc<CudaStream>,
        id: &UniqueId,
        rank: usize,
        size: usize,
    ) -> Result<Comm> {
        let origin = Origin::on("join_growing", rank);
        Caller::new(origin)?.require("ncclCommGrow")?;
        if rank == 0 {
            return Err(
                origin.invalid("`rank` is 0, but the newcomers' ranks start at the old size")
            );
        }
        let (how, ranks) = (Join::Growing(id.clone()), vec![LocalRank { stream, rank }]);
        Ok(join(origin.operation, self, &how, ranks, size)?.remove(0))
    }
}
