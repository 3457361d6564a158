//! The operations, and what nccl-tests counts for each.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    #[value(alias = "bcast")]
    Broadcast,
    Reduce,
    #[value(name = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    /// Each rank sends to the next, in a ring.
    #[value(name = "sendrecv")]
    SendRecv,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether `low_latency` has kernels for it.
    pub fn has_own_kernels(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::AllGather | Self::ReduceScatter
        )
    }

    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// NCCL has no in-place form of these, so there they send a copy.
    pub fn copies_in_place(self) -> bool {
        matches!(self, Self::AllToAll | Self::SendRecv)
    }

    /// NCCL runs these as messages, each pair of ranks over connections of its own.
    pub fn connects_pairs(self) -> bool {
        matches!(
            self,
            Self::AllToAll | Self::Gather | Self::Scatter | Self::SendRecv
        )
    }

    pub fn sends_a_part(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather)
    }

    pub fn receives_a_part(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter)
    }

    /// Whether its larger buffer has a part for each rank.
    pub fn is_divided(self) -> bool {
        self.sends_a_part() || self.receives_a_part() || self == Self::AllToAll
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.is_divided() => others,
            _ => 1.0,
        }
    }
}
