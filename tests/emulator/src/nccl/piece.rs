//! The data that a kernel sends to a peer, followed by what only the emulator knows about it.

use super::network::Payload;
use crate::cuda::marks::{self, Garbage};

/// The sender's call, and the data's mark.
const TRAILER_BYTES: usize = 9;

pub struct Piece<'a> {
    pub data: &'a [u8],
    /// What the two ends should agree on, though the transfer finishes if they do not.
    pub call: u64,
}

impl<'a> Piece<'a> {
    /// `data` is marked if the running job has read garbage.
    pub fn pack(mut data: Vec<u8>, call: u64) -> Payload {
        data.reserve_exact(TRAILER_BYTES);
        data.extend(call.to_le_bytes());
        data.push(marks::noted().map_or(0, |garbage| garbage as u8));
        data.into()
    }

    /// Counts as a read by the running job. `None` for the empty payload that stands in for a
    /// piece which garbage has overtaken.
    pub fn unpack(payload: &'a [u8]) -> Option<Self> {
        let (data, &[call @ .., mark]) = payload.split_last_chunk::<TRAILER_BYTES>()?;
        let kinds = [Garbage::Cancelled, Garbage::CallsDiffered];
        let garbage = kinds.into_iter().find(|&kind| kind as u8 == mark);
        marks::note(garbage.filter(|_| !data.is_empty()));
        let call = u64::from_le_bytes(call);
        Some(Self { data, call })
    }
}
