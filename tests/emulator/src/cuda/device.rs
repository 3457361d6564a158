//! The devices, and what they say about themselves.

use std::sync::atomic::Ordering;

use super::{INITIALIZED, Result, Status, answer, call, heap};
use crate::boundary::Ptr;
use crate::devices;
use crate::nccl::hardware::{has_nvls, is_blackwell};
use crate::settings::SETTINGS;

pub fn checked(device: i32) -> Result<i32> {
    let exists = (0..devices::most()).contains(&device);
    exists.then_some(device).ok_or(Status::INVALID_DEVICE)
}

pub extern "C" fn cuInit(_flags: u32) -> Status {
    if devices::count() == 0 {
        return Status::NO_DEVICE;
    }
    if !INITIALIZED.swap(true, Ordering::Relaxed) {
        crate::boundary::watch_forks();
    }
    Status::SUCCESS
}

pub extern "C" fn cuDriverGetVersion(out: Ptr<i32>) -> Status {
    out.set(13000);
    Status::SUCCESS
}

pub extern "C" fn cuDeviceGetCount(out: Ptr<i32>) -> Status {
    answer(out, || Ok(devices::count()))
}

pub extern "C" fn cuDeviceGet(out: Ptr<i32>, ordinal: i32) -> Status {
    answer(out, || checked(ordinal))
}

fn write_text(out: Ptr<u8>, capacity: i32, text: &str) -> Result {
    let capacity = usize::try_from(capacity - 1).or(Err(Status::INVALID_VALUE))?;
    out.write(&text.bytes().take(capacity).chain([0]).collect::<Vec<_>>());
    Ok(())
}

pub extern "C" fn cuDeviceGetName(out: Ptr<u8>, capacity: i32, device: i32) -> Status {
    call(|| checked(device).and_then(|_| write_text(out, capacity, "nccl-emulator device")))
}

pub extern "C" fn cuDeviceGetPCIBusId(out: Ptr<u8>, capacity: i32, device: i32) -> Status {
    call(|| {
        write_text(
            out,
            capacity,
            &format!("0000:{:02X}:00.0", checked(device)?),
        )
    })
}

pub extern "C" fn cuDeviceGetUuid(out: Ptr<[u8; 16]>, device: i32) -> Status {
    answer(out, || checked(device).map(devices::uuid))
}

pub extern "C" fn cuDeviceGetUuid_v2(out: Ptr<[u8; 16]>, device: i32) -> Status {
    cuDeviceGetUuid(out, device)
}

pub extern "C" fn cuDeviceTotalMem_v2(out: Ptr<usize>, device: i32) -> Status {
    answer(out, || checked(device).map(|_| heap::DEVICE_BYTES))
}

pub extern "C" fn cuDeviceCanAccessPeer(out: Ptr<i32>, device: i32, peer: i32) -> Status {
    answer(out, || Ok((checked(device)? != checked(peer)?).into()))
}

pub extern "C" fn cuDeviceGetAttribute(out: Ptr<i32>, attribute: u32, device: i32) -> Status {
    answer(out, || {
        checked(device)?;
        let major = if is_blackwell() { 10 } else { 9 };
        Ok(match attribute {
            1 => 1024,     // threads in a block
            10 => 32,      // warp size
            16 => 4,       // multiprocessors
            33 => device,  // PCI bus
            41 | 102 => 1, // unified addressing, virtual memory
            75 => major,   // major compute capability
            115 => SETTINGS.has_pools.into(),
            132 => has_nvls().into(), // multicast
            _ => 0,
        })
    })
}
