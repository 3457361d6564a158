//! What each operation sends when its kernel starts, and stores when its peers have answered.

use super::comm::Comm;
use super::hardware;
use super::inbox::{Expected, tag};
use super::network::Payload;
use super::placement::Placement;
use super::reduce::{DataType, Operator};
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::races::Mode;
use crate::faults;

/// As they were passed, since NCCL also looks at a pointer that it does not follow on this rank.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub function: &'static str,
    pub from: u64,
    pub to: u64,
    pub root: usize,
    /// The elements of one rank's part.
    pub count: usize,
    pub bytes: usize,
    /// By the call's own options.
    pub allows_nvls: bool,
}

/// Every collective is an all-to-all: each rank sends each peer a piece, which may be empty.
pub struct Collective {
    /// A hash of what the ranks must agree on.
    pub signature: u64,
    pub arguments: Arguments,
    pub data_type: DataType,
    /// Present on the ranks that contribute.
    pub input: Option<Span>,
    /// Whether each peer gets its own part of the input, not all of it.
    pub scatters: bool,
    /// The only rank that receives, if there is just one.
    pub collector: Option<usize>,
    /// How the pieces combine. Without one they are concatenated.
    pub operator: Option<Operator>,
    pub output: Option<Span>,
}

pub enum Operation {
    Collective(Collective),
    Send {
        peer: usize,
        input: Span,
    },
    Recv {
        peer: usize,
        output: Span,
    },
    /// Stores `input`, which is empty for a plain signal, at `address` on the peer.
    Signal {
        peer: usize,
        index: u64,
        input: Span,
        address: u64,
    },
    /// Waits for one signal for each (peer, index).
    WaitSignal(Vec<(usize, u64)>),
}

impl Operation {
    pub fn output(&self) -> Option<Span> {
        match self {
            Self::Collective(collective) => collective.output,
            Self::Recv { output, .. } => Some(*output),
            _ => None,
        }
    }

    pub fn uses(&self) -> impl Iterator<Item = (Span, Mode)> {
        let input = match self {
            Self::Collective(collective) => collective.input,
            Self::Send { input, .. } | Self::Signal { input, .. } => Some(*input),
            _ => None,
        };
        let output = self.output().map(|output| {
            // A barrier is a collective on one byte whose value nobody uses, so it cannot race.
            let is_in_place = input.is_some_and(|input| input.address == output.address);
            let is_barrier = is_in_place && output.len == 1;
            (output, if is_barrier { Mode::Read } else { Mode::Write })
        });
        input
            .map(|input| (input, Mode::Read))
            .into_iter()
            .chain(output)
    }

    /// 1 for a send to `rank` itself and -1 for such a receive.
    pub fn self_balance(&self, rank: usize) -> isize {
        match *self {
            Self::Send { peer, .. } if peer == rank => 1,
            Self::Recv { peer, .. } if peer == rank => -1,
            _ => 0,
        }
    }

    /// The peers that this needs a connection to, with the tags of the request and its answer.
    pub fn connections(&self, comm: &Comm) -> Vec<(usize, [u64; 2])> {
        let [ring, sender, receiver, signals] = [0, 1, 2, 3].map(|role| tag("connect", &[role]));
        match *self {
            Self::Collective(_) => (0..comm.size()).map(|peer| (peer, [ring, ring])).collect(),
            Self::Send { peer, .. } => vec![(peer, [sender, receiver])],
            Self::Recv { peer, .. } => vec![(peer, [receiver, sender])],
            _ if faults::FIRST_SIGNAL_WAITS.is_present() => {
                Vec::from_iter((0..comm.size()).map(|peer| (peer, [signals, signals])))
            }
            Self::Signal { .. } | Self::WaitSignal(_) => Vec::new(),
        }
    }

    pub fn start(&self, comm: &Comm, placement: Placement) -> Vec<Expected> {
        let transfer_tags = |kind, peer, len: usize| {
            let details = [comm.state().next_in_sequence(kind, peer), len as u64];
            (tag("data", &details), tag("ready", &details))
        };
        match *self {
            Self::Collective(ref collective) => collective.start(comm, placement),
            Self::Send { peer, input } => {
                let (data, ready) = transfer_tags("send", peer, input.len);
                placement.announce(comm, peer, data);
                comm.send(peer, data, input.read().into());
                vec![comm.expect(peer, ready)]
            }
            Self::Recv { peer, output } => {
                let (data, ready) = transfer_tags("recv", peer, output.len);
                comm.send(peer, ready, Payload::default());
                vec![comm.expect(peer, data)]
            }
            Self::Signal {
                peer,
                index,
                input,
                address,
            } => {
                comm.put(peer, tag("signal", &[index]), address, input.read().into());
                Vec::new()
            }
            Self::WaitSignal(ref signals) => signals
                .iter()
                .map(|&(peer, index)| comm.expect(peer, tag("signal", &[index])))
                .collect(),
        }
    }

    pub fn finish(&self, comm: &Comm, received: &[Payload]) {
        let Some(output) = self.output() else { return };
        let senders = match *self {
            Self::Recv { peer, .. } => &comm.members()[peer..=peer],
            _ => comm.members(),
        };
        hardware::check_direct_write(comm, senders, output);
        let pieces: Vec<&[u8]> = received.iter().map(|piece| &piece[..]).collect();
        output.write(&match self {
            Self::Collective(Collective {
                operator: Some(operator),
                data_type,
                ..
            }) => operator.combine(*data_type, &pieces, comm.size()),
            _ => pieces.concat(),
        });
    }
}

impl Collective {
    fn start(&self, comm: &Comm, placement: Placement) -> Vec<Expected> {
        let tag = tag(
            "collective",
            &[
                comm.state().next_in_sequence("collective", 0),
                self.signature,
            ],
        );
        let mut input = self.input.map(|span| span.read()).unwrap_or_default();
        if comm.inbox.is_interrupted() && hardware::has_multi_node_nvlink() {
            input.fill(JUNK);
        }
        if let Some(operator) = &self.operator {
            operator.prepare(self.data_type, &mut input, comm.size());
        }
        let (part, input) = (input.len() / comm.size(), Payload::new(input));
        for peer in 0..comm.size() {
            let piece = match self.collector {
                Some(collector) if collector != peer => Payload::default(),
                _ if self.scatters => input[peer * part..][..part].to_vec().into(),
                _ => input.clone(),
            };
            placement.announce(comm, peer, tag);
            comm.send(peer, tag, piece);
        }
        (0..comm.size())
            .map(|peer| comm.expect(peer, tag))
            .collect()
    }
}
