//! The frames between a registrar and the ranks that register with it.

use std::io::{self, ErrorKind};

use mio::Token;

use super::connections::{Connections, Role};
use super::wire::Frame;

impl Connections {
    pub fn register(&mut self, token: Token, name: u128, rank: usize, frame: Frame) {
        let Some(registrar) = self.registrars.get_mut(&name) else {
            return;
        };
        if let Frame::Register { member, size } = frame {
            registrar.roster.insert(rank, member);
            let (nonce, is_complete) = (registrar.nonce, registrar.roster.len() >= size);
            self.send(token, &Frame::Registered(nonce));
            if !is_complete {
                return;
            }
        }
        let mut bytes = Vec::new();
        (self.registrars.remove(&name))
            .inspect(|it| Frame::Roster(it.roster.clone()).write_to(&mut bytes));
        for (socket, role) in self.open.values_mut() {
            if matches!(*role, Role::Registrant(other, _) if other == name) {
                socket.send_bytes(&mut bytes.clone(), &self.registry);
            }
        }
    }

    pub fn lose_registrant(&mut self, name: u128) {
        let is_its = |role: &Role| matches!(*role, Role::Registrant(other, _) if other == name);
        let is_used = self.open.values().any(|(_, role)| is_its(role));
        (self.registrars).retain(|&other, it| other != name || is_used || !it.is_local);
    }

    /// `None` if the connection is of no more use.
    pub fn hear_registrar(
        &mut self,
        token: Token,
        id: u64,
        frame: Frame,
    ) -> Option<io::Result<()>> {
        match frame {
            Frame::Welcome => {
                // The interface that reaches NCCL's bootstrap is the one to be reached on.
                let own = self.open.get(&token)?.0.address();
                let port = match own.map(|own| self.port_beside(own)).transpose() {
                    Ok(port) => port,
                    Err(error) => return Some(Err(error)),
                };
                let registration = self.registrations.get_mut(&id)?;
                (registration.listening, registration.member.address) = port.unzip();
                let (member, size) = (registration.member.clone(), registration.size);
                self.send(token, &Frame::Register { member, size });
            }
            Frame::Registered(nonce) => self.registrations.get_mut(&id)?.nonce = Some(nonce),
            Frame::Roster(roster) => self.registrations.get_mut(&id)?.outcome = Some(Ok(roster)),
            _ => return None,
        }
        Some(Ok(()))
    }

    pub fn lose_registrar(&mut self, id: u64, error: io::Error) {
        // A busy registrar may only have taken this one for a stranger.
        let is_early = matches!(
            error.kind(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::WouldBlock
        );
        let registration = self.registrations.get_mut(&id);
        if let Some(it) = registration.filter(|it| !is_early || it.nonce.is_some()) {
            it.outcome.get_or_insert(Err(error));
        }
    }
}
