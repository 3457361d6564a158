//! The rendezvous that still work when ranks have died.

use super::file::FileRendezvous;
use super::tcp::TcpRendezvous;

/// A place where survivors can meet: a [`TcpRendezvous`] or a [`FileRendezvous`].
///
/// A launcher's own channel cannot serve, because its barrier waits for the dead.
pub trait RegroupRendezvous: Sealed {}

impl RegroupRendezvous for TcpRendezvous {}
impl RegroupRendezvous for FileRendezvous {}

pub enum Place<'a> {
    Tcp(&'a TcpRendezvous),
    Folder(&'a FileRendezvous),
}

pub trait Sealed {
    fn place(&self) -> Place<'_>;
}

impl Sealed for TcpRendezvous {
    fn place(&self) -> Place<'_> {
        Place::Tcp(self)
    }
}

impl Sealed for FileRendezvous {
    fn place(&self) -> Place<'_> {
        Place::Folder(self)
    }
}
