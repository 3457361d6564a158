//! Joining from a communicator of rsmpi.

use ::mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::comparison::{Comparison, other_release};
use super::detect::device_for;
use super::rendezvous::meeting::Meeting;
use super::rendezvous::wire::{PADDED_BYTES, padded, unpadded};
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::{default_stream, device_count};
use crate::os::backoff::Backoff;
use crate::types::error::Result;
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

impl Comm {
    /// Makes a communicator with the ranks of an MPI communicator, for programs that already call
    /// `MPI_Init`. Needs the feature `mpi`. Collective.
    ///
    /// The ranks of `world` on one host take its GPUs in order, or all take GPU 0 if only one is
    /// visible. To choose the GPU yourself, see [`CommBuilder::shared_id_from_mpi`].
    ///
    /// # Errors
    /// As [`Comm::from_env`]. After a timeout `world` has a barrier pending, so do not use it again.
    pub fn from_mpi(world: &impl Communicator) -> Result<Self> {
        Self::builder().from_mpi(world)
    }
}

impl CommBuilder {
    /// [`Comm::from_mpi`] with these options.
    ///
    /// # Errors
    /// As [`Comm::from_mpi`].
    #[allow(
        clippy::wrong_self_convention,
        reason = "named after the constructor of `Comm`"
    )]
    pub fn from_mpi(&self, world: &impl Communicator) -> Result<Comm> {
        let id = self.shared_id_from_mpi(world)?;
        let host = world.split_shared(world.rank());
        let device = device_for(
            Some(host.rank() as usize),
            Some(host.size() as usize),
            device_count()?,
        )?;
        self.init(
            default_stream(device)?,
            &id,
            world.rank() as usize,
            world.size() as usize,
        )
    }

    /// Returns the same new id on every rank of `world`. Needs the feature `mpi`. Collective.
    ///
    /// # Errors
    /// [`LaunchError::Timeout`] if a rank does not come by the deadline, and
    /// [`LaunchError::RanksDiffer`].
    pub fn shared_id_from_mpi(&self, world: &impl Communicator) -> Result<UniqueId> {
        let meeting = self.meeting(world.rank() as usize, world.size() as usize)?;
        wait_for_all(world, &meeting, "an MPI barrier")?;

        let made = (meeting.rank() == 0).then(UniqueId::for_sharing);
        let id = made.as_ref().and_then(|made| made.as_ref().ok());
        let (mut exists, mut bytes) = (id.is_some(), id.map_or([0; 128], |id| *id.as_bytes()));
        let root = world.process_at_rank(0);
        root.broadcast_into(&mut exists);
        root.broadcast_into(&mut bytes[..]);
        let received = exists.then(|| UniqueId::from_bytes(bytes));
        let outcome = made.unwrap_or_else(|| Ok(received.ok_or(LaunchError::NoId { rank: 0 })?));
        compare(world, &meeting)?.apply(outcome)
    }
}

fn compare(world: &impl Communicator, meeting: &Meeting) -> Result<Comparison> {
    let place = "a second MPI barrier (which an older release of the crate `nccl` may skip)";
    wait_for_all(world, meeting, place)?;
    let root = world.process_at_rank(0);
    let mut text = padded(&meeting.settings);
    if meeting.rank() == 0 {
        let mut all = vec![0; PADDED_BYTES * meeting.size()];
        root.gather_into_root(&text[..], &mut all[..]);
        text = padded(&Comparison::of(all.chunks(PADDED_BYTES).map(unpadded)).0);
    } else {
        root.gather_into(&text[..]);
    }
    root.broadcast_into(&mut text[..]);
    let text = unpadded(&text).ok_or_else(|| LaunchError::RanksDiffer {
        differences: other_release("rank 0"),
    })?;
    Ok(Comparison(text.into()))
}

/// MPI's blocking calls have no deadline, so they start only when every rank is here.
fn wait_for_all(world: &impl Communicator, meeting: &Meeting, place: &str) -> Result<()> {
    let backoff = Backoff::for_storage(1);
    let mut barrier = world.immediate_barrier();
    while let Err(pending) = barrier.test() {
        if !backoff.pause_before(meeting.deadline) {
            // MPI cannot cancel a barrier, and rsmpi panics if an unfinished request is dropped.
            std::mem::forget(pending);
            return Err(meeting.timeout(place, MissingRanks::default()));
        }
        barrier = pending;
    }
    Ok(())
}
