//! A stand-in for PyTorch's `TCPStore`, so that the client is tested where PyTorch is not
//! installed. `.ci/launchers torchrun` tests it against the real one.

use std::collections::HashMap;
use std::io::{Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

type Keys = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

/// Returns the address of a store that lasts as long as the process.
pub fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let keys = Arc::new(Keys::default());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let keys = keys.clone();
            std::thread::spawn(move || answer(&client, &keys));
        }
    });
    address
}

fn bytes<const N: usize>(mut client: &TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn field(mut client: &TcpStream) -> Result<Vec<u8>> {
    let mut field = vec![0; usize::from_ne_bytes(bytes(client)?)];
    client.read_exact(&mut field).map(|()| field)
}

fn answer(mut client: &TcpStream, keys: &Keys) -> Result<()> {
    assert_eq!(
        (bytes(client)?, u32::from_ne_bytes(bytes(client)?)),
        ([0], 0x3c85_f7ce)
    );
    let mut is_late = true;
    loop {
        let ([kind], key) = (bytes(client)?, field(client)?);
        // A store may serve another connection first, even one that was opened after this request.
        if kind == 1 && key.ends_with(b".verdict") && std::mem::take(&mut is_late) {
            std::thread::sleep(Duration::from_millis(40));
        }
        match kind {
            1 | 9 => {
                let (value, mut keys) = (field(client)?, keys.lock().unwrap());
                let stored = keys.entry(key).or_default();
                *stored = if kind == 9 {
                    [&stored[..], &value].concat()
                } else {
                    value
                };
            }
            2 => {
                let (expected, desired) = (field(client)?, field(client)?);
                assert!(
                    !expected.is_empty() && expected == desired,
                    "this comparison could write"
                );
                let value = keys.lock().unwrap().get(&key).cloned().unwrap_or(expected);
                client.write_all(&[&value.len().to_ne_bytes()[..], &value].concat())?;
            }
            8 => client
                .write_all(&i64::from(keys.lock().unwrap().remove(&key).is_some()).to_ne_bytes())?,
            _ => panic!("request {kind} is not served"),
        }
    }
}
