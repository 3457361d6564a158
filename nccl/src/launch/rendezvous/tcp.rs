//! Meeting at a TCP port.
//!
//! The server sends each connection a challenge. The client answers with its hello and its settings,
//! and waits for the reply. Each of the three is signed together with the other side's nonce.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use super::attendance::{Participant, Sealed};
use super::meeting::{GRACE, Meeting, Rendezvous};
use super::tcp_server::{MAGIC, STRANGER, serve};
use super::wire::{Reply, padded};
use crate::net::os::nonce;
use crate::net::signing::{Key, SIGNATURE_BYTES};
use crate::net::socket::Address;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::types::error::{Error, Result};
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

/// How long rank 0 tries for a port that something else holds.
const BIND_LIMIT: Duration = Duration::from_secs(2);

const HELD_BY_A_CONNECTION: &str = "the port is taken, yet nothing listens there. Choose one below \
                                    32768, since Linux hands higher ones to outgoing connections";

/// Meets at a TCP port on rank 0's host, which is open only while the ranks meet.
///
/// Given an IP address of its host, or `localhost`, rank 0 listens there alone. Given any other
/// name, it listens on every interface. Nothing is encrypted.
///
/// Each side signs the other's random challenge with HMAC-SHA-256. No message states its length, and none is
/// longer than 2,201 bytes. Junk, silence and another job's ranks are dropped without delaying the job.
/// Rank 0 needs an open file for each rank, and says so if `ulimit -n` is too low.
#[derive(Clone)]
pub struct TcpRendezvous {
    address: Address,
    job: String,
    secret: Vec<u8>,
    /// False if rank 0 listens only at the address.
    on_every_interface: bool,
}

impl TcpRendezvous {
    /// Takes `host:port`, `[::1]:port` or `tcp://host:port`. The name need not resolve yet.
    ///
    /// # Errors
    /// If `address` has none of these forms.
    pub fn new(address: &str) -> Result<Self> {
        Address::parse(address).map(Self::at)
    }

    pub(crate) fn at(address: Address) -> Self {
        Self {
            on_every_interface: !address.names_an_interface(),
            address,
            job: String::new(),
            secret: Vec::new(),
        }
    }

    /// Names the job. Ranks that give another name are turned away.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = name.into();
        self
    }

    /// Makes the ranks prove to each other that they know `secret`, which is never sent.
    /// Use a long random one, since an eavesdropper can try guesses.
    #[must_use]
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.secret = secret.as_ref().to_vec();
        self
    }

    /// For a rank 0 that was told `localhost`, where other hosts were told its name.
    pub(crate) fn on_every_interface(mut self, wanted: bool) -> Self {
        self.on_every_interface |= wanted;
        self
    }

    /// How the server's errors name this channel.
    fn as_server(&self) -> String {
        match Address::is_loopback(self.address.host()) && !self.on_every_interface {
            true => format!("{self} (which no other host can reach)"),
            false => self.to_string(),
        }
    }

    fn cannot_listen(&self, error: &io::Error) -> Error {
        LaunchError::channel(
            self,
            format_args!("rank 0 cannot listen there ({error}). Choose another port"),
        )
        .into()
    }

    /// With `must_serve`, an address that is not this host's is taken to lead here all the same,
    /// as that of a Kubernetes service does.
    fn listen(&self, deadline: Deadline, must_serve: bool) -> io::Result<TcpListener> {
        if !self.on_every_interface || !must_serve {
            let mut addresses = self.address.resolve(deadline)?.into_iter();
            match addresses.find(|address| TcpListener::bind((address.ip(), 0)).is_ok()) {
                Some(own) if !self.on_every_interface => return TcpListener::bind(own),
                None if !must_serve => return Err(io::ErrorKind::AddrNotAvailable.into()),
                _ => {}
            }
        }
        let port = self.address.port.get();
        match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
            }
            both_families => both_families,
        }
    }

    /// Fails with `InvalidData` if trying again is of no use.
    fn request(
        &self,
        key: &Key,
        participant: &Participant<'_>,
        deadline: Deadline,
    ) -> io::Result<Vec<u8>> {
        let fatal = |reason: &str| io::Error::new(io::ErrorKind::InvalidData, reason);
        let mut socket = self.address.connect(deadline)?;
        if socket.receive()? != *MAGIC {
            return Err(fatal("another program listens there. Choose another port"));
        }
        let challenge = u128::from_le_bytes(socket.receive()?);
        let hello = participant.hello(nonce()?);
        let parts = [hello.encode(), padded(&participant.meeting.settings)];
        socket.write_all(&parts.map(|part| key.sign(challenge, part)).concat())?;

        // The reply is one small write: its first byte comes in time, or none does.
        let [first] = match socket.receive() {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                // The server answers a client that leaves with the ranks that are missing.
                socket.stream.shutdown(Shutdown::Write)?;
                socket.deadline = Deadline::after(Some(GRACE));
                socket.receive()?
            }
            received => received?,
        };
        socket.deadline = socket.deadline.extended(GRACE);
        let (mut answer, most) = (vec![first], Reply::MOST_BYTES + SIGNATURE_BYTES);
        // The signature tells whether all of it came, however the stream ends.
        let _ = socket.take(most as u64).read_to_end(&mut answer);
        match key.verify(hello.nonce, &answer) {
            Some(reply) => Ok(reply.to_vec()),
            None if first != STRANGER[0] => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Err(fatal(
                "the job that listens there has another name or secret. Give each job its own \
                 port, and all of its ranks the same NCCL_RS_JOB and NCCL_RS_SECRET",
            )),
        }
    }
}

