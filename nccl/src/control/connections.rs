//! The process's connections: whom to admit, whom to call, and who is gone.
//!
//! A rank sends only on connections that it has opened. A neighbour is gone when its process refuses
//! a new one, so a connection that merely breaks is opened again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustix::net::SocketAddrAny;

use super::nodes::Nodes;
use super::registrar::{Listening, Registrar, Registration};
use super::sockets::{Socket, local_address};
use super::wire::{Frame, LONGEST, LONGEST_HELLO};
use crate::net::os::nonce;
use crate::net::signing::Key;

/// Beyond so many connections that have not shown the id, the oldest is closed. A rank would call again.
const MOST_STRANGERS: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPTS_AT_ONCE: usize = 32;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Whom this process calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Callee {
    /// The neighbour of that rank, for the node of that id.
    Rank(u64, usize),
    /// For the registration of that id.
    Registrar(u64),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Stranger(u128, Instant),
    /// To the node of that id, from that rank.
    Rank(u64, usize),
    /// To the registrar of that name, from that rank.
    Registrant(u128, usize),
    Calling(Callee),
}

struct Attempt {
    token: Option<Token>,
    next: Instant,
    pause: Duration,
}

struct Listener {
    socket: Socket,
    users: Weak<()>,
    may_accept: bool,
}

pub(super) struct Connections {
    pub registry: Registry,
    last_token: usize,
    listeners: BTreeMap<Token, Listener>,
    pub open: BTreeMap<Token, (Socket, Role)>,
    attempts: BTreeMap<Callee, Attempt>,
    buffer: Box<[u8]>,
    pub nodes: Nodes,
    pub registrars: BTreeMap<u128, Registrar>,
    pub registrations: BTreeMap<u64, Registration>,
    /// The names of the channels that ranks here are about to join, one for each.
    pub expected: Vec<u128>,
}

fn hello_text(name: u128, from: usize, to: Option<usize>) -> Vec<u8> {
    postcard::to_allocvec(&(name, from, to)).expect("it is plain data")
}

impl Connections {
    /// Token 0 is the caller's.
    pub fn new(registry: Registry) -> Self {
        Self {
            registry,
            last_token: 0,
            listeners: BTreeMap::new(),
            open: BTreeMap::new(),
            attempts: BTreeMap::new(),
            buffer: vec![0; 1 << 16].into(),
            nodes: Nodes::default(),
            registrars: BTreeMap::new(),
            registrations: BTreeMap::new(),
            expected: Vec::new(),
        }
    }

    fn token(&mut self) -> Token {
        self.last_token += 1;
        Token(self.last_token)
    }

    pub fn listen(
        &mut self,
        address: &SocketAddrAny,
    ) -> io::Result<(Listening, Option<SocketAddr>)> {
        let (token, listening) = (self.token(), Listening::default());
        let socket = Socket::listen(address, &self.registry, token)?;
        let (address, users) = (socket.address(), Arc::downgrade(&listening));
        self.listeners.insert(
            token,
            Listener {
                socket,
                users,
                may_accept: false,
            },
        );
        Ok((listening, address))
    }

    /// The process's one port on the interface of `address`.
    pub fn port_beside(&mut self, mut address: SocketAddr) -> io::Result<(Listening, SocketAddr)> {
        let known = self.listeners.values().find_map(|listener| {
            let own = listener
                .socket
                .address()
                .filter(|own| own.ip() == address.ip())?;
            Some((listener.users.upgrade()?, own))
        });
        address.set_port(0);
        known.map_or_else(
            || {
                self.listen(&address.into())
                    .map(|(it, own)| (it, own.unwrap_or(address)))
            },
            Ok,
        )
    }

