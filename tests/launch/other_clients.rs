//! Other programs that use the port of a TCP rendezvous.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{sleep, spawn};
use std::time::Duration;

use nccl::launch::TcpRendezvous;
use nccl_harness::{Result, Suite, why};

use crate::endpoint::{LONG_DEADLINE, SharedRendezvous, agreed, failure, free_address, start_rank};

pub fn register(suite: &mut Suite) {
    suite
        .test(
            "tcp::junk_and_silence_do_not_disturb",
            junk_and_silence_do_not_disturb,
        )
        .emulator_only(why::HOST_ONLY);
    suite
        .test(
            "tcp::another_job_is_turned_away",
            another_job_is_turned_away,
        )
        .emulator_only(why::HOST_ONLY);
    suite
        .test(
            "tcp::a_port_held_by_another_program_is_named",
            a_port_held_by_another_program_is_named,
        )
        .emulator_only(why::HOST_ONLY);
}

fn tcp(address: &str, job: &str, secret: &str) -> SharedRendezvous {
    Arc::new(TcpRendezvous::new(address).unwrap().job(job).secret(secret))
}

fn connect(address: &str) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect(address)
            .inspect_err(|_| sleep(Duration::from_millis(10)))
            .ok()
    };
    (0..3000).find_map(attempt).expect("rank 0 never listened")
}

fn junk_and_silence_do_not_disturb() -> Result {
    let address = free_address();
    let job = tcp(&address, "", "");
    let host = start_rank(&job, 0, 2, LONG_DEADLINE);
    let _silent: Vec<_> = (0..200).map(|_| connect(&address)).collect();
    drop(connect(&address));
    let junk: [&[u8]; 5] = [
        b"GET / HTTP/1.1\r\n\r\n",
        &u64::MAX.to_le_bytes(),
        &[0; 71],
        &[0; 72],
        &vec![0xff; 1 << 20],
    ];
    let _talkative = junk.map(|junk| {
        let mut client = connect(&address);
        let _closed_by_the_host = client.write_all(junk);
        client
    });
    agreed([host, start_rank(&job, 1, 2, LONG_DEADLINE)]);
    Ok(())
}

fn another_job_is_turned_away() -> Result {
    let address = free_address();
    let job = tcp(&address, "ours", "secret");
    let host = start_rank(&job, 0, 2, LONG_DEADLINE);
    drop(connect(&address));
    for (name, secret) in [("theirs", "secret"), ("ours", "guess"), ("ours", "")] {
        for (rank, size) in [(0, 2), (1, 2), (2, 3)] {
            let message = failure(start_rank(
                &tcp(&address, name, secret),
                rank,
                size,
                LONG_DEADLINE,
            ))
            .to_string();
            assert!(message.contains("another name or secret"), "{message}");
        }
    }
    agreed([host, start_rank(&job, 1, 2, LONG_DEADLINE)]);
    assert!(
        !format!("{:?}", TcpRendezvous::new(&address)?.secret([201, 202])).contains("201, 202")
    );
    Ok(())
}

fn a_port_held_by_another_program_is_named() -> Result {
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let job = tcp(&silent.local_addr()?.to_string(), "", "");
    let [host, client] = [0, 1].map(|rank| start_rank(&job, rank, 2, Duration::from_millis(300)));
    assert!(failure(host).to_string().contains("cannot listen"));
    assert!(failure(client).to_string().contains("rank 0 did not come"));

    let chatty = TcpListener::bind("127.0.0.1:0")?;
    let client = start_rank(
        &tcp(&chatty.local_addr()?.to_string(), "", ""),
        1,
        2,
        LONG_DEADLINE,
    );
    spawn(move || {
        let (mut client, _) = chatty.accept()?;
        client.write_all(b"220 ready for mail\r\n")?;
        client.read(&mut [0])
    });
    assert!(
        failure(client)
            .to_string()
            .contains("another program listens there")
    );
    Ok(())
}
