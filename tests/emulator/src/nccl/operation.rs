//! What each operation sends when its kernel starts, and stores when its peers have answered.

use super::comm::Comm;
use super::inbox::{Expected, tag};
use super::network::Payload;
use super::piece::Piece;
use super::placement::Placement;
use super::reduce::{DataType, Operator};
use super::{cancel, hardware};
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::marks::{self, Garbage};
use crate::cuda::races::Mode;
use crate::faults;
use crate::settings::SETTINGS;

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
    /// A hash of what the ranks should agree on, though the call finishes if they do not.
    pub signature: u64,
    /// How many collectives its launch has. NCCL sorts those and deals them out to its channels
    /// (`scheduleCollTasksToPlan`), so ranks that group them differently wait for each other for good.
    pub together: usize,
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
        data_type: DataType,
    },
    Recv {
        peer: usize,
        output: Span,
        data_type: DataType,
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

    pub fn is_made_of_messages(&self) -> bool {
        match self {
            Self::Collective(collective) => matches!(
                collective.arguments.function,
                "ncclAlltoAll" | "ncclGather" | "ncclScatter"
            ),
            other => matches!(other, Self::Send { .. } | Self::Recv { .. }),
        }
    }

    /// The peer of each message that this is made of, and whether this rank sends it.
    fn ends(&self, comm: &Comm) -> Vec<(usize, bool)> {
        match *self {
            Self::Collective(Collective {
                arguments: Arguments { function, root, .. },
                ..
            }) if self.is_made_of_messages() && !hardware::uses_copy_engines(comm, self) => {
                let sends = |from, to| match function {
                    "ncclGather" => to == root,
                    "ncclScatter" => from == root,
                    _ => true,
                };
                let own = comm.rank();
                let ends = |peer| {
                    [
                        sends(own, peer).then_some((peer, true)),
                        sends(peer, own).then_some((peer, false)),
                    ]
                };
                (0..comm.size()).flat_map(ends).flatten().collect()
            }
            Self::Send { peer, .. } => vec![(peer, true)],
            Self::Recv { peer, .. } => vec![(peer, false)],
            _ => Vec::new(),
        }
    }

    /// The peers that this needs a connection to, with the tags of the request and its answer.
    pub fn connections(&self, comm: &Comm) -> Vec<(usize, [u64; 2])> {
        let [ring, sender, receiver, signals] = [0, 1, 2, 3].map(|role| tag("connect", &[role]));
        let to_all = |tag| Vec::from_iter((0..comm.size()).map(|peer| (peer, [tag, tag])));
        let with_tags = |(peer, is_send)| match is_send {
            true => (peer, [sender, receiver]),
            false => (peer, [receiver, sender]),
        };
        match (self, self.ends(comm)) {
            (_, ends) if !ends.is_empty() => ends.into_iter().map(with_tags).collect(),
            (Self::Collective(_), _) => to_all(ring),
            _ if faults::FIRST_SIGNAL_WAITS.is_present() => to_all(signals),
            _ => Vec::new(),
        }
    }

    /// Sends this rank's share, and returns what the operation waits for.
    pub fn start(&self, comm: &Comm, placement: Placement, is_cancelled: bool) -> Vec<Expected> {
        let transfer_tags = |kind, peer, len: usize| {
            let details = [comm.state().next_in_sequence(kind, peer), len as u64];
            (tag("data", &details), tag("ready", &details))
        };
        match *self {
            Self::Collective(ref collective) => {
                // Its messages take their turns, so that one which crosses it finds no match.
                for (peer, is_send) in self.ends(comm) {
                    (comm.state()).next_in_sequence(if is_send { "send" } else { "recv" }, peer);
                }
                let tag = collective.next_tag(comm);
                if !is_cancelled {
                    collective.send_pieces(comm, placement, tag);
                }
                Vec::from_iter((0..comm.size()).map(|peer| comm.expect(peer, tag)))
            }
            Self::Send {
                peer,
                input,
                data_type,
            } => {
                let (data, ready) = transfer_tags("send", peer, input.len);
                let mut bytes = input.read();
                if is_cancelled {
                    marks::note(Some(Garbage::Cancelled));
                    bytes.fill(JUNK);
                }
                if !is_cancelled || cancel::reaches(comm, peer) {
                    placement.announce(comm, peer, data);
                    comm.send(peer, data, Piece::pack(bytes, data_type.0.into()));
                }
                Vec::from_iter((!is_buffered(input)).then(|| comm.expect(peer, ready)))
            }
            Self::Recv { peer, output, .. } => {
                let (data, ready) = transfer_tags("recv", peer, output.len);
                if !is_buffered(output) && (!is_cancelled || cancel::reaches(comm, peer)) {
                    comm.send(peer, ready, Payload::default());
                }
                vec![comm.expect(peer, data)]
            }
            Self::Signal { .. } if is_cancelled => Vec::new(),
            Self::Signal {
                peer,
                index,
                input,
                address,
            } => {
                let piece = Piece::pack(input.read(), 0);
                comm.put(peer, tag("signal", &[index]), address, piece);
                Vec::new()
            }
            Self::WaitSignal(ref signals) => signals
                .iter()
                .map(|&(peer, index)| comm.expect(peer, tag("signal", &[index])))
                .collect(),
        }
    }

    /// Whether garbage came in place of some of a collective's pieces.
    pub fn is_overtaken(&self, received: &[Payload]) -> bool {
        matches!(self, Self::Collective(_)) && received.iter().any(|piece| piece.is_empty())
    }

    pub fn finish(&self, comm: &Comm, received: &[Payload]) {
        match *self {
            Self::Collective(ref collective) => collective.finish(comm, received),
            Self::Recv {
                peer,
                output,
                data_type,
            } => {
                hardware::check_direct_write(comm, &comm.members()[peer..=peer], output);
                let piece = Piece::unpack(&received[0]).expect("a send sends a piece");
                let types = [data_type, DataType(piece.call as u32)];
                if types[0] != types[1] && !types.contains(&DataType::BYTE) {
                    marks::note(Some(Garbage::CallsDiffered));
                }
                output.write(piece.data);
            }
            _ => {}
        }
    }
}

