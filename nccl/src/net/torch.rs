//! A client of PyTorch's `TCPStore`.
//!
//! A request is one byte for its kind, then its fields. A key or a value is its length, as a `u64`
//! in the machine's byte order, then its bytes.

use std::collections::HashMap;
use std::io::{self, Read, Write};

use super::socket::Socket;
use super::store::KvStore;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const DELETE_KEY: u8 = 8;
const APPEND: u8 = 9;
const VALIDATION_NUMBER: u32 = 0x3c85_f7ce;

/// Enough for the messages of a million ranks.
const VALUE_LIMIT: u64 = 128 << 20;
/// Shorter than every value of ours.
const ABSENT: &[u8] = b"-";

pub(crate) struct Store {
    socket: Socket,
    /// Bytes of each inbox that were handed out already.
    collected: HashMap<String, usize>,
}

/// Asks as a store's client would, and returns the first bytes from whatever listens there.
pub(crate) fn first_answer(socket: Socket) -> io::Result<[u8; 8]> {
    let mut store = Store::open(socket)?;
    store.request(DELETE_KEY, "never-set", &[])?;
    store.socket.receive()
}

impl Store {
    pub fn open(mut socket: Socket) -> io::Result<Self> {
        socket.write_all(&[&[VALIDATE][..], &VALIDATION_NUMBER.to_ne_bytes()].concat())?;
        let collected = HashMap::new();
        Ok(Self { socket, collected })
    }

    fn request(&mut self, kind: u8, name: &str, values: &[&[u8]]) -> io::Result<()> {
        let key = format!("/nccl-rs/{name}");
        let mut request = vec![kind];
        for field in [key.as_bytes()].iter().chain(values) {
            request.extend(framed(field));
        }
        self.socket.write_all(&request)
    }
}

fn framed(field: &[u8]) -> Vec<u8> {
    [&(field.len() as u64).to_ne_bytes(), field].concat()
}

fn read_value(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    reader.read_exact(&mut length)?;
    let length = u64::from_ne_bytes(length);
    if length > VALUE_LIMIT {
        return Err(io::Error::other(format!(
            "it announced a value of {length} bytes, so it is no such store"
        )));
    }
    let mut value = Vec::new();
    match reader.take(length).read_to_end(&mut value)? as u64 == length {
        true => Ok(value),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

impl KvStore for Store {
    fn set(&mut self, name: &str, value: &[u8]) -> io::Result<()> {
        self.request(SET, name, &[value])
    }

    /// A plain get is an error for a key that is absent. Comparing changes nothing here, and
    /// answers with the key's value or, if it has none, with the value expected.
    fn get(&mut self, name: &str) -> io::Result<Option<Vec<u8>>> {
        self.request(COMPARE_SET, name, &[ABSENT, ABSENT])?;
        Ok(Some(read_value(&mut self.socket)?).filter(|value| value != ABSENT))
    }

    fn remove(&mut self, name: &str) {
        let _count = self
            .request(DELETE_KEY, name, &[])
            .and_then(|()| self.socket.receive::<8>());
    }

    fn send(&mut self, inbox: &str, message: &[u8]) -> io::Result<()> {
        self.request(APPEND, inbox, &[message])
    }

    fn receive(&mut self, inbox: &str) -> io::Result<Vec<Vec<u8>>> {
        let all = self.get(inbox)?.unwrap_or_default();
        let collected = self.collected.insert(inbox.to_owned(), all.len());
        let new = all.get(collected.unwrap_or(0)..).unwrap_or_default();
        Ok(vec![new.to_vec()])
    }

    fn remove_inbox(&mut self, inbox: &str) {
        self.remove(inbox);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_reads_back_whole_or_not_at_all(value: Vec<u8>, cut: prop::sample::Index) {
            let frame = framed(&value);
            prop_assert_eq!(read_value(&mut &[&frame[..], b"next"].concat()[..]).unwrap(), value);
            prop_assert!(read_value(&mut &frame[..cut.index(frame.len())]).is_err());
        }

        #[test]
        fn a_huge_length_is_refused_unread(length in VALUE_LIMIT + 1..) {
            let length = length.to_ne_bytes();
            prop_assert!(read_value(&mut length.chain(io::repeat(0))).unwrap_err().to_string().contains("announced"));
        }
    }
}
