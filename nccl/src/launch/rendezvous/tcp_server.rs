//! The listening side of a TCP rendezvous: one thread that never waits for any one connection.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

use super::attendance::{Attendance, ClientId, Participant};
use super::wire::{Hello, PADDED_BYTES, Reply, unpadded};
use crate::launch::comparison::Comparison;
use crate::net::os::{nonce, open_file_limit, raise_open_file_limit};
use crate::net::signing::{Key, SIGNATURE_BYTES};
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

/// Starts the greeting under every protocol, so that any rank goes on to say which it has.
pub(super) const MAGIC: &[u8; 8] = b"nccl-rs1";

/// A reply that no key verifies, which tells another job's rank to stop trying.
pub(super) const STRANGER: &[u8] = &[0; Reply::BYTES + SIGNATURE_BYTES];

const LISTENER: Token = Token(0);

/// Past this many pending connections, the oldest is closed. A rank just connects again.
const MAX_PENDING: usize = 4096;
/// Accepted before the connections that are already open get their turn.
const ACCEPT_BATCH: usize = 64;

/// How long a server that is short of files waits for another rank to tell so.
const TELLING_TIME: Duration = Duration::from_secs(1);

/// A connection that has not sent its whole hello yet.
struct Pending {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Pending {
    /// The hello and, under this protocol, the settings. `None` for a stranger.
    fn read(&mut self, key: &Key, challenge: u128) -> io::Result<Option<(Hello, String)>> {
        let signed = self.part(0, Hello::BYTES + SIGNATURE_BYTES)?;
        let hello = key.verify(challenge, signed).and_then(Hello::decode);
        if hello.is_none_or(|hello| hello.members.is_none()) {
            return Ok(hello.map(|hello| (hello, String::new())));
        }
        let start = signed.len();
        let signed = self.part(start, PADDED_BYTES + SIGNATURE_BYTES)?;
        let settings = key.verify(challenge, signed).and_then(unpadded);
        Ok(hello.zip(settings.map(str::to_owned)))
    }