fn is_buffered(message: Span) -> bool {
    SETTINGS.buffers_sends && message.len <= 1 << 10
}

impl Collective {
    fn next_tag(&self, comm: &Comm) -> u64 {
        let Arguments {
            function, bytes, ..
        } = self.arguments;
        let number = comm.state().next_in_sequence("collective", 0);
        tag(function, &[number, bytes as u64, self.together as u64])
    }

    fn send_pieces(&self, comm: &Comm, placement: Placement, tag: u64) {
        let mut input = self.input.map(|span| span.read()).unwrap_or_default();
        if let Some(operator) = &self.operator {
            operator.prepare(self.data_type, &mut input, comm.size());
        }
        let pack = |data| Piece::pack(data, self.signature);
        let (part, whole) = (input.len() / comm.size(), pack(input));
        for peer in 0..comm.size() {
            let piece = match self.collector {
                Some(collector) if collector != peer => pack(Vec::new()),
                _ if self.scatters => pack(whole[peer * part..][..part].to_vec()),
                _ => whole.clone(),
            };
            placement.announce(comm, peer, tag);
            comm.send(peer, tag, piece);
        }
    }

    fn finish(&self, comm: &Comm, received: &[Payload]) {
        let Some(output) = self.output else { return };
        hardware::check_direct_write(comm, comm.members(), output);
        // Such a root takes nothing from its peers, so they cannot spoil its output.
        let has_one_source = matches!(self.arguments.function, "ncclBroadcast" | "ncclScatter");
        let received = match has_one_source && self.arguments.root == comm.rank() {
            true => &received[comm.rank()..=comm.rank()],
            false => received,
        };
        let pieces: Option<Vec<_>> = received.iter().map(|piece| Piece::unpack(piece)).collect();
        let Some(pieces) = pieces else {
            return output.fill_with_garbage(Garbage::Cancelled);
        };
        if pieces.iter().any(|piece| piece.call != self.signature) {
            return output.fill_with_garbage(Garbage::CallsDiffered);
        }
        let pieces = Vec::from_iter(pieces.iter().map(|piece| piece.data));
        output.write(&match &self.operator {
            Some(operator) => operator.combine(self.data_type, &pieces, comm.size()),
            None => pieces.concat(),
        });
    }
}
