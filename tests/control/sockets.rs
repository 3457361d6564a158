//! Where the channel listens, and what strangers can do there.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use nccl::ReduceOp::Sum;
use nccl::UniqueId;
use nccl_harness::fixture::Team;
use nccl_harness::{Result, Suite};

use crate::worlds::{self, DEADLINE, builder, scenarios};

pub fn register(suite: &mut Suite) {
    let scenarios = scenarios![strangers_change_nothing, only_several_hosts_keep_a_port];
    worlds::register(suite, "sockets", (2, 1), scenarios);
}

/// Where an id says that its maker listens.
fn address_in(id: &UniqueId) -> Result<SocketAddr> {
    let bytes = id.as_bytes();
    let mark = bytes
        .windows(5)
        .position(|it| it == b"rust\0")
        .ok_or("no mark")?;
    Ok((
        Ipv4Addr::LOCALHOST,
        u16::from_le_bytes([bytes[mark + 6], bytes[mark + 7]]),
    )
        .into())
}

/// This process's listening ports, with their addresses.
fn ports() -> Result<BTreeSet<SocketAddr>> {
    let mut all = BTreeSet::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let descriptor = entry?.file_name().to_string_lossy().parse()?;
        let (mut listens, mut len) = (0_i32, size_of::<i32>() as u32);
        // SAFETY: zeros are a valid address, and both calls write at most as much as they are told.
        let address = unsafe {
            let mut address: libc::sockaddr_in = std::mem::zeroed();
            libc::getsockopt(
                descriptor,
                libc::SOL_SOCKET,
                libc::SO_ACCEPTCONN,
                (&raw mut listens).cast(),
                &mut len,
            );
            len = size_of_val(&address) as u32;
            libc::getsockname(descriptor, (&raw mut address).cast(), &mut len);
            address
        };
        if listens == 1 && i32::from(address.sin_family) == libc::AF_INET {
            let ip = Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes());
            all.insert((ip, u16::from_be(address.sin_port)).into());
        }
    }
    Ok(all)
}

fn are_on_one_host(team: &Team) -> Result<bool> {
    let hosts = team.all_gather(std::env::var("NCCL_HOSTID")?.into());
    Ok(hosts[0] == hosts[1])
}

/// More of them than it keeps: silent ones that never read, and ones that send junk or a forged hello.
fn strangers(address: SocketAddr) -> Result<Vec<TcpStream>> {
    let connect = || TcpStream::connect(address);
    let silent = (0..300)
        .map(|_| connect())
        .collect::<std::io::Result<_>>()?;
    let forged_hello = [&[37, 0, 0, 0, 1, 7, 1, 0, 32][..], &[0; 32]].concat();
    for junk in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &[0xff; 9000],
        &[1, 0, 0, 0, 6],
        &forged_hello,
    ] {
        let mut stranger = connect()?;
        stranger.set_read_timeout(Some(DEADLINE))?;
        stranger.write_all(junk)?;
        // It is told at most a challenge and a refusal, and then hung up on.
        let mut told = Vec::new();
        let outcome = stranger
            .read_to_end(&mut told)
            .map_err(|error| error.kind());
        assert!(
            matches!(outcome, Ok(..40) | Err(std::io::ErrorKind::ConnectionReset)),
            "{outcome:?}"
        );
    }
    Ok(silent)
}

fn strangers_change_nothing(team: &Team) -> Result {
    let id = team.share_id(UniqueId::new)?;
    let mut silent = team.between_barriers(|| strangers(address_in(&id)?))?;
    let comm = team.init(&builder(), &id)?;
    if !are_on_one_host(team)? {
        silent.extend(strangers(address_in(&id)?)?);
    }
    assert!(comm.confirms_waits());
    assert_eq!(comm.all_reduce_scalar(1, Sum)?, 2);
    team.barrier();
    Ok(())
}

fn only_several_hosts_keep_a_port(team: &Team) -> Result {
    let id = team.share_id(UniqueId::new)?;
    let (address, is_maker) = (address_in(&id)?, team.rank() == 0);
    assert_eq!(ports()?.contains(&address), is_maker);
    team.barrier();
    let comm = team.init(&builder(), &id)?;
    let has_several = !are_on_one_host(team)?;
    assert_eq!(ports()?.contains(&address), is_maker && has_several);
    assert!(ports()?.iter().all(|address| address.ip().is_loopback()));
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mut boards = maps
        .lines()
        .filter(|line| line.contains("/dev/shm/nccl-rs-"));
    assert_eq!(boards.clone().count() > 0, !has_several);
    assert!(
        boards.all(|line| line.ends_with("(deleted)")),
        "a file has kept its name"
    );
    comm.close()?;
    assert!(!ports()?.contains(&address));
    Ok(())
}
