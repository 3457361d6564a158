//! Carries messages between processes.
//!
//! A process has one listener and, for each process that it talks to, one connection each way.
//! They outlast communicators, so the end of a connection means that the process is gone, and a
//! peer that merely aborts or is stopped goes unnoticed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};

use super::status::{Status, refuse};
use super::{Result, inbox, rendezvous, to_bytes, to_words};
use crate::boundary::{lock, spawn};
use crate::settings::variable;

/// Where a process listens. The token tells it from an earlier one that had the same port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub socket: u64,
    pub token: u64,
}

pub type Payload = Arc<Vec<u8>>;

pub struct Message {
    /// An inbox, or a rendezvous.
    pub target: u64,
    pub source: usize,
    pub tag: u64,
    /// Unless 0, the device address at which the payload is stored on arrival.
    pub store_at: u64,
    pub payload: Payload,
}

/// A message, and a value that is dropped once it has left the process or never will.
type Outgoing = (Message, Box<dyn Send>);

struct Peers {
    links: BTreeMap<Process, Sender<Outgoing>>,
    dead: BTreeSet<Process>,
}

static PEERS: Mutex<Peers> = Mutex::new(Peers {
    links: BTreeMap::new(),
    dead: BTreeSet::new(),
});
static THIS_PROCESS: LazyLock<std::result::Result<Process, String>> =
    LazyLock::new(|| listen().map_err(|error| error.to_string()));

pub fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

pub fn this_process() -> Result<Process> {
    THIS_PROCESS
        .as_ref()
        .copied()
        .or_else(|why| refuse(Status::INVALID_USAGE, why))
}

pub fn address(process: Process) -> SocketAddrV4 {
    SocketAddrV4::new(
        Ipv4Addr::from_bits((process.socket >> 16) as u32),
        process.socket as u16,
    )
}

pub fn is_dead(process: Process) -> bool {
    lock(&PEERS).dead.contains(&process)
}

/// Never blocks. `receipt` is dropped once the message is out of this process's hands.
pub fn send(to: Process, message: Message, receipt: impl Send + 'static) {
    if this_process() == Ok(to) {
        deliver(message);
    } else if let Some(link) = link(to) {
        let _ = link.send((message, Box::new(receipt)));
    }
}

fn deliver(message: Message) {
    if message.tag == rendezvous::CHECK_IN {
        rendezvous::check_in(message)
    } else {
        inbox::deliver(message)
    }
}

fn interface_address() -> io::Result<Ipv4Addr> {
    let Some(setting) = variable("NCCL_SOCKET_IFNAME").filter(|setting| setting != "lo") else {
        return Ok(Ipv4Addr::LOCALHOST);
    };
    let (excluded, names) = setting
        .strip_prefix('^')
        .map_or((false, &*setting), |rest| (true, rest));
    let named = |interface: &str| match names.strip_prefix('=') {
        Some(exact) => exact.split(',').any(|name| name == interface),
        None => names.split(',').any(|prefix| interface.starts_with(prefix)),
    };
    let found = if_addrs::get_if_addrs()?
        .into_iter()
        .find_map(|interface| match interface.ip() {
            IpAddr::V4(address) if named(&interface.name) != excluded => Some(address),
            _ => None,
        });
    found.ok_or_else(|| {
        io::Error::other(format!(
            "no socket interface matches NCCL_SOCKET_IFNAME={setting}"
        ))
    })
}

fn listen() -> io::Result<Process> {
    let address = interface_address()?;
    let listener = TcpListener::bind((address, 0))?;
    let socket = (u64::from(address.to_bits()) << 16) | u64::from(listener.local_addr()?.port());
    let own = Process {
        socket,
        token: random(),
    };
    spawn("listener", move || {
        for connection in listener.incoming().map_while(io::Result::ok) {
            spawn("reader", move || read_messages(connection, own));
        }
    });
    Ok(own)
}

fn link(to: Process) -> Option<Sender<Outgoing>> {
    let own = this_process().ok()?;
    let mut peers = lock(&PEERS);
    if peers.dead.contains(&to) {
        return None;
    }
    let open = || {
        let (sender, messages) = channel();
        spawn("writer", move || match TcpStream::connect(address(to)) {
            // After a failed write the reader decides, once it has seen the peer's last message.
            Ok(connection) => drop(write_messages(
                connection,
                [own.socket, own.token, to.token],
                messages,
            )),
            Err(_) => mark_dead(to),
        });
        sender
    };
    Some(peers.links.entry(to).or_insert_with(open).clone())
}

fn mark_dead(process: Process) {
    let mut peers = lock(&PEERS);
    peers.dead.insert(process);
    peers.links.remove(&process);
    drop(peers);
    inbox::wake_all();
}

fn write_messages(
    mut connection: TcpStream,
    greeting: [u64; 3],
    messages: Receiver<Outgoing>,
) -> io::Result<()> {
    connection.set_nodelay(true)?;
    connection.write_all(&to_bytes(&greeting))?;
    for (
        Message {
            target,
            source,
            tag,
            store_at,
            payload,
        },
        _receipt,
    ) in messages
    {
        let mut frame = to_bytes(&[target, source as u64, tag, store_at, payload.len() as u64]);
        frame.extend_from_slice(&payload);
        connection.write_all(&frame)?;
    }
    Ok(())
}

fn read_words<const N: usize>(connection: &mut impl Read) -> io::Result<[u64; N]> {
    let mut bytes = vec![0; N * 8];
    connection.read_exact(&mut bytes)?;
    Ok(to_words(&bytes).try_into().unwrap())
}

fn read_messages(connection: TcpStream, own: Process) {
    let mut connection = BufReader::new(connection);
    let peer = match read_words(&mut connection) {
        Ok([socket, token, meant_for]) if meant_for == own.token => Process { socket, token },
        _ => return,
    };
    // Connecting back lets the peer notice when this process ends.
    link(peer);
    while let Ok([target, source, tag, store_at, len]) = read_words(&mut connection) {
        let mut payload = vec![0; len as usize];
        if connection.read_exact(&mut payload).is_err() {
            break;
        }
        deliver(Message {
            target,
            source: source as usize,
            tag,
            store_at,
            payload: payload.into(),
        });
    }
    mark_dead(peer);
}
