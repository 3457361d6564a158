//! Meeting through storage that outlives jobs: a folder, or torchrun's store.
//!
//! The server announces a nonce, clients send their hellos to an inbox named after it, and each
//! reply is stored under the nonce of its hello. So what a dead job left behind is never mistaken
//! for a reply. A client's settings are under its nonce too.
//!
//! Storage does not tell when a client dies. So the server announces a new nonce, and all clients send
//! their hellos again, until a *round* brings every rank and no client that is new.

use std::collections::{HashMap, HashSet};
use std::{fmt, io};

use super::attendance::{Attendance, Participant};
use super::meeting::GRACE;
use super::wire::{Hello, Reply};
use crate::net::os::nonce;
use crate::net::store::KvStore;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::types::error::{Error, Result};
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

/// A hello, then 1 if the client comes or 0 if it leaves.
const MESSAGE_BYTES: usize = Hello::BYTES + 1;

pub(super) fn meet(
    store: &mut dyn KvStore,
    channel: &dyn fmt::Display,
    job: &str,
    participant: &Participant<'_>,
) -> Result<UniqueId> {
    let hello = participant.hello(nonce().map_err(|error| LaunchError::channel(channel, error))?);
    let server_key = format!(
        "{:032x}.call.{}",
        participant.topic(job),
        participant.lowest()
    );
    let mut exchange = Exchange {
        store,
        channel,
        participant,
        hello,
        server_key,
        settings: HashMap::new(),
    };
    let outcome = if hello.rank == participant.lowest() {
        exchange.serve()
    } else {
        let reply = exchange.join();
        exchange.store.remove(&settings_key(hello.nonce));
        reply.and_then(|reply| Ok(participant.client_outcome(channel, &reply)?))
    };
    outcome.map_err(|failure| match failure {
        Failure::Meeting(error) => error,
        Failure::Store(error) => LaunchError::channel(channel, error).into(),
    })
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum Failure {
    Meeting(#[from] Error),
    Store(#[from] io::Error),
}

struct Exchange<'a> {
    store: &'a mut dyn KvStore,
    channel: &'a dyn fmt::Display,
    participant: &'a Participant<'a>,
    hello: Hello,
    /// Where the server announces its nonce.
    server_key: String,
    /// Of each client that the server knows.
    settings: HashMap<u128, String>,
}

fn inbox_key(server: u128) -> String {
    format!("{server:032x}.inbox")
}

fn reply_key(client: u128) -> String {
    format!("{client:032x}.verdict")
}

fn settings_key(client: u128) -> String {
    format!("{client:032x}.settings")
}

impl Exchange<'_> {
    /// The nonce that was announced last. Its server may be long dead.
    fn announced(&mut self) -> io::Result<Option<u128>> {
        Ok(self
            .store
            .get(&self.server_key)?
            .and_then(|bytes| bytes.try_into().ok())
            .map(u128::from_le_bytes))
    }

    fn send_hello(&mut self, server: u128, coming: bool) -> io::Result<()> {
        self.store.send(
            &inbox_key(server),
            &[self.hello.encode(), vec![coming.into()]].concat(),
        )
    }

    fn serve(&mut self) -> Result<UniqueId, Failure> {
        let mut attendance = Attendance::new(self.participant);
        let gathered = self.gather(&mut attendance);
        if self
            .announced()
            .is_ok_and(|announced| announced == Some(self.hello.nonce))
        {
            self.store.remove(&self.server_key);
        }
        self.store.remove_inbox(&inbox_key(self.hello.nonce));
        gathered?;

        let mut stored = Ok(());
        let outcome = attendance.close(self.channel, |client, reply| {
            if stored.is_ok() {
                stored = self.store.set(&reply_key(client), &reply);
            }
        });
        // A store may have yet to take the replies, which the next meeting's announcement must not overtake.
        let stored = stored.and_then(|()| self.announced());
        let id = outcome?;
        Ok(stored.map(|_| id)?)
    }

    fn gather(&mut self, attendance: &mut Attendance<'_>) -> Result<(), Failure> {
        let mut earlier = self.announced()?;
        loop {
            (self.store).set(&self.server_key, &self.hello.nonce.to_le_bytes())?;
            earlier.inspect(|&earlier| self.store.remove_inbox(&inbox_key(earlier)));
            if !self.run_round(attendance)? {
                return Ok(());
            }
            attendance.start_over();
            earlier = Some(std::mem::replace(&mut self.hello.nonce, nonce()?));
        }
    }

    /// Returns whether another must follow.
    fn run_round(&mut self, attendance: &mut Attendance<'_>) -> Result<bool, Failure> {
        let backoff = Backoff::for_storage(1);
        let (mut ranks, mut came, mut new) = (HashMap::new(), HashSet::new(), HashSet::new());
        let mut may_be_restarted = false;
        loop {
            self.participant.check()?;
            let received = self.store.receive(&inbox_key(self.hello.nonce))?;
            for message in received.iter().flat_map(|all| all.chunks(MESSAGE_BYTES)) {
                let Some(hello) = message.get(..Hello::BYTES).and_then(Hello::decode) else {
                    continue;
                };
                let client = hello.nonce;
                if message[Hello::BYTES..] != [1] {
                    if let Some(reply) = attendance.leave(client) {
                        self.store.set(&reply_key(client), &reply)?;
                        ranks.remove(&hello.rank);
                    }
                    continue;
                }
                if !self.settings.contains_key(&client) {
                    let settings = self.store.get(&settings_key(client))?.unwrap_or_default();
                    self.settings
                        .insert(client, String::from_utf8_lossy(&settings).into_owned());
                    new.insert(client);
                }
                came.insert(client);
                // Two clients of one rank are a duplicate only if both answer once both are known.
                match ranks.insert(hello.rank, client) {
                    Some(other) if new.contains(&other) || new.contains(&client) => {
                        may_be_restarted = true
                    }
                    _ => attendance.admit(client, hello, &self.settings[&client]),
                }
            }
            if let Some(duplicate) = self
                .announced()?
                .filter(|&announced| announced != self.hello.nonce)
            {
                self.send_hello(duplicate, true)?;
                attendance.fail(Reply::Duplicate {
                    rank: self.hello.rank,
                });
            }
            let has_failed = attendance.is_decided() && !attendance.has_met();
            if !has_failed && (may_be_restarted || attendance.has_met() && !new.is_empty()) {
                return Ok(true);
            }
            if attendance.has_met() {
                attendance.retain(|client| came.contains(&client));
            }
            if attendance.is_decided() || !backoff.pause_before(self.participant.meeting.deadline) {
                return Ok(false);
            }
        }
    }

    /// Returns the server's reply.
    fn join(&mut self) -> Result<Vec<u8>, Failure> {
        let meeting = self.participant.meeting;
        let settings = meeting.settings.as_bytes();
        self.store.set(&settings_key(self.hello.nonce), settings)?;
        let mut server = None;
        let backoff = Backoff::for_storage(self.participant.count());
        loop {
            self.participant.check()?;
            // In this order, since the server stores its replies before it announces its next meeting.
            let announced = self.announced()?;
            if let Some(reply) = self.take_reply()? {
                return Ok(reply);
            }
            if let Some(announced) = announced.filter(|_| announced != server) {
                self.send_hello(announced, true)?;
                server = Some(announced);
            }
            if !backoff.pause_before(meeting.deadline) {
                break;
            }
        }
        if let Some(server) = server
            && let Some(reply) = self.leave(server)?
        {
            return Ok(reply);
        }
        let missing = MissingRanks::new(1, [self.participant.lowest()]);
        Err(meeting.timeout(self.channel, missing).into())
    }

    /// A server that is alive answers with the ranks that are missing.
    fn leave(&mut self, server: u128) -> io::Result<Option<Vec<u8>>> {
        self.send_hello(server, false)?;
        let (backoff, grace) = (Backoff::for_storage(1), Deadline::after(Some(GRACE)));
        loop {
            let reply = self.take_reply()?;
            if reply.is_some() || !backoff.pause_before(grace) {
                return Ok(reply);
            }
        }
    }

    fn take_reply(&mut self) -> io::Result<Option<Vec<u8>>> {
        let name = reply_key(self.hello.nonce);
        Ok(self.store.get(&name)?.inspect(|_| self.store.remove(&name)))
    }
}
