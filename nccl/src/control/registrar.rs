//! How the ranks of an id learn of each other: each registers before NCCL's init, and gets the roster.

use std::io;
use std::sync::Arc;

use rustix::net::SocketAddrAny;

use super::roster::{Member, Roster};
use crate::net::signing::Key;

/// Keeps a listening socket open.
pub(super) type Listening = Arc<()>;

/// In the process that made the id.
pub(super) struct Registrar {
    pub key: Key,
    pub nonce: u128,
    pub roster: Roster,
    /// It serves only this host's ranks, of an id that shows no way to another.
    pub is_local: bool,
    pub _listening: Listening,
}

/// One rank's side.
pub(super) struct Registration {
    pub key: Key,
    pub address: SocketAddrAny,
    pub rank: usize,
    pub size: usize,
    pub member: Member,
    /// For the ranks of other hosts to connect to.
    pub listening: Option<Listening>,
    pub nonce: Option<u128>,
    pub is_formed: bool,
    pub outcome: Option<io::Result<Roster>>,
}
