//! The way to an id's registrar, in bytes of the id that NCCL leaves unused.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use nccl_sys::Version;

use crate::types::unique_id::UniqueId;

/// The mark, the version, the port, and a random number that keeps an old NCCL's ids from being guessed.
const START: usize = 128 - 24;
const MARK: &[u8; 5] = b"rust\0";
const VERSION: u8 = 1;

pub(super) enum Way {
    /// Another binding or an older release made the id.
    None,
    Port(u16),
    OtherVersion,
}

/// Where NCCL's own bootstrap listens for this id.
pub(super) fn bootstrap_address(id: &UniqueId, version: Version) -> Option<SocketAddr> {
    let start = if version < Version::new(2, 16, 0) {
        0
    } else {
        8
    };
    let address: &[u8; 28] = id.as_bytes()[start..].first_chunk()?;
    match i32::from(u16::from_ne_bytes(*address.first_chunk()?)) {
        libc::AF_INET => Some((Ipv4Addr::from(*address[4..].first_chunk::<4>()?), 0).into()),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(*address[8..].first_chunk::<16>()?);
            Some(SocketAddrV6::new(ip, 0, 0, u32::from_ne_bytes(*address.last_chunk()?)).into())
        }
        _ => None,
    }
}

/// `None` if NCCL has come to use those bytes.
pub(super) fn with_port(id: &UniqueId, port: u16, random: u128) -> Option<UniqueId> {
    let mut bytes = *id.as_bytes();
    let spare = Some(&mut bytes[START..]).filter(|spare| spare.iter().all(|&byte| byte == 0))?;
    spare.copy_from_slice(
        &[
            &MARK[..],
            &[VERSION],
            &port.to_le_bytes(),
            &random.to_le_bytes(),
        ]
        .concat(),
    );
    Some(UniqueId::from_bytes(bytes))
}

pub(super) fn way(id: &UniqueId) -> Way {
    match id.as_bytes()[START..].strip_prefix(MARK) {
        Some(&[VERSION, low, high, ..]) => Way::Port(u16::from_le_bytes([low, high])),
        Some(_) => Way::OtherVersion,
        None => Way::None,
    }
}
