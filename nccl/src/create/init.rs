//! Joining a communicator by its id.

use std::collections::HashSet;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::pending::Join;
use super::start::{LocalRank, join};
use crate::comm::{Comm, CommBuilder};
use crate::ffi::cuda::{default_stream, device_count};
use crate::types::error::{Origin, Result};
use crate::types::unique_id::UniqueId;

impl Comm {
    /// Joins, as `rank` of `size`, the communicator that `id` names, on `stream`'s GPU. Collective.
    ///
    /// # Errors
    /// Those of [`CommBuilder::init`].
    #[doc(alias = "ncclCommInitRank")]
    pub fn new(stream: Arc<CudaStream>, id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::builder().init(stream, id, rank, size)
    }

    /// One rank for each visible GPU, on its default stream, all in this process.
    ///
    /// Give each a thread, or make their calls in one [`group`](crate::group).
    ///
    /// # Errors
    /// Those of [`CommBuilder::all_devices`].
    #[doc(alias = "ncclCommInitAll")]
    pub fn all_devices() -> Result<Vec<Self>> {
        Self::builder().all_devices()
    }
}

impl CommBuilder {
    /// Joins, as `rank` of `size`, the communicator that `id` names, on `stream`'s GPU. Collective.
    ///
    /// # Errors
    /// [`Error::Timeout`](crate::Error::Timeout) if a rank does not arrive. It is also an error if
    /// this process has joined with this id and rank before, if it has seen a communicator form
    /// with this id, or if two ranks share a GPU.
    #[doc(alias = "ncclCommInitRankConfig")]
    pub fn init(
        &self,
        stream: Arc<CudaStream>,
        id: &UniqueId,
        rank: usize,
        size: usize,
    ) -> Result<Comm> {
        self.init_scalable(stream, std::slice::from_ref(id), rank, size)
    }

    /// As [`init`](Self::init), but the ranks meet through several ids, which is faster for
    /// thousands of them. All pass the same ids in the same order.
    ///
    /// Before NCCL 2.23 they all meet through the first.
    ///
    /// # Errors
    /// As [`init`](Self::init), or unless there are 1 to `size` distinct ids.
    #[doc(alias = "ncclCommInitRankScalable")]
    pub fn init_scalable(
        &self,
        stream: Arc<CudaStream>,
        ids: &[UniqueId],
        rank: usize,
        size: usize,
    ) -> Result<Comm> {
        Ok(init(self, ids, vec![LocalRank { stream, rank }], size)?.remove(0))
    }

    /// Joins as several ranks at once: one for each stream, numbered from `first_rank`. Collective.
    ///
    /// # Errors
    /// As [`init`](Self::init).
    pub fn init_many(
        &self,
        streams: &[Arc<CudaStream>],
        id: &UniqueId,
        first_rank: usize,
        size: usize,
    ) -> Result<Vec<Comm>> {
        let local = |(index, stream): (usize, &Arc<CudaStream>)| LocalRank {
            stream: Arc::clone(stream),
            rank: first_rank.saturating_add(index),
        };
        init(
            self,
            std::slice::from_ref(id),
            streams.iter().enumerate().map(local).collect(),
            size,
        )
    }

    /// One rank for each visible GPU, on its default stream, all in this process.
    ///
    /// # Errors
    /// As [`init`](Self::init), or if there is no driver or no GPU.
    #[doc(alias = "ncclCommInitAll")]
    pub fn all_devices(&self) -> Result<Vec<Comm>> {
        let streams = (0..device_count()?)
            .map(default_stream)
            .collect::<Result<Vec<_>, _>>();
        let streams = streams.map_err(|error| Origin::new("all_devices").cuda(error))?;
        self.init_many(&streams, &UniqueId::new()?, 0, streams.len())
    }
}

fn init(
    builder: &CommBuilder,
    ids: &[UniqueId],
    ranks: Vec<LocalRank>,
    size: usize,
) -> Result<Vec<Comm>> {
    let distinct = HashSet::<_>::from_iter(ids).len();
    if size > 0 && (ids.is_empty() || ids.len() > size || distinct < ids.len()) {
        return Err(Origin::new("init").invalid(format!(
            "it takes 1 to {size} distinct ids, but got {} of which {distinct} are distinct",
            ids.len()
        )));
    }
    join("init", builder, &Join::New(ids.to_vec()), ranks, size)
}
