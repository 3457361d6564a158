//! Forming a channel, on both sides of the NCCL call that makes its communicator.
//!
//! No rank's init returns before all have begun theirs. So whoever has not shown up by then is of
//! another binding, and is never waited for.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nccl_sys::Version;

use super::board::{Board, Family};
use super::channel::Channel;
use super::connections::Connections;
use super::gpu::Order;
use super::id::{self, Way};
use super::leaving::leave_at_exit;
use super::process::Control;
use super::registrar::{Listening, Registrar, Registration};
use super::roster::{Member, Own, Roster};
use super::shared::{Shared, new_id};
use super::sockets::local_address;
use super::wire::Note;
use crate::net::os::nonce;
use crate::net::signing::Key;
use crate::os::exit;
use crate::types::error::{Error, Origin, Result};
use crate::types::unique_id::UniqueId;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

fn failed(cause: io::Error) -> Error {
    Error::system(
        "opening the channel on which the ranks confirm their waits",
        cause,
    )
}

fn add_registrar(
    all: &mut Connections,
    key: Key,
    listening: Listening,
    is_local: bool,
) -> io::Result<()> {
    let registrar = Registrar {
        nonce: nonce()?,
        roster: Roster::new(),
        is_local,
        _listening: listening,
        key,
    };
    all.registrars.insert(registrar.key.name(), registrar);
    Ok(())
}

/// Starts listening for the ranks of an id that NCCL has just made, and adds the way there to the id.
pub(crate) fn open_registrar(id: UniqueId, version: Version) -> Result<UniqueId> {
    let Some(address) = id::bootstrap_address(&id, version) else {
        return Ok(id);
    };
    let open = |all: &mut Connections| {
        let (listening, address) = all.port_beside(address)?;
        let Some(id) = id::with_port(&id, address.port(), nonce()?) else {
            return Ok(id);
        };
        add_registrar(all, Key::new(0, id.as_bytes()), listening, false).map(|()| id)
    };
    Control::get()
        .and_then(|control| control.change(open))
        .map_err(failed)
}

enum Source {
    /// With the registration's id.
    Registrar(u64),
    /// With the parent's node, the split's number and this rank's colour.
    Split(Arc<Shared>, usize, Option<usize>),
    Known(Roster),
    Alone,
}

/// A rank that is about to join a channel. Its neighbours can already wait for it.
pub(crate) struct Joining {
    control: &'static Control,
    own: Own,
    key: Key,
    source: Source,
    job: Option<u128>,
    family: Option<Family>,
    listening: Option<Listening>,
}

impl Joining {
    fn new(control: &'static Control, own: Own, key: Key, source: Source) -> Self {
        control.change(|all| all.expected.push(key.name()));
        Self {
            control,
            own,
            key,
            source,
            job: None,
            family: None,
            listening: None,
        }
    }

    /// For a communicator that other code made.
    pub(crate) fn alone(own: Own) -> Result<Self> {
        let key = Key::new(nonce().map_err(failed)?, &[]);
        Ok(Self::new(
            Control::get().map_err(failed)?,
            own,
            key,
            Source::Alone,
        ))
    }

    /// Registers with the first of `ids`.
    pub(crate) fn by_id(
        origin: Origin,
        own: Own,
        (ids, version): (&[UniqueId], Version),
        (rank, size): (usize, usize),
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let (control, id) = (Control::get().map_err(failed)?, new_id());
        let (key, member) = (
            Key::new(0, ids[0].as_bytes()),
            Member::new(&own, rank, control.name),
        );
        let address = match (id::way(&ids[0]), id::bootstrap_address(&ids[0], version)) {
            (Way::OtherVersion, _) => {
                return Err(origin.invalid(
                    "another release of the crate `nccl` made this id. Build all ranks with one release",
                ));
            }
            (Way::Port(port), Some(mut address)) => {
                address.set_port(port);
                address.into()
            }
            // The first of this host's ranks serves the others.
            _ => {
                let address = local_address(key.derive(&member.network.to_le_bytes()).name());
                let serve = |all: &mut Connections| match all.listen(&address) {
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(()),
                    listening => add_registrar(all, key.clone(), listening?.0, true),
                };
                control.change(serve).map_err(failed)?;
                address
            }
        };
        let registration = Registration {
            key: key.clone(),
            address,
            rank,
            size,
            member,
            listening: None,
            nonce: None,
            is_formed: false,
            outcome: None,
        };
        control.change(|all| {
            for unused in &ids[1..] {
                all.registrars
                    .remove(&Key::new(0, unused.as_bytes()).name());
            }
            all.registrations.insert(id, registration)
        });
        let mut joining = Self::new(control, own, key, Source::Registrar(id));
        // If the registrar cannot be reached, neither can NCCL's root, and NCCL has the better error.
        let nonce = joining.wait(keep_waiting, |all| {
            let registration = &all.registrations[&id];
            registration
                .nonce
                .or(registration.outcome.as_ref().map(|_| 0))
        })?;
        let key = joining.key.derive(&nonce.to_le_bytes());
        let old = std::mem::replace(&mut joining.key, key).name();
        let place = |all: &mut Connections| all.expected.iter().position(|&name| name == old);
        control.change(|all| place(all).map(|index| all.expected[index] = joining.key.name()));
        Ok(joining)
    }

    /// `identity` is the same on all ranks of the child.
    fn child(parent: &Channel, own: Own, identity: Option<u128>, source: Source) -> Result<Self> {
        let identity = identity.map_or_else(nonce, Ok).map_err(failed)?;
        let key = parent.shared.key.derive(&identity.to_le_bytes());
        let mut joining = Self::new(parent.control, own, key, source);
        // After a cancel the parent's family may be in doubt for good.
        let board = parent
            .shared
            .board
            .as_ref()
            .filter(|_| parent.failure().is_none());
        joining.family = board.map(|board| board.family.clone());
        (joining.job, joining.listening) = (Some(parent.shared.job), parent.listening());
        Ok(joining)
    }