    /// Deals with all that a socket has.
    pub fn serve(&mut self, token: Token) {
        if let Some(listener) = self.listeners.get_mut(&token) {
            listener.may_accept = true;
        }
        while let Some((socket, role)) = self.open.get_mut(&token) {
            socket.flush(&self.registry);
            let longest = match role {
                Role::Stranger(..) | Role::Calling(Callee::Rank(..)) => LONGEST_HELLO,
                _ => LONGEST,
            };
            let frames = match socket.receive(&mut self.buffer) {
                Ok(false) => return,
                Ok(true) => socket
                    .frames(longest)
                    .map_err(|_| ErrorKind::InvalidData.into()),
                Err(error) => Err(error),
            };
            let taken =
                frames.and_then(|all| all.into_iter().try_for_each(|it| self.take(token, it)));
            if let Err(error) = taken {
                self.close(token, error);
            }
        }
    }

    pub fn send(&mut self, token: Token, frame: &Frame) {
        if let Some((socket, _)) = self.open.get_mut(&token) {
            socket.send(frame, &self.registry);
        }
    }

    fn take(&mut self, token: Token, frame: Frame) -> io::Result<()> {
        let closed = || io::Error::from(ErrorKind::ConnectionAborted);
        match (self.open.get(&token).ok_or_else(closed)?.1, frame) {
            (
                Role::Stranger(challenge, _),
                Frame::Hello {
                    name,
                    from,
                    to,
                    signature,
                },
            ) => {
                let signed = [hello_text(name, from, to), signature].concat();
                let (key, role) = self.host_of(token, name, from, to).ok_or_else(closed)?;
                key.verify(challenge, &signed).ok_or_else(closed)?;
                self.admit(token, role);
            }
            (Role::Rank(id, rank), frame) => self
                .nodes
                .all
                .get_mut(&id)
                .ok_or_else(closed)?
                .receive(rank, frame),
            (Role::Registrant(name, rank), frame) => self.register(token, name, rank, frame),
            (Role::Calling(_), Frame::Unknown) => return Err(ErrorKind::ConnectionRefused.into()),
            (Role::Calling(callee), frame) => {
                self.take_reply(token, callee, frame).ok_or_else(closed)??
            }
            _ => return Err(closed()),
        }
        Ok(())
    }

    /// Whom a caller asks for. One that asks too early is told nothing, and calls again.
    fn host_of(
        &mut self,
        token: Token,
        name: u128,
        from: usize,
        to: Option<usize>,
    ) -> Option<(Key, Role)> {
        let found = match to {
            None => (self.registrars.get(&name))
                .map(|it| (it.key.clone(), Role::Registrant(name, from))),
            Some(to) => (self.nodes.all.values().map(|node| &node.shared))
                .find(|shared| (shared.name, shared.rank) == (name, to))
                .map(|shared| (shared.key.clone(), Role::Rank(shared.id, from))),
        };
        if found.is_none() && !self.expected.contains(&name) {
            self.send(token, &Frame::Unknown);
        }
        found
    }

    fn admit(&mut self, token: Token, role: Role) {
        self.open.entry(token).and_modify(|(_, own)| *own = role);
        self.send(token, &Frame::Welcome);
        if let Role::Rank(id, rank) = role {
            self.nodes
                .all
                .entry(id)
                .and_modify(|node| node.ask_again(rank));
            (self.attempts.entry(Callee::Rank(id, rank))).and_modify(|it| it.next = Instant::now());
        }
    }

    /// `None` if the connection is of no more use.
    fn take_reply(&mut self, token: Token, callee: Callee, frame: Frame) -> Option<io::Result<()>> {
        match (callee, frame) {
            (_, Frame::Challenge(challenge)) => {
                let (key, from, to) = match callee {
                    Callee::Rank(id, to) => self
                        .nodes
                        .all
                        .get(&id)
                        .map(|it| (&it.shared.key, it.shared.rank, Some(to)))?,
                    Callee::Registrar(id) => self
                        .registrations
                        .get(&id)
                        .map(|it| (&it.key, it.rank, None))?,
                };
                let (name, text) = (key.name(), hello_text(key.name(), from, to));
                let signature = key.sign(challenge, text.clone()).split_off(text.len());
                self.send(
                    token,
                    &Frame::Hello {
                        name,
                        from,
                        to,
                        signature,
                    },
                );
            }
            (Callee::Rank(id, rank), Frame::Welcome) => {
                let node = self.nodes.all.get_mut(&id)?;
                node.links.get_mut(&rank)?.open();
                node.ask_again(rank);
                self.attempts.get_mut(&callee)?.pause = SHORTEST_PAUSE;
            }
            (Callee::Registrar(id), frame) => return self.hear_registrar(token, id, frame),
            _ => return None,
        }
        Some(Ok(()))
    }

