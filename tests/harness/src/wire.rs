//! The messages between a rank and the parent: a kind, a length and some bytes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

/// Tells a child its layout, its device count, its first rank and each rank's socket.
pub const ASSIGNMENT_VARIABLE: &str = "NCCL_HARNESS_CHILD";
pub const SCRATCH_VARIABLE: &str = "NCCL_HARNESS_SCRATCH";

/// To a rank: the name of a case.
pub const RUN: u8 = 0;
/// From a rank: its share of an all-gather. To a rank: one such message for each rank.
pub const SHARE: u8 = 1;
pub const NOTE: u8 = 2;
pub const PASSED: u8 = 3;
pub const FAILED: u8 = 4;
pub const SKIPPED: u8 = 5;

pub fn send(mut socket: &UnixStream, kind: u8, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[kind][..], &bytes.len().to_ne_bytes(), bytes].concat())
}

pub fn receive(mut socket: &UnixStream) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 1 + size_of::<usize>()];
    socket.read_exact(&mut header)?;
    let [kind, len @ ..] = header;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut bytes)?;
    Ok((kind, bytes))
}
