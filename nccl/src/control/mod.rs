//! What a communicator's ranks tell each other on the host, so that a wait can be trusted.
//! `docs/control.md` lists what it assumes. Nothing here calls NCCL or the driver.
//!
//! # The rule
//!
//! **A rank says what it will do before it does it, and a wait asks after its kernels have finished.**
//!
//! Before a launch, a rank notes a *word* for each call: a digest of all that the ranks must agree on.
//! Before a cancel, it notes that the communicator is *spoiled*. Once a wait's kernels have finished, it
//! starts a *round*, in which every rank's `nccl-control` thread answers with its words and notes. Whatever
//! could have touched the data was noted before then, so the answers show it.
//!
//! Only its two ends compare a message. If a receiver had yet to, the round is run once more.
//!
//! A round asks for a rank's state, not its progress. A rank that has not made a call yet has sent
//! nothing, and answers at once. One that is stopped or cut off does not answer. The wait then does not say
//! `Ok`, and goes on when the rank is back or fails at the deadline. A cancel needs nobody's consent, so
//! `regroup` works without that rank.
//!
//! # Other communicators
//!
//! Each launch takes a ticket on its GPU. A call can have read another communicator's garbage only if it
//! has a later ticket, the earlier call has finished, and the program had not been given that error.
//!
//! Before a rank answers, it asks the driver whether such an earlier call is still running. If so, the
//! later one did not depend on it. If not, the rank runs a round on that communicator too, and fails this
//! one if that is spoiled. The answers list the communicators that were asked and those that are needed,
//! and the wait goes one level deeper until the two lists agree. Confirmed calls drop out.
//!
//! A rank announces its failure and waits up to 0.5 s before it cancels. Meanwhile the other ranks hand
//! their programs the error and confirm their other work, which therefore survives.
//!
//! # First messages
//!
//! NCCL connects all of a launch's peers before it returns to any, and cannot be interrupted meanwhile. So a rank
//! notes which connections it needs, and asks in rounds for the others' notes. It enters NCCL once each of its peers
//! is there for it, and each of theirs for them, or once one of them has entered.
//!
//! # Ranks that end
//!
//! A rank that closes its communicator or exits leaves its counts and last calls behind. One whose process
//! refuses a connection is *gone*. Its neighbours know how many calls it had made. Work that needs more
//! than that fails, and so does all work if it may have cancelled unheard, after 0.5 s of silence.
//!
//! # The way there
//!
//! | | |
//! |---|---|
//! | Joining | `UniqueId::new` adds a port and a random number to the id, in bytes that NCCL leaves unused. Each rank registers there before NCCL's init. One that has not when init returns is of another binding, and is never waited for. Children take their ranks from the parent. |
//! | The tree | Each host's lowest rank joins the others there, over local sockets. The lowest of all joins the hosts, over TCP. When a rank is gone, the next takes its place and the rounds start again. |
//! | Ports | A process has one, on the interface through which it reaches NCCL's bootstrap. It is closed once no communicator spans hosts and no id is unused. |
//! | Strangers | A connection must sign a fresh challenge with a key made from the id. Until then it may send 256 bytes and stay 10 s. No socket ever blocks the thread. Nothing is encrypted. |
//! | In the background | Five times a second the ranks show that they are there, and those with new calls run a round. That finds a mismatch that hangs. |
//!
//! # Within a host
//!
//! A host's ranks also share a *board* in `/dev/shm`, which loses its name once all have opened it. The first
//! rank to make a call leaves its word there. The others compare theirs before they launch, and one whose
//! call differs first runs a round. It then launches only if a peer is waiting for it to connect. A communicator and its children also count their *doubts* there: a cancel that
//! not all were ready for, or calls that follow unconfirmed ones of another host or job. With no doubt, a wait
//! on one host reads four numbers and needs no round. Without `/dev/shm`, every wait runs a round.
//!
//! # Cancels that no rank asked for
//!
//! NCCL cancels by itself when a first call cannot connect, and is taken to return within 50 ms of that. So a
//! rank holds its answer back for that long during a launch unlike its earlier ones.
//!
//! # What it costs
//!
//! A round takes at most a few round trips between hosts, however many there are, but the lowest rank's process
//! sends and receives a few frames for each host. Each collective adds 8 bytes to a frame, and each message 8 bytes
//! on its way. So an `all_to_all_uneven` adds 16 bytes for each pair of ranks.

mod board;
mod call;
mod channel;
mod connecting;
mod connections;
mod crossings;
mod ends;
mod failing;
mod gpu;
mod id;
mod joining;
mod lanes;
mod launching;
mod leaving;
mod links;
mod node;
mod nodes;
mod notes;
mod process;
mod query;
mod registering;
mod registrar;
mod roster;
mod shared;
mod sockets;
mod stalls;
#[cfg(test)]
mod tests;
mod wire;
mod word;

pub(crate) use call::{Call, Label, Place};
pub(crate) use channel::Channel;
pub(crate) use gpu::Unfinished;
pub(crate) use joining::{Joining, open_registrar};
pub(crate) use lanes::LaneId;
pub(crate) use launching::{Calls, Launching};
pub(crate) use roster::{Gpu, Own};
pub(crate) use stalls::Need;
pub(crate) use wire::{End, Failure, FailureKind};
