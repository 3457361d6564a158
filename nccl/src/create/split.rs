//! Splitting a communicator.

use std::ffi::c_int;
use std::sync::Arc;

use super::pending::Derive;
use super::start::{ChildParams, derive};
use crate::comm::{Comm, CommBuilder};
use crate::host::exchange::Exchange;
use crate::operations::signature::{Kind, Signature};
use crate::supervise::management::revoke;
use crate::supervise::wait::Wait;
use crate::types::digest::Digest;
use crate::types::error::{Error, Result};
use crate::types::unique_id::UniqueId;

const SPLIT: &str = Kind::Split.name();

impl Comm {
    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. A rank that passes `None` gets none. Collective.
    ///
    /// It waits for this communicator's work first, so each rank needs a thread of its own. The
    /// child has this handle's stream and this communicator's options.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(4).unwrap(); spawn_threads(|comm| {
    /// let pair = comm.split(Some(comm.rank() / 2), 0)?.unwrap(); // of four ranks
    /// assert_eq!((pair.rank(), pair.size()), (comm.rank() % 2, 2));
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize), or if `color` or `key` is above `i32::MAX`.
    #[doc(alias = "ncclCommSplit")]
    #[track_caller]
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        self.settings().split(self, color, key)
    }
}

impl CommBuilder {
    /// As [`Comm::split`], but the child has these options.
    ///
    /// # Errors
    /// As [`Comm::split`].
    #[track_caller]
    pub fn split(&self, parent: &Comm, color: Option<usize>, key: usize) -> Result<Option<Comm>> {
        let child = self.split_unconnected(parent, color, key)?;
        child.map(Comm::connected_if_spawned).transpose()
    }

    #[track_caller]
    fn split_unconnected(
        &self,
        parent: &Comm,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Comm>> {
        let state = &parent.target.state;
        let small = |argument, value: usize| {
            c_int::try_from(value).map_err(|_| {
                state.origin(SPLIT).invalid(format!(
                    "`{argument}` is {value} but can be at most {}",
                    c_int::MAX
                ))
            })
        };
        let (raw_color, key) = (
            color.map_or(Ok(nccl_sys::NCCL_SPLIT_NOCOLOR), |color| {
                small("color", color)
            })?,
            small("key", key)?,
        );
        let exchange = match parent.begin(Signature::of(Kind::Split)) {
            Ok(exchange) if state.library.api().ncclCommSplit.is_none() => {
                return self.split_by_hand(parent, exchange, raw_color, key);
            }
            Ok(exchange) => Wait::for_calls(state, SPLIT)
                .block()
                .map(|()| Some(exchange))?,
            // This rank may only have heard of it, and still have kernels running.
            Err(Error::Revoked { .. }) => revoke(state).map(|()| None)?,
            Err(error) => return Err(error),
        };
        let number = parent.count(Digest::of(SPLIT.as_bytes())) - 1;
        let (config, is_revoked) = (&parent.settings().config, exchange.is_none());
        let child = ChildParams {
            operation: SPLIT,
            how: Derive::Split {
                color: raw_color,
                key,
                number,
            },
            identity: (state.params.identity.zip(color))
                .map(|(identity, color)| identity.number(number).number(color)),
            shares_resources: !is_revoked
                && config.may_share("split_share", &state.params.variables),
        };
        derive(parent, self, child)
    }

    /// Before NCCL 2.18 the ranks compare colours, and each group's first rank makes an id.
    fn split_by_hand(
        &self,
        parent: &Comm,
        mut exchange: Exchange<'_>,
        color: c_int,
        key: c_int,
    ) -> Result<Option<Comm>> {
        let choices = exchange.gather(&(color, key))?;
        let mut members = Vec::from_iter(
            (0..parent.size()).filter(|&rank| color >= 0 && choices[rank].0 == color),
        );
        members.sort_by_key(|&rank| choices[rank]);
        let rank = members.iter().position(|&rank| rank == parent.rank());
        let id = (rank == Some(0)).then(UniqueId::new).transpose()?;
        let mut ids = exchange.gather(&id.as_ref().map(UniqueId::to_string))?;
        let Some(rank) = rank else { return Ok(None) };
        let id = ids.swap_remove(members[0]).unwrap_or_default().parse()?;
        parent
            .for_child(self)
            .init(Arc::clone(parent.stream()), &id, rank, members.len())
            .map(Some)
    }
}