    fn close(&mut self, token: Token, error: io::Error) {
        match self.open.remove(&token) {
            Some((_, Role::Calling(callee))) => self.call_failed(callee, error),
            Some((_, Role::Registrant(name, _))) => self.lose_registrant(name),
            _ => {}
        }
    }

    fn call_failed(&mut self, callee: Callee, error: io::Error) {
        if let Some(attempt) = self.attempts.get_mut(&callee) {
            (attempt.token, attempt.next) = (None, Instant::now() + attempt.pause);
            attempt.pause = LONGEST_PAUSE.min(2 * attempt.pause);
        }
        let is_refused = error.kind() == ErrorKind::ConnectionRefused;
        match callee {
            Callee::Rank(id, rank) => {
                // Its last words come first.
                let incoming = self
                    .open
                    .iter()
                    .filter(|(_, it)| is_refused && it.1 == Role::Rank(id, rank));
                Vec::from_iter(incoming.map(|it| *it.0))
                    .into_iter()
                    .for_each(|it| self.serve(it));
                let Some(node) = self.nodes.all.get_mut(&id) else {
                    return;
                };
                node.links.entry(rank).and_modify(|link| link.output = None);
                if is_refused {
                    node.find_gone(rank);
                }
            }
            Callee::Registrar(id) => self.lose_registrar(id, error),
        }
    }

    /// Returns whether more may be waiting.
    fn accept(&mut self, listener: Token) -> bool {
        for _ in 0..ACCEPTS_AT_ONCE {
            let token = self.token();
            let accepted = self.listeners[&listener]
                .socket
                .accept(&self.registry, token);
            match accepted.and_then(|socket| Ok((socket, nonce()?))) {
                Ok((socket, challenge)) => {
                    (self.open).insert(token, (socket, Role::Stranger(challenge, Instant::now())));
                    self.send(token, &Frame::Challenge(challenge));
                }
                Err(error) => return error.kind() != ErrorKind::WouldBlock,
            }
        }
        true
    }

    /// Advances the protocol and sends what it has to say. Returns when to do so again, at the latest.
    pub fn step(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.listeners.retain(|_, it| it.users.strong_count() > 0);
        let ready = self.listeners.iter().filter(|(_, it)| it.may_accept);
        for token in Vec::from_iter(ready.map(|it| *it.0)) {
            let may_accept = self.accept(token);
            self.listeners
                .entry(token)
                .and_modify(|it| it.may_accept = may_accept);
        }
        self.nodes.advance();
        while self.call() {
            self.nodes.advance();
        }
        self.send_all();
        let has_strangers = self.close_unwanted(now);
        let retries = self
            .attempts
            .values()
            .filter(|it| it.token.is_none())
            .map(|it| it.next);
        let accepts = self.listeners.values().any(|it| it.may_accept);
        (self.nodes.all.values().map(|node| node.next_step()))
            .chain(retries)
            .chain(accepts.then_some(now + SHORTEST_PAUSE))
            .chain(has_strangers.then_some(now + HELLO_TIMEOUT))
            .min()
    }

