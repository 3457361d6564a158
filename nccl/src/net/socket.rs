//! Addresses, and sockets that keep a deadline.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::num::NonZeroU16;
use std::time::Duration;

use super::os::with_deadline;
use crate::os::deadline::Deadline;
use crate::types::error::{Origin, Result};

/// How long one of a name's addresses may stay silent before the next has its turn.
const CONNECT_LIMIT: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    host: String,
    pub port: NonZeroU16,
}

impl Address {
    pub fn new(host: &str, port: NonZeroU16) -> Option<Self> {
        let host = unbracketed(host);
        let is_name = !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let without_zone = host.split_once('%').map_or(host, |(address, _)| address);
        (is_name || without_zone.parse::<Ipv6Addr>().is_ok()).then(|| Self {
            host: host.to_owned(),
            port,
        })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let bare = text.trim().trim_end_matches('/');
        let bare = bare
            .split_once("://")
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("tcp"))
            .map_or(bare, |(_, rest)| rest);
        let address = bare
            .rsplit_once(':')
            .and_then(|(host, port)| Self::new(host, port.trim().parse().ok()?));
        address.ok_or_else(|| {
            Origin::new("rendezvous").invalid(format!(
                "the address is {text:?} but must be `host:port`, with a port from 1 to 65535"
            ))
        })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn is_loopback(host: &str) -> bool {
        host.eq_ignore_ascii_case("localhost")
            || unbracketed(host)
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Whether the host means one interface. Other names often resolve to loopback on their own host.
    pub fn names_an_interface(&self) -> bool {
        Self::is_loopback(&self.host) || self.host.parse::<IpAddr>().is_ok()
    }

    pub fn resolve(&self, deadline: Deadline) -> io::Result<Vec<SocketAddr>> {
        let (host, port) = (self.host.clone(), self.port.get());
        match host.parse() {
            Ok(ip) => Ok(vec![SocketAddr::new(ip, port)]),
            Err(_) => with_deadline(deadline, move || {
                Ok((host, port).to_socket_addrs()?.collect())
            }),
        }
    }

    /// Fails with `ConnectionRefused` only if none of the name's addresses stayed silent.
    pub fn connect(&self, deadline: Deadline) -> io::Result<Socket> {
        let mut failures = Vec::new();
        for address in self.resolve(deadline)? {
            let limit = deadline
                .within(CONNECT_LIMIT)
                .for_socket()?
                .unwrap_or(CONNECT_LIMIT);
            match TcpStream::connect_timeout(&address, limit) {
                // Before anyone listens, the kernel can pick the very port to connect from.
                Ok(stream) if stream.local_addr()? == address => {
                    failures.push(io::ErrorKind::ConnectionRefused.into())
                }
                Ok(stream) => {
                    return stream
                        .set_nodelay(true)
                        .map(|()| Socket { stream, deadline });
                }
                Err(error) => failures.push(error),
            }
        }
        let failure = failures.into_iter().max_by_key(|error| match error.kind() {
            io::ErrorKind::TimedOut => 2,
            io::ErrorKind::ConnectionRefused => 1,
            _ => 0,
        });
        Err(failure.unwrap_or(io::ErrorKind::AddrNotAvailable.into()))
    }
}

fn unbracketed(host: &str) -> &str {
    let host = host.trim();
    host.strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
        .unwrap_or(host)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// A stream socket whose reads and writes fail with `TimedOut` at the deadline, however slowly
/// the peer sends.
pub(crate) struct Socket {
    pub stream: TcpStream,
    pub deadline: Deadline,
}

impl Socket {
    pub fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }
}

/// Repeats `call` with the time left. The kernel's clock also runs while the process is stopped,
/// so only the deadline can say that the time is up.
fn until(
    deadline: Deadline,
    mut call: impl FnMut(Option<Duration>) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match call(deadline.for_socket()?) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        until(self.deadline, |left| {
            self.stream.set_read_timeout(left)?;
            self.stream.read(buffer)
        })
    }
}

impl Write for Socket {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        until(self.deadline, |left| {
            self.stream.set_write_timeout(left)?;
            self.stream.write(buffer)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    #[test]
    fn addresses_parse_as_people_type_them() {
        for (text, shown) in [
            (" a-1.b : 80 ", "a-1.b:80"),
            ("TCP://10.0.0.1:1/", "10.0.0.1:1"),
            ("[::1]:2", "[::1]:2"),
            ("[fe80::1%eth0]:2", "[fe80::1%eth0]:2"),
        ] {
            assert_eq!(Address::parse(text).unwrap().to_string(), shown);
        }
        for text in [
            "",
            "a",
            ":1",
            "a:",
            "a:0",
            "a:65536",
            "a b:1",
            "a:1:2",
            "http://a:1",
        ] {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_deadline_ends_a_wait() {
        let mut outcomes = [Err(io::ErrorKind::WouldBlock.into()), Ok(7)].into_iter();
        let late = Deadline::after(Some(Duration::from_secs(600)));
        assert_eq!(until(late, |_| outcomes.next().unwrap()).unwrap(), 7);
        let soon = Deadline::after(Some(Duration::from_millis(1)));
        let error = until(soon, |_| Err(io::ErrorKind::WouldBlock.into())).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_accepted_address_reads_back(text in r"(tcp://)?[ \[]?[a1:.%é]{0,6}\]?:[0-9]{0,6}") {
            if let Ok(address) = Address::parse(&text) {
                prop_assert_eq!(Address::parse(&address.to_string()).unwrap(), address);
            }
        }
    }
}
