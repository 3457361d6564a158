//! Unique ids. The process that made an id collects its ranks, and then tells each who the others are.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::comm::Comm;
use super::inbox::{Expected, tag};
use super::network::{self, Message, Payload, Process};
use super::status::{Status, refuse};
use super::{Result, hash, to_bytes, to_words};
use crate::boundary::lock;
use crate::settings::{SETTINGS, variable};

pub const CHECK_IN: u64 = 0;
/// Where the emulator's own fields begin in an id.
const OWN: usize = 40;
/// A greeting takes a connection and two threads for each pair of processes.
const MOST_TO_GREET: usize = 64;
const MAGIC: u64 = u64::from_le_bytes(*b"emulated");

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// What a rank's peers know about it.
#[derive(Clone, Copy)]
pub struct Member {
    pub process: Process,
    pub inbox: u64,
    /// The host and the device on it.
    gpu: [u64; 2],
}

impl Member {
    const WORDS: usize = 5;

    pub fn of(comm: &Comm) -> Result<Self> {
        let host = hash(variable("NCCL_HOSTID").unwrap_or_default().bytes());
        Ok(Self {
            process: network::this_process()?,
            inbox: comm.inbox.id,
            gpu: [host, comm.device as u64],
        })
    }

    pub fn host(&self) -> u64 {
        self.gpu[0]
    }

    pub fn device(&self) -> i32 {
        self.gpu[1] as i32
    }

    pub fn words(&self) -> [u64; Self::WORDS] {
        [
            self.process.socket,
            self.process.token,
            self.inbox,
            self.gpu[0],
            self.gpu[1],
        ]
    }

    pub fn from_words(words: &[u64]) -> Self {
        Self {
            process: Process {
                socket: words[0],
                token: words[1],
            },
            inbox: words[2],
            gpu: [words[3], words[4]],
        }
    }
}

/// For each unused id, the size that each rank gave and who it is.
type Arrivals = BTreeMap<usize, (u64, Member)>;
static OPEN: Mutex<BTreeMap<u64, Arrivals>> = Mutex::new(BTreeMap::new());

pub fn new_id() -> Result<UniqueId> {
    let (process, meeting) = (network::this_process()?, network::random());
    lock(&OPEN).insert(meeting, Arrivals::new());
    let mut id = [0; 128];
    // NCCL's begins with a `sockaddr_in`, which from 2.16 on follows a random number.
    let (start, address) = (
        if SETTINGS.version < 21600 { 0 } else { 8 },
        network::address(process),
    );
    id[start..][..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    id[start + 2..][..2].copy_from_slice(&address.port().to_be_bytes());
    id[start + 4..][..4].copy_from_slice(&address.ip().octets());
    id[OWN..][..32].copy_from_slice(&to_bytes(&[MAGIC, process.socket, process.token, meeting]));
    Ok(UniqueId(id))
}

/// A used id, a rank that comes twice or a disputed size leaves everyone waiting, as in NCCL.
pub fn check_in(message: Message) {
    let words = to_words(&message.payload);
    let mut open = lock(&OPEN);
    let Some(arrivals) = open.get_mut(&message.target) else {
        return;
    };
    let size = words[0];
    let twice = arrivals
        .insert(message.source, (size, Member::from_words(&words[1..])))
        .is_some();
    if twice || arrivals.values().any(|(given, _)| *given != size) {
        open.remove(&message.target);
    } else if arrivals.len() as u64 == size {
        let members: Vec<Member> = arrivals.values().map(|(_, member)| *member).collect();
        open.remove(&message.target);
        let roster = Payload::new(
            members
                .iter()
                .flat_map(|member| to_bytes(&member.words()))
                .collect(),
        );
        for member in members {
            let message = Message {
                target: member.inbox,
                source: 0,
                tag: tag("roster", &[]),
                store_at: 0,
                payload: roster.clone(),
            };
            network::send(member.process, message, ());
        }
    }
}

/// Blocks until every rank has arrived.
pub fn meet(comm: &Comm, id: UniqueId, rank: usize, size: usize) -> Result {
    let [MAGIC, socket, token, meeting, ..] = to_words(&id.0[OWN..])[..] else {
        return refuse(
            Status::SYSTEM_ERROR,
            "the unique id did not come from ncclGetUniqueId",
        );
    };
    let process = Process { socket, token };
    let payload = to_bytes(&[&[size as u64], &Member::of(comm)?.words()[..]].concat()).into();
    comm.inbox.send(
        process,
        Message {
            target: meeting,
            source: rank,
            tag: CHECK_IN,
            store_at: 0,
            payload,
        },
    );
    let roster = comm.inbox.receive(&[Expected {
        process,
        source: 0,
        tag: tag("roster", &[]),
    }])?;
    let members = to_words(&roster[0])
        .chunks(Member::WORDS)
        .map(Member::from_words)
        .collect();
    settle(comm, rank, members)
}

/// Gives a communicator its members, once all have answered.
fn settle(comm: &Comm, rank: usize, members: Vec<Member>) -> Result {
    let sharing =
        SETTINGS.version >= 23003 && variable("NCCL_MULTI_RANK_GPU_ENABLE").as_deref() == Some("1");
    let duplicate = (0..members.len()).find_map(|first| {
        (first + 1..members.len())
            .find(|&second| members[first].gpu == members[second].gpu)
            .map(|second| (first, second))
    });
    let is_small = members.len() <= MOST_TO_GREET;
    comm.set_members(rank, members);
    if is_small {
        comm.all_gather("hello", &[])?;
    }
    match duplicate {
        Some((first, second)) if !sharing => refuse(
            if SETTINGS.version == 21505 {
                Status::INTERNAL_ERROR
            } else {
                Status::INVALID_USAGE
            },
            &format!("Duplicate GPU detected : rank {first} and rank {second} share a device"),
        ),
        _ => Ok(()),
    }
}
