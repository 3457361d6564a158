//! What a program is. All ranks go through its actions in one order, so a right one cannot deadlock.

use std::fmt;

use nccl::ReduceOp;
use nccl_harness::Layout;

pub const RANKS: usize = 4;

/// Each rank has so many buffers with data of its own. Each call writes a further one.
pub const INPUTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hosts {
    Threads,
    /// Processes, so many to a host.
    Of(usize),
    /// Two hosts on multi-node NVLink.
    OnNvlink,
}

impl Hosts {
    pub fn layout(self) -> Layout {
        let processes = Layout::processes(RANKS);
        match self {
            Self::Threads => Layout::threads(RANKS),
            Self::Of(ranks) => processes.hosts_of(ranks),
            Self::OnNvlink => processes.hosts_of(2).env("NCCL_MNNVL_ENABLE", 1),
        }
    }
}

/// A way to divide the ranks among communicators of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Axis {
    World,
    /// Ranks 0 and 1, and ranks 2 and 3.
    Rows,
    /// Ranks 0 and 2, and ranks 1 and 3.
    Columns,
    /// Rank 0 is in no communicator.
    LastThree,
}

impl Axis {
    /// The world ranks in the communicator of `rank`, if it has one.
    pub fn members(self, rank: usize) -> Option<Vec<usize>> {
        match self {
            Self::World => Some(Vec::from_iter(0..RANKS)),
            Self::Rows => Some(vec![rank & 2, rank | 1]),
            Self::Columns => Some(vec![rank & 1, rank | 2]),
            Self::LastThree => (rank > 0).then(|| Vec::from_iter(1..RANKS)),
        }
    }

    pub fn size(self) -> usize {
        self.members(RANKS - 1).map_or(0, |members| members.len())
    }

    /// The number that the world's `rank` has in its communicator.
    pub fn place(self, rank: usize) -> Option<usize> {
        self.members(rank)?.iter().position(|&other| other == rank)
    }
}

/// Where the communicators other than the world come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// Only for rows and columns.
    Mesh,
    Split,
    OwnId,
}

/// Its ranks are the communicator's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    Reduce(ReduceOp, usize),
    Broadcast(usize),
    AllGather,
    AllToAll,
    /// Each rank sends to the next.
    Shift,
    Message {
        from: usize,
        to: usize,
    },
}

/// Every communicator of the axis makes it. Each buffer is written once, so that it can be checked
/// at the end, when no kernel is stuck.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub axis: Axis,
    pub operation: Operation,
    pub input: usize,
    pub output: usize,
}

impl Call {
    pub fn involves(&self, rank: usize) -> bool {
        self.axis
            .place(rank)
            .is_some_and(|place| match self.operation {
                Operation::Message { from, to } => place == from || place == to,
                _ => true,
            })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launch {
    Direct,
    Group,
    Graph,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Synchronize,
    Completion,
    /// Asks a `Completion` until it is complete.
    Poll,
    /// It takes all ranks.
    Barrier,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// None of these calls reads another's output.
    Calls(Launch, Vec<Call>),
    Wait {
        how: Wait,
        axis: Axis,
        ranks: Vec<usize>,
    },
    /// The rank is busy on the host, so the others' kernels wait for it.
    Sleep { rank: usize, millis: u64 },
}

impl Action {
    pub fn calls(&self) -> &[Call] {
        match self {
            Self::Calls(_, calls) => calls,
            _ => &[],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference {
    Operation(Operation),
    /// `f32` in place of `u32`.
    Type,
    HalfTheCount,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    Abort(Axis),
    Revoke(Axis),
    Panic,
    /// It makes no more calls, but keeps its communicators until the others have timed out.
    Skip,
    /// It drops its communicators.
    Leave,
    Exit,
    Kill,
    /// A new kind of launch fails to connect, and NCCL cancels.
    FailedConnection(Axis),
    /// In the call that writes this buffer.
    Differ(usize, Difference),
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub rank: usize,
    /// It comes just before the action of this number.
    pub at: usize,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub hosts: Hosts,
    pub origin: Origin,
    /// Each with the number of its stream, 0 or 1. The world comes first.
    pub axes: Vec<(Axis, usize)>,
    /// The elements of each buffer. Half of them divide evenly among any communicator's ranks.
    pub len: usize,
    pub actions: Vec<Action>,
    pub fault: Option<Fault>,
}

impl Program {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.actions.iter().flat_map(Action::calls)
    }

    pub fn buffers(&self) -> usize {
        INPUTS + self.calls().count()
    }

    pub fn fault_kind(&self) -> Option<FaultKind> {
        self.fault.map(|fault| fault.kind)
    }

    /// The buffer whose call differs, and how.
    pub fn difference(&self) -> Option<(usize, Difference)> {
        match self.fault_kind()? {
            FaultKind::Differ(output, difference) => Some((output, difference)),
            _ => None,
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            hosts,
            origin,
            axes,
            len,
            ..
        } = self;
        writeln!(
            f,
            "  hosts: {hosts:?}; axes and streams: {axes:?}, by {origin:?}; {len} elements"
        )?;
        for (index, action) in self.actions.iter().enumerate() {
            if let Some(Fault { kind, rank, .. }) = self.fault.filter(|fault| fault.at == index) {
                writeln!(f, "      FAULT on rank {rank}: {kind:?}")?;
            }
            writeln!(f, "  {index:2}: {action:?}")?;
        }
        Ok(())
    }
}