    /// Shorter only at the end of the stream.
    fn part(&mut self, start: usize, length: usize) -> io::Result<&[u8]> {
        let end = start + length;
        let mut rest = (&self.stream).take(end.saturating_sub(self.received.len()) as u64);
        rest.read_to_end(&mut self.received)?;
        Ok(&self.received[start..end.min(self.received.len())])
    }
}

struct Client {
    stream: TcpStream,
    nonce: u128,
}

impl Client {
    fn send(mut self, key: &Key, reply: Vec<u8>) {
        // It fits the empty send buffer. If the client is gone by now, NCCL's init finds out.
        let _ = self.stream.write_all(&key.sign(self.nonce, reply));
        // The client reads to the end, which a forked process's copy of the socket would put off.
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Skips what a client of another protocol sends after its hello, unless that has no end.
    fn has_left(&self) -> bool {
        let skipped = io::copy(&mut (&self.stream).take(1 << 20), &mut io::sink());
        !skipped.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

struct Server<'a> {
    poll: Poll,
    listener: TcpListener,
    key: &'a Key,
    participant: &'a Participant<'a>,
    /// Each connection's challenge is this plus its id, so none repeats.
    nonce: u128,
    accepted: usize,
    /// Whether this process cannot open a file for each client, as it must at once.
    is_short_of_files: bool,
    pending: BTreeMap<ClientId, Pending>,
    clients: HashMap<ClientId, Client>,
}

/// The port is closed before anyone is answered, so a client that goes straight on to the job's
/// next meeting cannot connect to this one.
pub(super) fn serve(
    listener: std::net::TcpListener,
    key: &Key,
    participant: &Participant<'_>,
    channel: &dyn fmt::Display,
) -> Result<UniqueId> {
    let mut attendance = Attendance::new(participant);
    let mut clients = Server::new(listener, key, participant)
        .and_then(|server| server.gather(&mut attendance))
        .map_err(|error| LaunchError::channel(channel, error))?;
    attendance.close(channel, |id, reply| {
        if let Some(client) = clients.remove(&id) {
            client.send(key, reply);
        }
    })
}

impl<'a> Server<'a> {
    fn new(
        listener: std::net::TcpListener,
        key: &'a Key,
        participant: &'a Participant<'a>,
    ) -> io::Result<Self> {
        // With `std`'s backlog of 128, the rest of a large job would each wait a second to retry.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        let (poll, mut listener) = (Poll::new()?, TcpListener::from_std(listener));
        poll.registry()
            .register(&mut listener, LISTENER, Interest::READABLE)?;
        Ok(Self {
            poll,
            listener,
            key,
            participant,
            nonce: nonce()?,
            accepted: 0,
            is_short_of_files: false,
            pending: BTreeMap::new(),
            clients: HashMap::new(),
        })
    }

    /// Admits clients until the outcome is known or the deadline passes.
    fn gather(mut self, attendance: &mut Attendance<'_>) -> io::Result<HashMap<ClientId, Client>> {
        let meeting = self.participant.meeting;
        let mut events = Events::with_capacity(1024);
        let (mut deadline, mut more_to_accept, mut has_told) = (meeting.deadline, false, false);
        while !attendance.is_decided() && !deadline.has_passed() {
            let wait = more_to_accept.then_some(Duration::ZERO).or(deadline.left());
            match self.poll.poll(&mut events, wait) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled?,
            }
            for event in &events {
                match event.token() {
                    LISTENER => more_to_accept = true,
                    Token(id) => self.on_readable(id as ClientId, attendance),
                }
            }
            more_to_accept = more_to_accept && self.accept_some()?;
            // Each client that is sent away makes room for one that would wait for its deadline.
            if self.is_short_of_files && (!has_told || !self.clients.is_empty()) {
                let reply = Reply::NoId {
                    server: meeting.rank(),
                };
                for (id, client) in self.clients.drain() {
                    attendance.leave(id);
                    client.send(self.key, reply.encode(&Comparison::default()));
                }
                (deadline, has_told) = (meeting.deadline.within(TELLING_TIME), true);
            }
        }
        if self.is_short_of_files {
            let (ranks, limit) = (self.participant.count(), open_file_limit());
            return Err(io::Error::other(format!(
                "this rank needs an open file for each of {ranks} ranks, but may open only \
                 {limit}. Raise `ulimit -n`"
            )));
        }
        Ok(self.clients)
    }

    /// Returns whether more may be waiting.
    fn accept_some(&mut self) -> io::Result<bool> {
        for _ in 0..ACCEPT_BATCH {
            match self.listener.accept() {
                // A connection that fails this early is just dropped.
                Ok((stream, _)) => drop(self.greet(stream)),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return Ok(false),
                    ErrorKind::ConnectionAborted | ErrorKind::Interrupted => {}
                    _ if error.raw_os_error() != Some(libc::EMFILE) => return Err(error),
                    _ if raise_open_file_limit() => break,
                    _ => {
                        // If all ranks would fit, it is strangers that have taken the room.
                        let room = self.clients.len() + self.pending.len();
                        self.is_short_of_files |= room < self.participant.count() - 1;
                        if !self.is_short_of_files {
                            self.pending.pop_first();
                        }
                        break;
                    }
                },
            }
        }
        Ok(true)
    }

    fn challenge(&self, id: ClientId) -> u128 {
        self.nonce.wrapping_add(id)
    }

    fn greet(&mut self, mut stream: TcpStream) -> io::Result<()> {
        self.accepted += 1;
        let id = self.accepted as ClientId;
        stream.write_all(&[&MAGIC[..], &self.challenge(id).to_le_bytes()].concat())?;
        self.poll
            .registry()
            .register(&mut stream, Token(self.accepted), Interest::READABLE)?;
        let received = Vec::new();
        self.pending.insert(id, Pending { stream, received });
        if self.pending.len() > MAX_PENDING {
            self.pending.pop_first();
        }
        Ok(())
    }

    fn on_readable(&mut self, id: ClientId, attendance: &mut Attendance<'_>) {
        if let Some(pending) = self.pending.remove(&id) {
            self.read_hello(id, pending, attendance);
        }
        if self.clients.get(&id).is_some_and(Client::has_left)
            && let Some(reply) = attendance.leave(id)
            && let Some(client) = self.clients.remove(&id)
        {
            client.send(self.key, reply);
        }
    }

    fn read_hello(&mut self, id: ClientId, mut pending: Pending, attendance: &mut Attendance<'_>) {
        match pending.read(self.key, self.challenge(id)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.pending.insert(id, pending);
            }
            Ok(Some((hello, settings))) => {
                attendance.admit(id, hello, &settings);
                let (stream, nonce) = (pending.stream, hello.nonce);
                self.clients.insert(id, Client { stream, nonce });
            }
            _ => {
                log::debug!("rendezvous: refused {:?}", pending.stream.peer_addr());
                let _ = pending.stream.write_all(STRANGER);
            }
        }
    }
}