    /// For the split of that `number`.
    pub(crate) fn split(
        parent: &Channel,
        own: Own,
        identity: Option<u128>,
        (number, color): (usize, Option<usize>),
    ) -> Result<Self> {
        let source = Source::Split(Arc::clone(&parent.shared), number, color);
        Self::child(parent, own, identity, source)
    }

    /// `excluded` is in order.
    pub(crate) fn shrink(
        parent: &Channel,
        own: Own,
        identity: Option<u128>,
        excluded: &[usize],
    ) -> Result<Self> {
        let place = |(rank, member): (&usize, &Member)| {
            let before = excluded.binary_search(rank).err()?;
            Some((rank - before, member.clone()))
        };
        let roster = parent.shared.roster.iter().filter_map(place).collect();
        Self::child(parent, own, identity, Source::Known(roster))
    }

    fn wait<T>(
        &self,
        keep_waiting: impl Fn() -> Result<()>,
        mut find: impl FnMut(&Connections) -> Option<T>,
    ) -> Result<T> {
        loop {
            match self.control.wait(POLL_INTERVAL, &mut find) {
                Some(found) => return Ok(found),
                None => keep_waiting()?,
            }
        }
    }

    fn tell_parent(&self, place: Option<(usize, usize)>) {
        if let Source::Split(parent, number, _) = &self.source {
            let note = Note::Split(parent.rank, *number, place);
            (self.control).change(|all| {
                all.nodes
                    .all
                    .get_mut(&parent.id)
                    .map(|node| node.post(note))
            });
        }
    }

    fn roster(
        &mut self,
        (rank, size): (usize, usize),
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Roster> {
        match &self.source {
            Source::Alone => Ok([(rank, Member::new(&self.own, rank, self.control.name))].into()),
            Source::Known(roster) => Ok(roster.clone()),
            &Source::Registrar(id) => {
                (self.control)
                    .change(|all| all.registrations.get_mut(&id).map(|it| it.is_formed = true));
                self.wait(keep_waiting, |all| {
                    all.registrations[&id].outcome.as_ref().map(drop)
                })?;
                let registration = self.control.change(|all| all.registrations.remove(&id));
                let registration = registration.expect("only this value removes it");
                self.listening = registration.listening;
                registration
                    .outcome
                    .expect("it was waited for")
                    .map_err(failed)
            }
            Source::Split(parent, number, color) => {
                self.tell_parent(color.zip(Some(rank)));
                let roster = self.wait(keep_waiting, |all| {
                    let Some(notes) = all.nodes.all.get(&parent.id).map(|node| &node.notes) else {
                        return Some(Roster::new());
                    };
                    let places = notes.splits.range((*number, 0)..=(*number, usize::MAX));
                    let member = |(&(_, old), place): (&(_, _), &Option<(usize, usize)>)| {
                        let (_, new) = place.filter(|(other, _)| Some(*other) == *color)?;
                        Some((new, parent.roster.get(&old)?))
                    };
                    let roster = BTreeMap::from_iter(places.filter_map(member));
                    let is_known = |old: &usize| {
                        notes.splits.contains_key(&(*number, *old)) || notes.gone.contains_key(old)
                    };
                    (roster.len() == size || parent.roster.keys().all(is_known)).then(|| {
                        roster
                            .into_iter()
                            .map(|(new, it)| (new, it.clone()))
                            .collect()
                    })
                })?;
                match roster.len() < size && parent.roster.len() == parent.size {
                    true => Err(failed(io::Error::other(
                        "another rank failed or ended meanwhile",
                    ))),
                    false => Ok(roster),
                }
            }
        }
    }

    /// Once NCCL has made the communicator, which errors call by `title`.
    pub(crate) fn finish(
        mut self,
        (rank, size): (usize, usize),
        title: String,
        keep_waiting: impl Fn() -> Result<()>,
    ) -> Result<Channel> {
        let roster = self.roster((rank, size), keep_waiting)?;
        let no_place = || failed(io::Error::other("the roster lacks this rank"));
        let own = roster.get(&rank).ok_or_else(no_place)?;
        let local = roster
            .iter()
            .filter(|(_, member)| member.network == own.network);
        let local = Vec::from_iter(local.map(|(&rank, _)| rank));
        let (is_local, name) = (local.len() == roster.len(), self.key.name());
        let file = self.key.derive(&own.network.to_le_bytes()).name();
        let board = Board::open(file, local, is_local, self.family.take()).map(Arc::new);
        let board = board
            .inspect_err(|error| log::info!("waits use a socket, since /dev/shm fails: {error}"));
        let (job, order) = (self.job.unwrap_or(name), Order::of(self.own.uuid));
        let shared = Shared::new(
            self.key.clone(),
            (job, title),
            (rank, size),
            roster,
            board.ok(),
            order,
        );
        let listening = self.listening.take().filter(|_| !is_local);
        exit::before_all(leave_at_exit);
        Ok(Channel::open(self.control, shared, listening))
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        self.tell_parent(None);
        self.listening = None;
        self.control.change(|all| {
            if let Some(index) = all
                .expected
                .iter()
                .position(|&name| name == self.key.name())
            {
                all.expected.swap_remove(index);
            }
            if let Source::Registrar(id) = self.source {
                all.registrations.remove(&id);
            }
        });
    }
}
