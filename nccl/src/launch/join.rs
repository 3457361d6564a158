//! Joining a job through a launcher or a rendezvous.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::comparison::{TEXT_BYTES, cut};
use super::detect::Launch;
use super::rank_settings;
use super::rendezvous::meeting::{Meeting, Rendezvous};
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::default_stream;
use crate::types::error::Result;
use crate::types::unique_id::UniqueId;

impl Comm {
    /// Joins the job that mpirun, mpiexec, srun or torchrun started, or that `RANK` and
    /// `WORLD_SIZE` describe. Alone, it makes a world of one. Collective.
    ///
    /// The rank takes the GPU that [`Launch::device`] names, and its context's default stream.
    /// Each call makes a new communicator, so all ranks make them in one order. The deadline applies to
    /// meeting, and then again to NCCL's init.
    ///
    /// # Errors
    /// [`Error::Launch`](crate::Error::Launch) if the launcher's variables make no sense, or the
    /// ranks do not meet by the deadline, or differ in a way that cannot work; otherwise as
    /// [`Comm::new`].
    pub fn from_env() -> Result<Self> {
        Self::builder().from_env()
    }

    /// The warning that was logged if the ranks met with NCCL versions or variables that differ, but
    /// may work together. Any failure of this communicator quotes it.
    ///
    /// Children and regrouped communicators keep it, with the ranks as they were numbered then.
    pub fn differences(&self) -> Option<&str> {
        self.target.state.params.differences.0.as_deref()
    }
}

#[allow(
    clippy::wrong_self_convention,
    reason = "named after the constructors of `Comm`"
)]
impl CommBuilder {
    /// [`Comm::from_env`] with these options.
    ///
    /// # Errors
    /// As [`Comm::from_env`].
    pub fn from_env(&self) -> Result<Comm> {
        let launch = Launch::detect()?;
        self.from_launch(&launch, &*launch.rendezvous()?)
    }

    /// [`from_env`](Self::from_env) through a rendezvous of your choice.
    ///
    /// # Errors
    /// As [`Launch::device`] and [`meet`](Self::meet).
    pub fn from_launch(&self, launch: &Launch, rendezvous: &dyn Rendezvous) -> Result<Comm> {
        launch.claim().hold();
        let stream = default_stream(launch.device()?)?;
        self.meet(stream, rendezvous, launch.rank(), launch.size())
    }

    /// Joins as `rank` of `size` on the GPU of `stream`, with an id shared through `rendezvous`.
    /// It needs no launcher. Collective.
    ///
    /// # Errors
    /// As [`shared_id`](Self::shared_id) and [`Comm::new`].
    pub fn meet(
        &self,
        stream: Arc<CudaStream>,
        rendezvous: &dyn Rendezvous,
        rank: usize,
        size: usize,
    ) -> Result<Comm> {
        self.init(stream, &self.shared_id(rendezvous, rank, size)?, rank, size)
    }

    /// Returns the same new id in each of `processes` processes, of which this is number
    /// `process`. Collective.
    ///
    /// This serves programs that run several ranks in each process:
    ///
    /// ```
    /// # nccl_emulator::install(2).unwrap();
    /// # use nccl::{Comm, cudarc::driver::CudaContext, launch::Launch};
    /// let streams = [CudaContext::new(0)?.default_stream(), CudaContext::new(1)?.default_stream()];
    /// let (launch, builder) = (Launch::detect()?, Comm::builder());
    /// let id = builder.shared_id(&*launch.rendezvous()?, launch.rank(), launch.size())?;
    /// let comms = builder.init_many(&streams, &id, 2 * launch.rank(), 2 * launch.size())?;
    /// assert_eq!(comms[1].rank(), 2 * launch.rank() + 1);
    /// # Ok::<(), nccl::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Launch`](crate::Error::Launch) if the processes do not meet by the deadline, or
    /// disagree on who they are, on the NCCL version, on checking mode or on a variable such as
    /// `NCCL_PROTO`. A difference that can work is a [warning](Comm::differences).
    pub fn shared_id(
        &self,
        rendezvous: &dyn Rendezvous,
        process: usize,
        processes: usize,
    ) -> Result<UniqueId> {
        let meeting = self.meeting(process, processes)?;
        if processes == 1 {
            return UniqueId::new();
        }
        rendezvous.share(&meeting, &UniqueId::for_sharing)
    }

    pub(super) fn meeting(&self, rank: usize, size: usize) -> Result<Meeting> {
        let settings = self.choices.resolve()?;
        let own = rank_settings::of_this_rank(crate::ffi::nccl::version().ok(), &settings);
        let mut meeting = Meeting::new(rank, size, settings.timeout)?;
        meeting.settings = cut(&own, TEXT_BYTES).to_owned();
        Ok(meeting)
    }
}
