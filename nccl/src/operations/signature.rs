//! What a call is, apart from its buffers: what the history keeps and the ranks compare.

use std::fmt;

use crate::types::element::DataType;

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        /// Which operation a call is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Kind { $($kind,)* }

        impl Kind {
            /// The method's name, for errors and the history.
            #[inline]
            pub(crate) const fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }
        }
    };
}

kinds! {
    AllGather "all_gather",
    AllGatherBytes "all_gather_bytes",
    AllGatherUneven "all_gather_uneven",
    AllReduce "all_reduce",
    AllReduceAddRmsNorm "all_reduce_add_rms_norm",
    AllReduceFused "all_reduce_fused",
    AllReduceScalar "all_reduce_scalar",
    AllReduceScalars "all_reduce_scalars",
    AllToAll "all_to_all",
    AllToAllUneven "all_to_all_uneven",
    Alloc "alloc",
    AllocBucket "alloc_bucket",
    Barrier "barrier",
    Broadcast "broadcast",
    BroadcastBytes "broadcast_bytes",
    BroadcastFused "broadcast_fused",
    Combine "combine",
    CombineInMessages "combine",
    Comparison "comparing_calls",
    Connect "connect",
    Dispatch "dispatch",
    Experts "experts",
    Gather "gather",
    GroupRows "group_by_expert",
    Grow "grow",
    LowLatency "low_latency",
    Mesh "mesh",
    PutSignal "put_signal",
    Record "record",
    Recv "recv",
    RecvBytes "recv_bytes",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    ReduceScatterUneven "reduce_scatter_uneven",
    Register "register",
    Replay "replay",
    Reproducible "reproducible",
    Resume "resume",
    Scatter "scatter",
    Send "send",
    SendBytes "send_bytes",
    SendRecv "send_recv",
    Signal "signal",
    Split "split",
    Suspend "suspend",
    WaitSignal "wait_signal",
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub kind: Kind,
    /// The count as NCCL takes it, where all ranks share one. For a replay, the graph's number.
    pub count: Option<usize>,
    pub data_type: Option<DataType>,
    pub operator: Option<&'static str>,
    pub peers: Peers,
    /// Of a norm, or else 0.
    pub row_len: u32,
    /// A digest of a fused or uneven call's lengths, or else 0.
    pub lengths: u32,
}

/// Who takes part in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peers {
    All,
    Root(usize),
    To(usize),
    From(usize),
    Exchange {
        to: usize,
        from: usize,
        received: usize,
    },
    /// A peer that makes no matching call.
    OneSided(usize),
    /// Whoever the messages in a graph concern.
    Unknown,
}

impl Signature {
    pub(crate) const fn of(kind: Kind) -> Self {
        Self {
            kind,
            count: None,
            data_type: None,
            operator: None,
            peers: Peers::All,
            row_len: 0,
            lengths: 0,
        }
    }

    #[inline]
    pub(crate) fn is_collective(&self) -> bool {
        matches!(self.peers, Peers::All | Peers::Root(_))
    }

    /// Old versions of NCCL treat an empty collective differently, so none reaches it. An empty
    /// message still needs its partner.
    pub(crate) fn is_empty(&self) -> bool {
        self.count == Some(0) && self.is_collective()
    }

    /// Whether NCCL runs this collective as sends and receives.
    pub(crate) fn is_made_of_messages(&self) -> bool {
        matches!(
            self.kind,
            Kind::Gather
                | Kind::Scatter
                | Kind::AllToAll
                | Kind::AllToAllUneven
                | Kind::CombineInMessages
        )
    }

    /// Whether it is a message, or a collective that is made of them.
    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        !self.is_collective() || self.is_made_of_messages()
    }

    /// A message of host bytes has no count that both ends know, and counts as empty.
    #[inline]
    fn bytes(&self) -> Option<usize> {
        Some(self.count.unwrap_or(0) * self.data_type?.size())
    }

    /// The peer and size in bytes of the two-sided message that this call sends.
    #[inline]
    pub(crate) fn sends(&self) -> Option<(usize, usize)> {
        match self.peers {
            Peers::To(to) | Peers::Exchange { to, .. } => Some((to, self.bytes()?)),
            _ => None,
        }
    }

    /// The peer and size in bytes of the two-sided message that this call receives.
    #[inline]
    pub(crate) fn receives(&self) -> Option<(usize, usize)> {
        match self.peers {
            Peers::From(from) => Some((from, self.bytes()?)),
            Peers::Exchange { from, received, .. } => {
                Some((from, received * self.data_type?.size()))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = match (self.count, self.data_type) {
            (Some(count), Some(data_type)) => Some(format!("{count} x {data_type}")),
            (Some(number), None) => Some(format!("graph {number}")),
            (None, data_type) => data_type.map(|data_type| data_type.to_string()),
        };
        let peers = match self.peers {
            Peers::All | Peers::Unknown => None,
            Peers::Root(root) => Some(format!("root {root}")),
            Peers::To(to) => Some(format!("to {to}")),
            Peers::From(from) => Some(format!("from {from}")),
            Peers::Exchange { to, from, received } => {
                Some(format!("to {to}, {received} from {from}"))
            }
            Peers::OneSided(peer) => Some(format!("peer {peer}")),
        };
        let rows = (self.row_len > 0).then(|| format!("rows of {}", self.row_len));
        let parts = [elements, rows, self.operator.map(str::to_owned), peers];
        write!(
            f,
            "{}({})",
            self.kind.name(),
            parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        )
    }
}