    /// Opens the connections that are missing. Returns whether any was refused.
    fn call(&mut self) -> bool {
        let mut wanted = Vec::new();
        for (&id, node) in &self.nodes.all {
            let closed = node.links.iter().filter(|(_, link)| link.output.is_none());
            wanted.extend(closed.map(|(&rank, _)| Callee::Rank(id, rank)));
        }
        let open = self
            .registrations
            .iter()
            .filter(|(_, it)| it.outcome.is_none());
        wanted.extend(open.map(|(&id, _)| Callee::Registrar(id)));
        let (now, mut was_refused) = (Instant::now(), false);
        for callee in wanted {
            let new = Attempt {
                token: None,
                next: now,
                pause: SHORTEST_PAUSE,
            };
            let attempt = self.attempts.entry(callee).or_insert(new);
            if attempt.token.is_some() || attempt.next > now {
                continue;
            }
            let token = self.token();
            match self
                .address_of(callee)
                .and_then(|it| Socket::connect(&it, &self.registry, token))
            {
                Ok(socket) => {
                    self.open.insert(token, (socket, Role::Calling(callee)));
                    self.attempts
                        .entry(callee)
                        .and_modify(|it| it.token = Some(token));
                }
                Err(error) => {
                    was_refused |= error.kind() == ErrorKind::ConnectionRefused;
                    self.call_failed(callee, error);
                }
            }
        }
        was_refused
    }

    fn address_of(&self, callee: Callee) -> io::Result<SocketAddrAny> {
        let (id, rank) = match callee {
            Callee::Registrar(id) => return Ok(self.registrations[&id].address.clone()),
            Callee::Rank(id, rank) => (id, rank),
        };
        let shared = &self.nodes.all[&id].shared;
        let (own, member) = (&shared.roster[&shared.rank], &shared.roster[&rank]);
        match (member.address, own.address) {
            _ if member.network == own.network => Ok(local_address(member.process)),
            (Some(SocketAddr::V6(mut address)), Some(SocketAddr::V6(own))) => {
                address.set_scope_id(own.scope_id());
                Ok(address.into())
            }
            (address, _) => Ok(address.ok_or(ErrorKind::AddrNotAvailable)?.into()),
        }
    }

    fn send_all(&mut self) {
        for (callee, attempt) in &self.attempts {
            let Some((socket, _)) = attempt.token.and_then(|token| self.open.get_mut(&token))
            else {
                continue;
            };
            match *callee {
                Callee::Rank(id, rank) => {
                    let link =
                        (self.nodes.all.get_mut(&id)).and_then(|node| node.links.get_mut(&rank));
                    if let Some(output) = link
                        .and_then(|it| it.output.as_mut())
                        .filter(|it| !it.is_empty())
                    {
                        socket.send_bytes(output, &self.registry);
                    }
                }
                Callee::Registrar(id) => {
                    if (self.registrations.get_mut(&id))
                        .is_some_and(|it| std::mem::take(&mut it.is_formed))
                    {
                        socket.send(&Frame::Formed, &self.registry);
                    }
                }
            }
        }
        // Only now, so that the neighbours hear of it even if the program is killed at once.
        self.nodes
            .all
            .values()
            .for_each(|node| node.shared.publish_confirmed());
    }

    /// Returns whether any stranger is left.
    fn close_unwanted(&mut self, now: Instant) -> bool {
        let (nodes, registrations) = (&self.nodes.all, &self.registrations);
        self.attempts.retain(|callee, _| match callee {
            Callee::Rank(id, rank) => nodes.get(id).is_some_and(|it| it.links.contains_key(rank)),
            Callee::Registrar(id) => registrations.get(id).is_some_and(|it| it.outcome.is_none()),
        });
        let is_stranger = |(_, role): &&(Socket, Role)| matches!(role, Role::Stranger(..));
        let mut strangers = self.open.values().filter(is_stranger).count();
        self.open.retain(|_, (_, role)| match *role {
            Role::Stranger(_, since)
                if strangers > MOST_STRANGERS || now > since + HELLO_TIMEOUT =>
            {
                strangers -= 1;
                false
            }
            Role::Rank(id, _) => nodes.contains_key(&id),
            Role::Calling(callee) => self.attempts.contains_key(&callee),
            Role::Stranger(..) | Role::Registrant(..) => true,
        });
        strangers > 0
    }
}