impl Sealed for TcpRendezvous {
    fn attend(&self, participant: &Participant<'_>) -> Result<UniqueId> {
        let key = Key::new(participant.topic(&self.job), &self.secret);
        let regrouping = participant.survivors.is_some();
        // Among survivors any rank at the address can be the server, since any rank can be dead.
        let must_serve = !regrouping && participant.meeting.rank() == 0;
        let deadline = participant.meeting.deadline;
        let mut bind_deadline = None;
        let mut last_failure = None;
        let backoff = Backoff::doubling();
        loop {
            participant.check()?;
            let mut is_taken = false;
            if must_serve || regrouping {
                match self.listen(deadline, must_serve) {
                    Ok(listener) => return serve(listener, &key, participant, &self.as_server()),
                    Err(error) if must_serve && error.kind() != io::ErrorKind::AddrInUse => {
                        return Err(self.cannot_listen(&error));
                    }
                    Err(error) => is_taken = error.kind() == io::ErrorKind::AddrInUse,
                }
            }
            // If the port is taken, rank 0 connects too, to find out whether there is a second rank 0.
            let deadline = if must_serve {
                *bind_deadline.get_or_insert(deadline.within(BIND_LIMIT))
            } else {
                deadline
            };
            match self.request(&key, participant, deadline) {
                Ok(reply) if participant.can_retry_after(&reply) => {}
                Ok(reply) => return participant.client_outcome(self, &reply),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    participant.check()?;
                    return Err(LaunchError::channel(self, error).into());
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    last_failure.get_or_insert(error);
                }
                Err(error) if is_taken && error.kind() == io::ErrorKind::ConnectionRefused => {
                    last_failure = Some(io::Error::other(HELD_BY_A_CONNECTION));
                }
                Err(error) => last_failure = Some(error),
            }
            if !backoff.pause_before(deadline) {
                break;
            }
        }
        if must_serve {
            return Err(self.cannot_listen(&io::ErrorKind::AddrInUse.into()));
        }
        let cause = last_failure
            .map(|error| format!(" ({error})"))
            .unwrap_or_default();
        let missing = if regrouping {
            MissingRanks::default()
        } else {
            MissingRanks::new(1, [0])
        };
        Err(participant
            .meeting
            .timeout(format_args!("{self}{cause}"), missing))
    }

    /// Only a process on the address's host can be the server, so all servers share this folder.
    fn record_folder(&self) -> PathBuf {
        std::env::temp_dir()
    }
}

impl Rendezvous for TcpRendezvous {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        self.attend(&Participant::new(meeting, make_id))
    }
}

impl fmt::Display for TcpRendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp://{}", self.address)
    }
}

/// Leaves out the secret.
impl fmt::Debug for TcpRendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpRendezvous")
            .field("address", &self.address)
            .field("job", &self.job)
            .finish_non_exhaustive()
    }
}
