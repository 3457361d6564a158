//! Sockets that never block, over TCP or within the host alike.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use rustix::net::{
    self, RecvFlags, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
};

use super::wire::{Frame, Junk};
use crate::os::fork::ClosedInChild;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// A socket that has no port and no file, and that only this host can reach.
pub(super) fn local_address(name: u128) -> SocketAddrAny {
    let name = format!("nccl-rs-{name:032x}");
    (SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")).into()
}

/// Its peer takes its closing for the end of this process, so a forked child must not keep it open.
pub(super) struct Socket {
    descriptor: ClosedInChild,
    token: Token,
    input: Vec<u8>,
    output: Vec<u8>,
    waits_for_room: bool,
}

impl Socket {
    fn new(
        descriptor: std::os::fd::OwnedFd,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        // It fails on a local socket, which has no delay.
        let _ = net::sockopt::set_tcp_nodelay(&descriptor, true);
        registry.register(
            &mut SourceFd(&descriptor.as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        Ok(Self {
            descriptor: ClosedInChild::new(descriptor),
            token,
            input: Vec::new(),
            output: Vec::new(),
            waits_for_room: false,
        })
    }

    pub fn listen(address: &SocketAddrAny, registry: &Registry, token: Token) -> io::Result<Self> {
        let socket = net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?;
        net::bind(&socket, address)?;
        net::listen(&socket, i32::MAX)?;
        Self::new(socket, registry, token)
    }

    /// A refusal comes now, or from the first read.
    pub fn connect(address: &SocketAddrAny, registry: &Registry, token: Token) -> io::Result<Self> {
        let socket = net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?;
        match net::connect(&socket, address) {
            Ok(()) | Err(Errno::INPROGRESS) => Self::new(socket, registry, token),
            Err(error) => Err(error.into()),
        }
    }

    pub fn accept(&self, registry: &Registry, token: Token) -> io::Result<Self> {
        Self::new(net::accept_with(&self.descriptor, FLAGS)?, registry, token)
    }

    /// Its own end, if it is TCP.
    pub fn address(&self) -> Option<SocketAddr> {
        net::getsockname(&self.descriptor).ok()?.try_into().ok()
    }

    /// Reads once. Returns whether there may be more.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<bool> {
        match net::recv(&self.descriptor, &mut *buffer, RecvFlags::empty()) {
            Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok((len, _)) => {
                self.input.extend(&buffer[..len]);
                Ok(true)
            }
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::INTR) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// The whole frames that have been received.
    pub fn frames(&mut self, longest: usize) -> Result<Vec<Frame>, Junk> {
        let mut rest = &self.input[..];
        let frames = std::iter::from_fn(|| Frame::read_from(&mut rest, longest).transpose());
        let frames = frames.collect::<Result<_, _>>()?;
        self.input.drain(..self.input.len() - rest.len());
        Ok(frames)
    }

    pub fn send(&mut self, frame: &Frame, registry: &Registry) {
        frame.write_to(&mut self.output);
        self.flush(registry);
    }

    pub fn send_bytes(&mut self, bytes: &mut Vec<u8>, registry: &Registry) {
        self.output.append(bytes);
        self.flush(registry);
    }

    /// What the peer has no room for is kept. A broken connection shows in the next read.
    pub fn flush(&mut self, registry: &Registry) {
        while !self.output.is_empty() {
            match net::send(&self.descriptor, &self.output, SendFlags::NOSIGNAL) {
                Ok(len) => drop(self.output.drain(..len)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(_) => self.output.clear(),
            }
        }
        if self.waits_for_room == self.output.is_empty() {
            self.waits_for_room = !self.output.is_empty();
            let interest = match self.waits_for_room {
                true => Interest::READABLE | Interest::WRITABLE,
                false => Interest::READABLE,
            };
            let descriptor = self.descriptor.as_fd().as_raw_fd();
            let _ = registry.reregister(&mut SourceFd(&descriptor), self.token, interest);
        }
    }
}
