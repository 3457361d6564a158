//! The calls that the set-up tests and times, each on a path of its choice.

use super::feature::Peer;
use super::launcher::{TRIAL_WINDOW, capacity};
use crate::feature::Features;
use crate::ffi::cuda::Span;
use crate::host::connect::has_ring;
use crate::host::exchange::Exchange;
use crate::operations::{AllGather, AllReduce, ReduceScatter};
use crate::types::error::Result;
use crate::types::paths::AllReducePath::{self, OneShot, TwoShot};
use crate::types::raw_buffer::RawBuffer;
use crate::types::reduction::ReduceOp::Sum;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
}

impl Collective {
    /// Those that NCCL can run, and so can be compared with it. Collective.
    pub(super) fn comparable(trial: &mut Exchange<'_>) -> Result<&'static [Self]> {
        let own = has_ring(&trial.target.state.params.variables);
        Ok(match trial.gather(&own)?.contains(&false) {
            true => &[Self::AllReduce],
            false => &[Self::AllReduce, Self::ReduceScatter, Self::AllGather],
        })
    }

    /// The most bytes that it can have on `path`, in all parts together.
    pub(super) fn capacity(self, path: AllReducePath, ranks: usize) -> usize {
        match (self, path) {
            (Self::AllReduce, _) => capacity(path, ranks),
            (_, OneShot) => capacity(path, ranks) * ranks,
            (_, TwoShot) => 0,
            _ => usize::MAX,
        }
    }

    /// In place. `buffer` holds one of our floats, in equal parts, and suits the path.
    pub(super) fn run(
        self,
        trial: &Exchange<'_>,
        path: AllReducePath,
        buffer: &mut RawBuffer,
    ) -> Result<()> {
        macro_rules! on_path {
            ($operation:expr) => {{
                let mut operation = $operation;
                operation.path = Some(path);
                trial.run(operation)
            }};
        }
        match self {
            Self::AllReduce => on_path!(AllReduce::in_place(buffer, Sum)),
            Self::ReduceScatter => on_path!(ReduceScatter::in_place(buffer, Sum)),
            Self::AllGather => on_path!(AllGather::in_place(buffer)),
        }
    }
}

/// The part of the inbox that stands in for a user's window. A real one would have NCCL set up its
/// window kernels. It lasts as long as the inbox, and only the trial's stream uses it.
pub(super) fn window(trial: &Exchange<'_>) -> Span {
    let peer = Features::get::<Peer>(&trial.target.state);
    let mapped = peer.launcher().inboxes.own.at(TRIAL_WINDOW.start);
    let own = Span {
        address: mapped.address,
        bytes: TRIAL_WINDOW.len(),
    };
    peer.windows.add(own, Some(mapped), None);
    own
}
