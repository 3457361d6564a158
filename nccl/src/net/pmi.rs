//! A client of PMI-1: lines of `key=value` words on a socket that the launcher left open.

use std::io::{self, BufRead, BufReader, Read, Write};

use super::os::inherited_socket;
use super::socket::Socket;
use crate::os::deadline::Deadline;

/// The protocol's own limit is 1024.
const LINE_LIMIT: u64 = 4096;
/// A text is stored in parts of this many bytes, to keep within that. A shorter part ends it.
const PART_BYTES: usize = 256;
const MOST_PARTS: usize = 16;

pub(crate) struct Client {
    socket: BufReader<Socket>,
    store: String,
}

impl Client {
    pub fn connect(descriptor: usize, deadline: Deadline) -> io::Result<Self> {
        let inherited = inherited_socket(descriptor as i32)
            .map_err(|error| io::Error::other(format!("PMI_FD is {descriptor}, but {error}")))?;
        // It may be a Unix socket. Reads, writes and their timeouts are the same calls for both.
        let socket = Socket {
            stream: inherited.into(),
            deadline,
        };
        let mut client = Self {
            socket: BufReader::new(socket),
            store: String::new(),
        };
        client.request(
            "cmd=init pmi_version=1 pmi_subversion=1",
            "response_to_init",
        )?;
        client.store = client
            .request("cmd=get_my_kvsname", "my_kvsname")?
            .require("kvsname")?;
        Ok(client)
    }

    pub fn set_deadline(&mut self, deadline: Deadline) {
        self.socket.get_mut().deadline = deadline;
    }

    /// The others can read `word` after the next barrier.
    pub fn put(&mut self, key: &str, word: &str) -> io::Result<()> {
        let request = format!("cmd=put kvsname={} key={key} value={word}", self.store);
        self.request(&request, "put_result").map(drop)
    }

    pub fn get(&mut self, key: &str) -> io::Result<Option<String>> {
        let request = format!("cmd=get kvsname={} key={key}", self.store);
        let found = self.ask(&request, "get_result")?.succeeded().ok();
        found.map(|found| found.require("value")).transpose()
    }

    /// A value is one word that is never empty, so a text is stored as `x` and hexadecimal digits.
    pub fn put_text(&mut self, key: &str, text: &str) -> io::Result<()> {
        for index in 0..=text.len() / PART_BYTES {
            let part = text.as_bytes().chunks(PART_BYTES).nth(index);
            let digits = hex::encode(part.unwrap_or_default());
            self.put(&format!("{key}-{index}"), &format!("x{digits}"))?;
        }
        Ok(())
    }

    pub fn get_text(&mut self, key: &str) -> io::Result<Option<String>> {
        let mut bytes = Vec::new();
        for index in 0..MOST_PARTS {
            let Some(word) = self.get(&format!("{key}-{index}"))? else {
                return Ok(None);
            };
            let part = hex::decode(word.trim_start_matches('x')).map_err(io::Error::other)?;
            bytes.extend(&part);
            if part.len() < PART_BYTES {
                break;
            }
        }
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn barrier(&mut self) -> io::Result<()> {
        self.request("cmd=barrier_in", "barrier_out").map(drop)
    }

    pub fn finalize(&mut self) {
        let _ = self.request("cmd=finalize", "finalize_ack");
    }

    fn request(&mut self, request: &str, expected: &str) -> io::Result<Response> {
        self.ask(request, expected)?.succeeded()
    }

    fn ask(&mut self, request: &str, expected: &str) -> io::Result<Response> {
        let line = format!("{request}\n");
        self.socket.get_mut().write_all(line.as_bytes())?;
        Response::read(&mut self.socket, expected)
    }
}

/// Launchers add fields of their own, in any order.
#[derive(Debug)]
struct Response(String);

impl Response {
    fn read(reader: &mut impl BufRead, expected: &str) -> io::Result<Self> {
        let mut line = String::new();
        reader.take(LINE_LIMIT).read_line(&mut line)?;
        let response = Self(line);
        if !response.0.ends_with('\n') {
            return Err(io::Error::other(
                "the launcher closed it, or sent an endless line",
            ));
        }
        if response.field("cmd") != Some(expected) {
            return Err(io::Error::other(format!(
                "expected {expected}, but the launcher said {:?}",
                response.0.trim()
            )));
        }
        Ok(response)
    }

    fn succeeded(self) -> io::Result<Self> {
        match self.field("rc") {
            None | Some("0") => Ok(self),
            _ => Err(io::Error::other(format!(
                "the launcher refused: {:?}",
                self.0.trim()
            ))),
        }
    }

    fn field(&self, key: &str) -> Option<&str> {
        self.0
            .split_whitespace()
            .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn require(&self, key: &str) -> io::Result<String> {
        let value = self.field(key).map(str::to_owned);
        value.ok_or_else(|| {
            io::Error::other(format!(
                "the launcher's answer {:?} has no {key}",
                self.0.trim()
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    #[test]
    fn failures_and_endless_lines_are_errors() {
        for line in ["", "cmd=a", "cmd=b\n", "cmd=a rc=-1 msg=no_such_key\n"] {
            let response = Response::read(&mut line.as_bytes(), "a");
            assert!(response.and_then(Response::succeeded).is_err(), "{line}");
        }
        assert!(Response::read(&mut BufReader::new(io::repeat(b'a')), "a").is_err());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fields_are_found_among_others_in_any_order(
            value in "[!-~]{0,256}",
            others in prop::collection::vec("(value|rc|cmd)[a-z]=[!-~]{0,8}", 0..4),
            turn: prop::sample::Index,
        ) {
            let mut words = [others, vec!["cmd=a".into(), "rc=0".into(), format!("value={value}")]].concat();
            let turn = turn.index(words.len());
            words.rotate_left(turn);
            let response = Response::read(&mut format!("{} \n", words.join("  ")).as_bytes(), "a").unwrap();
            prop_assert_eq!(response.require("value").unwrap(), value);
        }

        #[test]
        fn junk_is_no_reply(junk: Vec<u8>) {
            prop_assert!(Response::read(&mut &junk[..], "barrier_out").is_err());
        }
    }
}
