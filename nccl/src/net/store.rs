//! Storage that several processes share, and that outlives them.

use std::io;

pub(crate) trait KvStore {
    /// Replaces the value atomically: no reader sees a part of it.
    fn set(&mut self, name: &str, value: &[u8]) -> io::Result<()>;
    fn get(&mut self, name: &str) -> io::Result<Option<Vec<u8>>>;
    /// Only cleans up, so errors are ignored.
    fn remove(&mut self, name: &str);
    fn send(&mut self, inbox: &str, message: &[u8]) -> io::Result<()>;
    /// The messages since the last call, each sender's in order. Some may be joined into one.
    fn receive(&mut self, inbox: &str) -> io::Result<Vec<Vec<u8>>>;
    fn remove_inbox(&mut self, inbox: &str);
}
